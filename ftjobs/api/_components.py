"""The components' AppDefs. They go to TorchX's own schedulers, before any run directory exists."""

import sys
from pathlib import Path
from typing import Any

from torchx import specs

from ftjobs import platforms
from ftjobs.history.run_dir import home, new_run_id
from ftjobs.jobs import apps, handoff, preflight, workload
from ftjobs.model.config import RunConfig
from ftjobs.model.config_loading import load_config
from ftjobs.model.errors import UsageError
from ftjobs.model.events import LIGHTHOUSE
from ftjobs.model.platforms import PLATFORMS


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
    return _carrying(config, apps.python_app(run_id, config, apps.RUNNER_ROLE, arguments))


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


def _carrying(config: RunConfig, app: specs.AppDef) -> specs.AppDef:
    for name in PLATFORMS:  # TorchX does not tell a component where it will be sent
        platforms.named(name).mend_torchx()
    handoff.leave(app.name, config)
    app.roles[0].env = {"FTJOBS_HOME": apps.as_text(str(home()))}
    return app
