"""The command of the doctor's two pods. Each prints what it found wrong, and what to do."""

import contextlib
import json
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from ftjobs.model import tested_versions
from ftjobs.platforms.kubernetes import layout

PREFIX = "findings: "

# The other pod may be pulling its image, and DNS and NFS both remember a miss for 30 s or more.
_ARRIVAL_SECS = 120
_AFTER_ARRIVAL_SECS = 45
_PORT = 29400


def examine(name: str, index: int, gpus: int) -> dict[str, str | None]:
    findings = {"imports": _python("import torchft", "install torchft in the image")}
    findings["releases"] = " ".join(tested_versions.installed())
    if gpus:
        code = "import torch; torch.zeros(1, device='cuda')"
        findings["gpus"] = _python(code, "use a CUDA build of torch that suits the nodes' driver")
    directory = layout.directory_in_pods(name).path
    with socket.create_server(("", _PORT)) as listener:
        findings["claim"] = _meet_on_claim(directory, index)
        findings["network"] = _meet_on_network(listener, f"{name}-{1 - index}.{name}")
    # Each removes the other's file, which it has seen by now, and the later one the directory.
    with contextlib.suppress(OSError):
        (directory / str(index if findings["claim"] else 1 - index)).unlink()
        directory.rmdir()
    return findings


def _python(code: str, advice: str) -> str | None:
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    last_line = result.stderr.strip().rpartition("\n")[2]
    return f"{advice}: {last_line}" if result.returncode else None


def _meet_on_claim(directory: Path, index: int) -> str | None:
    try:
        directory.mkdir(exist_ok=True)
        (directory / str(index)).touch()
    except OSError as error:
        return f"make the claim writable, such as by securityContext.fsGroup: {error.strerror}"
    if _keeps_failing((directory / str(1 - index)).stat, _ARRIVAL_SECS):
        return "one pod does not see the other's file; use storage that all nodes share"
    return None


def _meet_on_network(listener: socket.socket, peer: str) -> str | None:
    listener.settimeout(_AFTER_ARRIVAL_SECS)
    try:
        error = _keeps_failing(
            lambda: socket.create_connection((peer, _PORT), timeout=3).close(), _AFTER_ARRIVAL_SECS
        )
        if error:
            raise error
        listener.accept()[0].close()  # the other pod needs this one until it has connected
    except socket.gaierror:
        return f"{peer} does not resolve; check the cluster's DNS"
    except OSError as error:
        return f"allow all traffic between the run's pods in your NetworkPolicies: {error}"
    return None


def _keeps_failing(action: Callable[[], object], secs: float) -> OSError | None:
    deadline = time.monotonic() + secs
    while True:
        try:
            action()
            return None
        except OSError as error:
            if time.monotonic() > deadline:
                return error
            time.sleep(0.25)


if __name__ == "__main__":
    print(PREFIX + json.dumps(examine(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))))
