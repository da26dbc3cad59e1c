"""The command of the runner's pod: makes the run directory, and runs the runner to the end."""

import contextlib
import signal
import subprocess
import sys
import threading

from ftjobs.history.files import write_atomically
from ftjobs.history.run_dir import RunDir, has_ended
from ftjobs.model.errors import EXIT_FAILED, FtjobsError
from ftjobs.model.job_names import runner_job_name
from ftjobs.platforms.kubernetes import layout

# A client that follows the run reads its end through this pod, and then needs no reader.
_LINGER_SECS = 3
_RETRY_SECS = 1


def prepare(run: RunDir) -> None:
    """The token and the user's variables stay in the Secret, and never reach the claim."""
    run.logs.mkdir(parents=True, exist_ok=True)
    for name in layout.PRIVATE_FILES:
        with contextlib.suppress(FileExistsError):
            (run.path / name).symlink_to(layout.SECRET_MOUNT / name)
    if not run.history.exists():
        header = (layout.SECRET_MOUNT / layout.HEADER_FILE).read_bytes()
        write_atomically(run.history, header, mode=0o644)


def retire(run: RunDir) -> None:
    """Deletes this pod's ReplicaSet, so that an ended run holds no resources."""
    from ftjobs.platforms.kubernetes.cluster import Cluster

    cluster = Cluster(run.config().kubernetes, as_pod=True)
    cluster.delete("ReplicaSet", runner_job_name(run.run_id))


def serve(run: RunDir) -> int:
    leaving = threading.Event()
    child: subprocess.Popen[bytes] | None = None

    def leave(number: int, frame: object) -> None:
        leaving.set()
        if child:
            child.send_signal(number)

    signal.signal(signal.SIGTERM, leave)
    prepare(run)
    while not has_ended(run):
        child = subprocess.Popen([sys.executable, "-m", "ftjobs.runner", f"--run-dir={run.path}"])
        code = child.wait()
        if code and not has_ended(run):
            return code  # the kubelet tries again, and the pod's status says why
        if leaving.wait(_RETRY_SECS):  # with code 0, the last pod's runner may not have left yet
            return 0
    if not leaving.wait(_LINGER_SECS):
        retire(run)
        leaving.wait()
    return 0


def main() -> None:
    try:
        sys.exit(serve(layout.directory_in_pods(sys.argv[1])))
    except (FtjobsError, OSError) as error:
        print(f"Error: {error}")
        sys.exit(EXIT_FAILED)
