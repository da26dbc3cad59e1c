"""The AppDefs that the runner and the TorchX components both launch.

No argument or variable of the user's goes into one. Agents read those from the run directory, so
they reach neither a shell nor a job listing. Only `setup` does, which is shell by definition.
"""

import sys
from collections.abc import Sequence
from pathlib import Path

from torchx import specs

from ftjobs.history.run_dir import RunDir
from ftjobs.jobs import setup, workload
from ftjobs.model.config import RunConfig
from ftjobs.model.events import LIGHTHOUSE, SPARES
from ftjobs.model.job_names import job_name, runner_job_name

# Role names
GROUP_ROLE = "group"
LIGHTHOUSE_ROLE = "lighthouse"
RUNNER_ROLE = "runner"
# Keys of Role.metadata
AVOID_HOSTS = "ftjobs/avoid-hosts"
OUTPUT_FILE = "ftjobs/output-file"
START_AFTER_JOB = "ftjobs/start-after-job"

_UNSET = -1  # how TorchX spells "no request"


def as_text(argument: str) -> str:
    """Escapes an argument, because TorchX expands `${...}` and `$$` in it."""
    return argument.replace("$", "$$")


def launch_app(
    run: RunDir, config: RunConfig, group: int, launch: int, avoid: Sequence[str] = ()
) -> specs.AppDef:
    arguments = [as_text(f"--run-dir={run.path}"), f"--group={group}", f"--launch={launch}"]
    config = workload.on_nodes(config, run.snapshot(0))
    app = agent_app(job_name(run.run_id, group, launch), config, group, arguments)
    app.roles[0].metadata[AVOID_HOSTS] = list(avoid)
    return app


def agent_app(name: str, config: RunConfig, group: int, arguments: list[str]) -> specs.AppDef:
    arguments = ["ftjobs.agent", *arguments, f"--node={specs.macros.replica_id}"]
    if group == LIGHTHOUSE:
        return python_app(name, config, LIGHTHOUSE_ROLE, arguments)
    if group == SPARES:
        config = config.model_copy(update={"nodes": 1})
    return group_app(name, config, arguments)


def group_app(name: str, config: RunConfig, module_and_arguments: list[str]) -> specs.AppDef:
    app = python_app(name, config, GROUP_ROLE, module_and_arguments)
    app.roles[0].num_replicas = config.nodes
    app.roles[0].resource = specs.Resource(
        cpu=config.resources.cpu or _UNSET,
        gpu=config.resources.gpu or 0,
        memMB=config.resources.memory_mb or _UNSET,
    )
    return app


def runner_app(run: RunDir, config: RunConfig, after_job: str | None = None) -> specs.AppDef:
    arguments = ["ftjobs.runner", as_text(f"--run-dir={run.path}")]
    app = python_app(runner_job_name(run.run_id), config, RUNNER_ROLE, arguments)
    if after_job:
        app.roles[0].metadata[START_AFTER_JOB] = after_job
    return app


def python_app(
    name: str, config: RunConfig, role: str, module_and_arguments: list[str]
) -> specs.AppDef:
    entrypoint, *arguments = _interpreter(config, role)
    args = [*map(as_text, arguments), "-m", *module_and_arguments]
    nothing = specs.Resource(cpu=_UNSET, gpu=0, memMB=_UNSET)
    only_role = specs.Role(role, image="", entrypoint=entrypoint, args=args, resource=nothing)
    return specs.AppDef(name, roles=[only_role])


def shell(config: RunConfig) -> str:
    """`module` is a function that bash exports, and any other shell on the way would drop it."""
    return "bash" if config.setup else "sh"


def _interpreter(config: RunConfig, role: str) -> list[str]:
    python = config.python or ("python" if config.platform.remote else sys.executable)
    if role in (GROUP_ROLE, LIGHTHOUSE_ROLE):
        workspace = Path(config.workspace_dir) if config.workspace_dir else None
        return [*setup.prefix(config.setup, workspace), python]
    if config.platform.remote or python == sys.executable:
        return [python]
    # `python` may lead into a container, where the runner could submit no job. So the runner
    # takes it only on a node that lacks this interpreter.
    choose = 'python=$0; [ -x "$python" ] || python=$1; shift; exec "$python" "$@"'
    return [shell(config), "-c", choose, sys.executable, python]
