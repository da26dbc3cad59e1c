"""The components' AppDefs. They go to TorchX's own schedulers, before any run directory exists."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torchx import specs

from ftjobs import platforms
from ftjobs.history.run_dir import RunDir, home, new_run_id
from ftjobs.jobs import apps, handoff, preflight, workload
from ftjobs.model.config import RunConfig
from ftjobs.model.config_loading import load_config
from ftjobs.model.errors import FtjobsError, UsageError
from ftjobs.model.events import LIGHTHOUSE
from ftjobs.model.platforms import PLATFORMS


@contextlib.contextmanager
def _without_a_traceback() -> Iterator[None]:
    """`torchx run` prints one for any error. A program that calls a component gets the error."""
    try:
        yield
    except FtjobsError as error:
        if os.environ.get("TORCHX_CONTEXT_NAME") != "cli_run":
            raise
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)


@_without_a_traceback()
def train_app(
    file: str | None, settings: dict[str, str] | None, flags: dict[str, Any]
) -> specs.AppDef:
    pairs = [f"{key}={value}" for key, value in (settings or {}).items()]
    config = load_config(Path(file) if file else None, pairs, flags)
    if config.platform.remote:
        name = config.scheduler
        raise UsageError(f"on {name.title()}, start the run with `ftjobs run --scheduler {name}`")
    preflight.check_program(config)
    run_id = new_run_id(config.name or workload.default_name(config))
    print(f"ftjobs: the run's id is {run_id}", file=sys.stderr)  # scripts read TorchX's stdout
    arguments = ["ftjobs.runner", f"--create={run_id}"]
    app = apps.python_app(run_id, config, apps.RUNNER_ROLE, arguments)
    app.roles[0].metadata[apps.OUTPUT_FILE] = str(RunDir(home() / run_id).job_log("torchx"))
    return _carrying(config, app, handoff.OF_A_RUN)


@_without_a_traceback()
def lighthouse_app(
    name: str, port: int, min_replicas: int, timeouts: dict[str, float]
) -> specs.AppDef:
    flags = {
        "name": name,
        "replica_count": min_replicas,
        "min_replicas": min_replicas,
        "lighthouse": timeouts,
        "network": {"ports": f"{port}-{port}" if port else None},
    }
    return _standalone(load_config(flags=flags), LIGHTHOUSE, [])


@_without_a_traceback()
def replica_group_app(group: int, store_port: int, flags: dict[str, Any]) -> specs.AppDef:
    config = load_config(flags=flags)
    if not config.lighthouse.address:
        raise UsageError("a replica group needs --lighthouse or TORCHFT_LIGHTHOUSE")
    preflight.check_program(config)
    rendezvous = [f"--store-port={store_port}", f"--store-host-variable={specs.macros.rank0_env}"]
    return _standalone(config, group, rendezvous if config.nodes > 1 else [])


def _standalone(config: RunConfig, group: int, arguments: list[str]) -> specs.AppDef:
    name = new_run_id(config.name or "")
    arguments = [f"--name={name}", f"--group={group}", *arguments]
    return _carrying(config, apps.agent_app(name, config, group, arguments))


def _carrying(config: RunConfig, app: specs.AppDef, suffix: str = "") -> specs.AppDef:
    for name in PLATFORMS:  # TorchX does not tell a component where it will be sent
        platforms.named(name).mend_torchx()
    if "--dryrun" not in sys.argv:
        handoff.leave(app.name + suffix, config)
    app.roles[0].env = {"FTJOBS_HOME": apps.as_text(str(home()))}
    return app
