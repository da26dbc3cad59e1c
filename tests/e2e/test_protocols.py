"""A process of another protocol is refused in one sentence, but any can stop the run."""

import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from ftjobs.model import events as ev
from ftjobs.model.client_messages import StopRun
from ftjobs.model.errors import UnreachableError
from ftjobs.network import rpc
from tests.harness import wait_for

SLEEP = ["--no-python", "sleep", "--", "1000"]


def other_protocol(site, where="True"):
    """The variables under which those Python processes are of another release."""
    folder = site.directory / "other"
    folder.mkdir()
    (folder / "sitecustomize.py").write_text(
        f"import sys, ftjobs\nif {where}:\n    ftjobs.PROTOCOL, ftjobs.__version__ = 99, '9.9'\n"
    )
    return site.env | {"PYTHONPATH": str(folder)}


@pytest.mark.parametrize("has_runner", [True, False])
def test_another_release_can_only_read_a_run_and_stop_it(local, has_runner):
    run = local.start(*SLEEP)
    run.wait(lambda: len(run.events(ev.AttemptStarted)) == 3, "both groups to start")
    if not has_runner:
        local.kill_runner(run)
    env, advice = other_protocol(local), "which ftjobs 9.9 cannot work with; use that release"
    for command in (["scale", "--replica-count=3"], ["resume"], ["punish", "kill_one"]):
        assert advice in local.cli(*command, env=env, code=2).stderr
    assert advice in " ".join(local.cli("status", env=env).stdout.split())
    where = f"--run-dir={run.dir.path}"
    for module, *arguments in (["ftjobs.runner"], ["ftjobs.agent", "--group=0", "--node=0"]):
        refused = local.execute(sys.executable, "-m", module, where, *arguments, env=env, code=None)
        assert refused.returncode and advice in refused.stdout + refused.stderr

    local.cli("stop", env=env)
    assert run.status().state == "stopped"
    wait_for(lambda: not local.jobs_of(run), "its jobs to end")


def test_a_cold_worker_says_that_ftjobs_was_upgraded_under_it(local):
    local.env = other_protocol(local, where="'start_cold' in str(sys.orig_argv)")
    (local.directory / "script.py").write_text("print('it ran')")
    flags = ["--replica-count=1", "--max-restarts=0", "--set=recovery.warm_start=false"]
    run = local.start("script.py", *flags)
    assert run.exit_code() == 1 and "it ran" not in run.lines()
    assert "ftjobs was upgraded under this run" in run.output()


def test_a_stop_reaches_a_runner_from_before_tls():
    heard = []

    def call(body, context):
        heard.append((body, dict(context.invocation_metadata())["ftjobs-token"]))
        return b"{}"

    methods = {"Call": grpc.unary_unary_rpc_method_handler(call)}
    with ThreadPoolExecutor(1) as pool:
        server = grpc.server(pool, [grpc.method_handlers_generic_handler(rpc.SERVICE, methods)])
        address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        try:
            with pytest.raises(UnreachableError):
                rpc.call_runner(address, "token", StopRun())
            rpc.call_runner(address, "token", StopRun(), protocol=3)
        finally:
            server.stop(None).wait()
    assert heard == [(StopRun().model_dump_json().encode(), "token")]
