"""TorchX components: `torchx run ftjobs.train`, or `torchx run components/__init__.py:train`."""

from torchx import specs

# Modules, not functions: TorchX would list every function here as a component.
from ftjobs.api import _components


def train(
    *script_args: str,
    script: str | None = None,
    m: str | None = None,
    config: str | None = None,
    name: str | None = None,
    scheduler: str | None = None,
    replica_count: int | None = None,
    min_replicas: int | None = None,
    nodes: int | None = None,
    nproc_per_node: str | None = None,
    max_restarts: int | None = None,
    workspace_dir: str | None = None,
    lighthouse: str | None = None,
    verify: bool = False,
    env: dict[str, str] | None = None,
    settings: dict[str, str] | None = None,
) -> specs.AppDef:
    """Fault-tolerant training: a small job for the runner, which launches the rest.

    Args:
        script_args: the script's arguments
        script: the training script; with neither this nor -m, the bundled trainer runs
        m: a module to run instead of a script
        config: a job file
        name: the run's name
        scheduler: where the groups run: auto, local or slurm
        replica_count: replica groups
        min_replicas: groups needed for a step
        nodes: nodes per group
        nproc_per_node: workers per node: a number, auto, cpu or gpu
        max_restarts: restarts over the whole run
        workspace_dir: the workers' working directory
        lighthouse: the URL of your own lighthouse
        verify: also fail the verdict on entries that are not trained
        env: variables for the workers, as A=1,B=2
        settings: job-file keys, as recovery.assist=false,slurm.sbatch.time=60
    """
    return _components.train_app(
        config,
        settings,
        {
            "args": list(script_args) or None,
            "script": script,
            "module": m,
            "name": name,
            "scheduler": scheduler,
            "replica_count": replica_count,
            "min_replicas": min_replicas,
            "nodes": nodes,
            "nproc_per_node": nproc_per_node,
            "recovery": {"max_restarts": max_restarts},
            "workspace_dir": workspace_dir,
            "lighthouse": {"address": lighthouse},
            "verify": verify or None,
            "env": env,
        },
    )


def lighthouse(
    port: int = 29510,
    min_replicas: int = 1,
    heartbeat_timeout_secs: float = 1.0,
    join_timeout_secs: float = 60.0,
    name: str = "lighthouse",
) -> specs.AppDef:
    """torchft's lighthouse alone. It prints its URL.

    Args:
        port: the port to listen on; 0 picks a free one
        min_replicas: groups needed for a quorum
        heartbeat_timeout_secs: silence after which a group is left out of the quorum
        join_timeout_secs: how long a quorum waits for a live straggler
        name: the job's name
    """
    timeouts = {
        "heartbeat_timeout_secs": heartbeat_timeout_secs,
        "join_timeout_secs": join_timeout_secs,
    }
    return _components.lighthouse_app(name, port, min_replicas, timeouts)


def replica_group(
    *script_args: str,
    script: str | None = None,
    m: str | None = None,
    lighthouse: str | None = None,
    replica_id: int = 0,
    replica_count: int = 1,
    nodes: int = 1,
    nproc_per_node: str = "1",
    gpu: int = 0,
    store_port: int = 29500,
    name: str = "replica-group",
    workspace_dir: str | None = None,
    env: dict[str, str] | None = None,
) -> specs.AppDef:
    """One replica group, with no runner: it is not restarted, and its job ends with its script.

    Args:
        script_args: the script's arguments
        script: the training script; with neither this nor -m, the bundled trainer runs
        m: a module to run instead of a script
        lighthouse: the lighthouse's URL; the default is $TORCHFT_LIGHTHOUSE
        replica_id: this group's number
        replica_count: the number of groups
        nodes: nodes in this group
        nproc_per_node: workers per node: a number, auto, cpu or gpu
        gpu: GPUs per node
        store_port: the port of the group's store, if it has several nodes
        name: the job's name
        workspace_dir: the workers' working directory
        env: variables for the workers, as A=1,B=2
    """
    return _components.replica_group_app(
        replica_id,
        store_port,
        {
            "args": list(script_args),
            "script": script,
            "module": m,
            "lighthouse": {"address": lighthouse},
            "replica_count": replica_count,
            "nodes": nodes,
            "nproc_per_node": nproc_per_node,
            "resources": {"gpu": gpu or None},
            "name": name,
            "workspace_dir": workspace_dir,
            "env": env,
        },
    )
