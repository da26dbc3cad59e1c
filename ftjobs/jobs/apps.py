"""The AppDefs that the runner and the TorchX components both launch.

No argument or variable of the user's goes into one. Agents read those from the run directory, so
they reach neither a shell nor a job listing.
"""

import re
import sys
from collections.abc import Sequence

from torchx import specs

from ftjobs.history.run_dir import RunDir
from ftjobs.model.config import RunConfig
from ftjobs.model.events import LIGHTHOUSE

# Role names
GROUP_ROLE = "group"
LIGHTHOUSE_ROLE = "lighthouse"
RUNNER_ROLE = "runner"
# Keys of Role.metadata
AVOID_HOSTS = "ftjobs/avoid-hosts"
START_AFTER_JOB = "ftjobs/start-after-job"

_UNSET = -1  # how TorchX spells "no request"


def job_name(run_id: str, group: int, launch: int) -> str:
    return f"{run_id}-{'lighthouse' if group == LIGHTHOUSE else f'g{group}'}-{launch}"


def launch_named(run_id: str, name: str) -> tuple[int, int] | None:
    """The group and launch, if `name` is one that `job_name` gives."""
    match = re.fullmatch(rf"{re.escape(run_id)}-(?:lighthouse|g([0-9]+))-([0-9]+)", name)
    return (int(match[1] or LIGHTHOUSE), int(match[2])) if match else None


def runner_job_name(run_id: str) -> str:
    return f"{run_id}-runner"


def as_text(argument: str) -> str:
    """Escapes an argument, because TorchX expands `${...}` and `$$` in it."""
    return argument.replace("$", "$$")


def launch_app(
    run: RunDir, config: RunConfig, group: int, launch: int, avoid: Sequence[str] = ()
) -> specs.AppDef:
    arguments = [as_text(f"--run-dir={run.path}"), f"--group={group}", f"--launch={launch}"]
    app = agent_app(job_name(run.run_id, group, launch), config, group, arguments)
    app.roles[0].metadata[AVOID_HOSTS] = list(avoid)
    return app


def agent_app(name: str, config: RunConfig, group: int, arguments: list[str]) -> specs.AppDef:
    arguments = ["ftjobs.agent", *arguments, f"--node={specs.macros.replica_id}"]
    if group == LIGHTHOUSE:
        return python_app(name, config, LIGHTHOUSE_ROLE, arguments)
    app = python_app(name, config, GROUP_ROLE, arguments)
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
    default_python = "python" if config.platform.remote else sys.executable
    return specs.AppDef(
        name=name,
        roles=[
            specs.Role(
                name=role,
                image="",
                entrypoint=config.python or default_python,
                args=["-m", *module_and_arguments],
                resource=specs.Resource(cpu=_UNSET, gpu=0, memMB=_UNSET),
            )
        ],
    )
