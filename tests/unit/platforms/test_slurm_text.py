"""What is sent to Slurm and read from it."""

import contextlib
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torchx.specs import AppState

from ftjobs import platforms
from ftjobs.history.run_dir import RunDir
from ftjobs.jobs import apps
from ftjobs.model.config import RunConfig
from ftjobs.model.errors import RejectedForNowError, UnreachableError, UsageError
from ftjobs.model.events import LIGHTHOUSE
from ftjobs.platforms.slurm.backend import SlurmBackend, wants_gpus
from ftjobs.platforms.slurm.sbatch import batch_request
from ftjobs.platforms.slurm.squeue import parse_squeue

# As Slurm answers when it is given --clusters.
ANSWERS = {
    "sbatch": "7;far",
    "squeue": "CLUSTER: far\n7|a-g0-0|PENDING|INVALID|UNLIMITED|n/a|Priority",
    "sinfo": "CLUSTER: far\nmain* gpu:8",
}


@pytest.mark.parametrize(
    ("state", "ended", "cause"),
    [
        *((alive, False, None) for alive in ("PENDING", "SUSPENDED", "COMPLETING", "REQUEUED")),
        ("SOMETHING_NEW", False, None),
        ("TIMEOUT", True, "time-limit"),
        ("PREEMPTED", True, "preempted"),
        ("NODE_FAIL", True, "node-lost"),
        ("OUT_OF_MEMORY", True, "out-of-memory"),
        ("CANCELLED", True, "cancelled"),
        ("COMPLETED", True, "job-failed"),
    ],
)
def test_states(state, ended, cause):
    (job,) = parse_squeue(f"7|a-g0-0|{state}|INVALID|UNLIMITED|n1|Nodes are down | or drained\n")
    assert (job.ended, job.cause if ended else None) == (ended, cause)
    assert state in job.reason and (job.state == AppState.UNKNOWN) == (state == "SOMETHING_NEW")


@pytest.mark.parametrize(
    ("text", "secs"),
    [("0:59", 59), ("12:00:00", 43200), ("2-00:00:01", 172801), ("UNLIMITED", None)],
)
def test_times(text, secs):
    (job,) = parse_squeue(f"7|a|RUNNING|{text}|3-00:00:00|n1|None")
    assert (job.time_left_secs, job.time_limit_secs) == (secs, 259200)


FIELDS = st.text(max_size=8) | st.sampled_from(["7", "RUNNING", "FAILED", "1-2:03:04", "²", "\n"])


@given(st.lists(FIELDS, max_size=8).map("|".join))
def test_any_output_fails_the_poll_or_yields_a_job_for_every_line(output):
    with contextlib.suppress(UnreachableError):
        assert len(parse_squeue(output)) == sum(bool(line.strip()) for line in output.split("\n"))


def request(group=0, directory="/runs/a", avoid=(), **keys):
    config = RunConfig(scheduler="slurm", **keys)
    run = RunDir(Path(directory))
    return batch_request(apps.launch_app(run, config, group, 0, avoid), run, config)


def test_options_pass_through_and_control_jobs_take_only_the_placement():
    slurm = {
        "sbatch": {
            "account": "ml",
            "qos": "high",
            "constraint": "a&b",
            "exclusive": True,
            "exclude": "n1",
        },
        "srun": {
            "container-image": "/images/a b.sqsh",
            "container_mounts": "/a:/a,/b:/b",
            "hint": "nomultithread",
        },
        "control_sbatch": {"partition": "cpu"},
    }
    keys = {"slurm": slurm, "resources": {"gpu": 8}, "nodes": 2, "nproc_per_node": 8}
    group, lighthouse = request(avoid=["n2"], **keys), request(LIGHTHOUSE, **keys)
    wanted = {
        "--constraint=a&b",
        "--exclusive",
        "--exclude=n1,n2",
        "--gres=gpu:8",
        "--nodes=2",
        "--no-requeue",
    }
    assert wanted <= set(group.options) and not [o for o in group.options if o.startswith("--mem")]
    assert {"--account=ml", "--qos=high", "--partition=cpu"} <= set(lighthouse.options)
    assert wanted & set(lighthouse.options) == {"--no-requeue"}
    assert not [o for o in lighthouse.options if o.startswith("--exclude")]
    assert "--hint=nomultithread" in group.script
    assert "'--container-image=/images/a b.sqsh'" in group.script
    assert (
        "--container-mounts=/a:/a,/b:/b" in lighthouse.script and "--hint" not in lighthouse.script
    )


def test_an_option_that_would_break_the_runner_is_refused():
    with pytest.raises(UsageError, match=r"slurm\.sbatch\.job-name"):
        request(slurm={"sbatch": {"job_name": "mine"}})


def test_every_command_goes_to_the_cluster_that_the_jobs_do(tmp_path, monkeypatch):
    for tool in ("sbatch", "squeue", "scancel", "sinfo"):
        check = 'case "$*" in *--clusters=far*) ;; *) exit 1;; esac'
        (tmp_path / tool).write_text(f'#!/bin/sh\n{check}\necho "{ANSWERS.get(tool, "")}"')
        (tmp_path / tool).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    run = RunDir(Path("/runs/a"))
    config = RunConfig(scheduler="slurm", slurm={"sbatch": {"clusters": "far"}})
    backend = SlurmBackend(run, config)
    assert backend.launch(apps.launch_app(run, config, LIGHTHOUSE, 0)) == "7"
    assert [job.job_id for job in backend.find(["a-g0-0"])] == ["7"]
    assert backend.cancel_the_rest() and wants_gpus(config)

    config = RunConfig(scheduler="slurm", slurm={"sbatch": {"clusters": "far,near"}})
    with pytest.raises(UsageError, match="name one cluster"):
        SlurmBackend(run, config).check(apps.launch_app(run, config, 0, 0))


def test_a_shell_hands_the_agent_its_directory_as_typed(tmp_path):
    (tmp_path / "srun").write_text(
        '#!/bin/sh\nwhile [ "$1" != sh ]; do shift; done\nSLURM_NODEID=3 exec "$@"'
    )
    (tmp_path / "my python").write_text('#!/bin/sh\nprintf "%s\\0" "$@"')
    for tool in tmp_path.iterdir():
        tool.chmod(0o755)
    directory = "/a b/'c' \"d\" $HOME $$ ${app_id} $(id) `id`\n;e"
    script = request(directory=directory, python=f"{tmp_path}/my python").script
    output = subprocess.check_output(
        ["sh", "-c", script], env={"PATH": f"{tmp_path}:/bin"}, text=True
    )
    assert output.split("\0")[2:6] == [
        f"--run-dir={directory}",
        "--group=0",
        "--launch=0",
        "--node=3",
    ]


@pytest.mark.parametrize("variable", ["SLURM_CLUSTERS", "SBATCH_CLUSTERS"])
def test_the_cluster_of_the_users_own_sbatch_is_recorded(monkeypatch, variable):
    monkeypatch.setenv(variable, "far")
    for chosen, cluster in [({}, "far"), ({"clusters": "near"}, "near")]:
        config = RunConfig(scheduler="slurm", resources={"gpu": 0}, slurm={"sbatch": chosen})
        assert platforms.settle(config)[0].slurm.sbatch == {"clusters": cluster}


@pytest.mark.parametrize(
    "words", ["Rate limit exceeded, please retry momentarily", "System submissions disabled"]
)
def test_a_refusal_that_passes_by_itself_is_not_final(tmp_path, monkeypatch, words):
    (tmp_path / "sbatch").write_text(f"#!/bin/sh\necho 'sbatch: error: {words}' >&2; exit 1")
    (tmp_path / "sbatch").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    run, config = RunDir(tmp_path), RunConfig(scheduler="slurm")
    with pytest.raises(RejectedForNowError, match=words):
        SlurmBackend(run, config).launch(apps.launch_app(run, config, 0, 0))
