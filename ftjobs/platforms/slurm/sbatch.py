"""An AppDef as one plain Slurm job. Heterogeneous jobs would wait for backfill."""

import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass

from torchx import specs

from ftjobs.history.run_dir import RunDir
from ftjobs.jobs import apps
from ftjobs.model.config import RunConfig
from ftjobs.model.errors import UsageError

# The runner and the lighthouse inherit these options, because sites often require them.
_PLACEMENT = (
    *("cluster", "clusters", "partition", "account", "qos"),
    *("reservation", "time", "wckey", "comment"),
)
# Jobs are found by name, one agent runs per node, and only the runner restarts.
_RESERVED = ("job-name", "nodes", "ntasks", "ntasks-per-node", "requeue", "array", "wrap", "wait")
_GPU_OPTIONS = ("gres", "gpus", "gpus-per-node", "gpus-per-task")
_MEMORY_OPTIONS = ("mem", "mem-per-cpu", "mem-per-gpu")
_SRUN_FLAGS = (
    # srun would otherwise end the other nodes' agents, which have a report to make first.
    *("--kill-on-bad-exit=0", "--wait=0"),
    # In a job that was submitted with --export=NONE, the step would not even get a PATH.
    "--export=ALL",
    # A site's MPI plugin would make all of a node's workers look like one MPI rank.
    "--mpi=none",
)
_NODE_NUMBER = "\0"  # stands in for $SLURM_NODEID while the command is quoted


@dataclass(frozen=True)
class BatchRequest:
    """Options go on the command line, where no quoting can go wrong."""

    options: list[str]
    script: str

    def __str__(self) -> str:
        command = " \\\n    ".join(["sbatch", *map(shlex.quote, self.options)])
        return f"{command} <<'SCRIPT'\n{self.script}SCRIPT"


def user_options(options: Mapping[str, str], section: str) -> dict[str, str]:
    named = {key.removeprefix("--").replace("_", "-"): value for key, value in options.items()}
    for key in _RESERVED:
        if key in named:
            raise UsageError(f"slurm.{section}.{key}: ftjobs sets this option itself; remove it")
    return named


def asks_for_gpus(config: RunConfig) -> bool:
    return any(key in user_options(config.slurm.sbatch, "sbatch") for key in _GPU_OPTIONS)


def asks_for_memory(config: RunConfig) -> bool:
    chosen = user_options(config.slurm.sbatch, "sbatch")
    return bool(config.resources.memory_mb) or any(key in chosen for key in _MEMORY_OPTIONS)


def cluster_flags(config: RunConfig) -> list[str]:
    """Sends a command to the cluster that the groups' jobs go to."""
    chosen = user_options(config.slurm.sbatch, "sbatch")
    name = chosen.get("clusters") or chosen.get("cluster")
    if name and ("," in name or name == "all"):
        raise UsageError("slurm.sbatch.clusters: name one cluster, because a run cannot span them")
    return [f"--clusters={name}"] if name else []


def batch_request(app: specs.AppDef, run: RunDir, config: RunConfig) -> BatchRequest:
    (role,) = app.roles
    chosen = user_options(config.slurm.sbatch, "sbatch")
    if role.name == apps.GROUP_ROLE:
        options = _resources(role.resource, config, chosen) | chosen
        srun = user_options(config.slurm.srun, "srun")
        if config.spare_nodes and role.num_replicas > 1:  # or a lost node ends the whole job
            options, srun = {"no-kill": "true"} | options, {"no-kill": "true"} | srun
    else:
        options = {key: chosen[key] for key in _PLACEMENT if key in chosen}
        options |= user_options(config.slurm.control_sbatch, "control_sbatch")
        # The lighthouse must be the workers' version of torchft, so it shares their container.
        shared = user_options(config.slurm.srun, "srun") if role.name != apps.RUNNER_ROLE else {}
        srun = {key: value for key, value in shared.items() if "container" in key}
    if avoid := role.metadata.get(apps.AVOID_HOSTS):
        options["exclude"] = ",".join(filter(None, [options.get("exclude"), *avoid]))
    if predecessor := role.metadata.get(apps.START_AFTER_JOB):
        options["dependency"] = f"afterany:{predecessor}"
    defaults = {
        "chdir": str(run.path),
        "output": str(run.job_log(app.name)).replace("%", "%%"),
        "open-mode": "append",
    }
    fixed = {
        "job-name": app.name,
        "nodes": str(role.num_replicas),
        "ntasks-per-node": "1",
        "no-requeue": "true",
    }
    if "cpus-per-task" in options:  # Slurm 22.05's srun does not inherit it
        srun = {"cpus-per-task": options["cpus-per-task"]} | srun
    elif role.name == apps.GROUP_ROLE:  # or the one task may be bound to one of the step's CPUs
        srun = {"cpu-bind": "none"} | srun
    script = _script(app, _flags(srun), apps.shell(config))
    return BatchRequest(_flags(fixed | defaults | options), script)


def output_patterns(options: list[str]) -> list[str]:
    """The files that a request's output and errors go to, with Slurm's % codes still in them."""
    given = dict(option.partition("=")[::2] for option in options)
    patterns = (given[key] for key in ("--output", "--error") if key in given)
    return [os.path.join(given["--chdir"], pattern) for pattern in patterns]


def _resources(
    resource: specs.Resource, config: RunConfig, chosen: Mapping[str, str]
) -> dict[str, str]:
    options = _cpus(resource, config, chosen)
    if resource.gpu > 0 and not asks_for_gpus(config):
        options["gres"] = f"gpu:{resource.gpu}"
    if resource.memMB > 0 and not any(key in chosen for key in _MEMORY_OPTIONS):
        options["mem"] = f"{resource.memMB}M"
    return options


def _cpus(resource: specs.Resource, config: RunConfig, chosen: Mapping[str, str]) -> dict[str, str]:
    """A node's agent is one task, so by Slurm's default all its workers would share one CPU."""
    if "cpus-per-gpu" in chosen:
        return {}
    per_node = resource.cpu if resource.cpu > 0 else config.nproc_per_node
    if chosen.get("exclusive", "").lower() == "true":
        # --cpus-per-task would make srun withhold the rest of the node.
        return {"mincpus": str(per_node)} if isinstance(per_node, int) else {}
    if isinstance(per_node, int):
        return {"cpus-per-task": str(per_node)}
    if per_node == "cpu" or "cpus-per-task" in chosen:
        return {}
    if asks_for_gpus(config):  # only Slurm knows how many that comes to
        return {"cpus-per-gpu": "1"}
    return {"cpus-per-task": str(resource.gpu)} if resource.gpu > 0 else {}


def _flags(options: Mapping[str, str]) -> list[str]:
    return [
        f"--{key}" if value.lower() == "true" else f"--{key}={value}"
        for key, value in options.items()
        if value.lower() != "false"
    ]


def _script(app: specs.AppDef, srun_flags: list[str], shell: str) -> str:
    (role,) = app.roles
    macros = specs.macros.Values(
        img_root="", app_id=app.name, replica_id=_NODE_NUMBER, rank0_env=""
    )
    command = shlex.join([role.entrypoint, *map(macros.substitute, role.args)])
    if role.name == apps.RUNNER_ROLE:
        return f"#!/bin/{shell}\nexec {command}\n"
    per_node = "exec " + command.replace(_NODE_NUMBER, "'\"$SLURM_NODEID\"'")
    srun = ["srun", *_SRUN_FLAGS, *srun_flags, shell, "-c", per_node]
    return f"#!/bin/{shell}\nexec {shlex.join(srun)}\n"
