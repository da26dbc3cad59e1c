"""Where this agent stands in the run, and the variables that its workers get."""

import contextlib
import os
import socket
import time
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from ftjobs.history.run_dir import RunDir
from ftjobs.jobs import gpus, redaction
from ftjobs.jobs.workload import Command, fill, on_nodes, worker_command, workspace_of
from ftjobs.model import urls
from ftjobs.model import worker_messages as messages
from ftjobs.model.agent_messages import Assignment
from ftjobs.model.config import RunConfig
from ftjobs.model.errors import UsageError
from ftjobs.model.events import LIGHTHOUSE, group_label
from ftjobs.model.nccl import SURVIVAL_SETTINGS
from ftjobs.network import addresses, identity
from ftjobs.worker.process.code import Code

# The optimizer's first step imports torch._dynamo, which takes as long as torch itself.
_PRELOADED = ["torch", "torchft", "torch._dynamo", "torch.distributed.fsdp"]
_PRELOADED += ["ftjobs.worker.step.hooks"]


@dataclass
class Placement:
    run: RunDir
    config: RunConfig
    group: int
    launch: int
    node: int
    # With no runner, logs go to the scheduler, and other nodes expect the store on a known port.
    standalone: bool = False
    store_port: int | None = None
    # The folders of saved state: the run's own, and then those of the runs that it continues.
    states: list[str] = field(default_factory=list)
    # The run's secret. Standalone jobs share none.
    token: str = field(default="", repr=False)

    def __post_init__(self) -> None:
        self.config = on_nodes(self.config, self.run.snapshot(0))
        self.whose: dict[str, Any] = {"group": self.group, "launch": self.launch, "node": self.node}
        self.title = f"ftjobs {self.run.run_id} {group_label(self.group)}"
        self.checkpoints = self.run.checkpoints_for(self.config)
        self.starts_warm = self.config.recovery.warm_start and not self.config.no_python

    @cached_property
    def host(self) -> str:
        return addresses.advertised_host(self.config)

    @property
    def service_host(self) -> str:
        """Where a store or a lighthouse listens. People find a standalone job by any name."""
        return "::" if self.standalone else self.host

    @property
    def identity(self) -> str | None:
        return identity.derive(self.token) if self.token else None

    @cached_property
    def visible_gpus(self) -> list[str]:
        return gpus.visible_gpus(self.config.model_copy(update={"env": self._user_env()}))

    @cached_property
    def own_gpus(self) -> list[str]:
        if self.group == LIGHTHOUSE:
            return []
        return gpus.gpus_for(self.config, self.visible_gpus, self.group, self.node)

    @cached_property
    def workers(self) -> int:
        return gpus.workers_per_node(self.config, self.visible_gpus)

    @property
    def ranks(self) -> range:
        return range(self.node * self.workers, (self.node + 1) * self.workers)

    @property
    def world_size(self) -> int:
        return self.config.nodes * self.workers

    def command(self, replica_count: int, as_group: int | None = None) -> Command:
        group = self.group if as_group is None else as_group
        return worker_command(self.config, group, replica_count, self.world_size, self.checkpoints)

    def env_as_first_group(self, replica_count: int) -> dict[str, str]:
        """What differs for a finale, which runs as group 0 on any group's nodes."""
        filled = {n: v for n, v in self.config.env.items() if "{replica_id}" in v}
        return {n: fill(v, 0, replica_count) for n, v in filled.items()} | {"REPLICA_GROUP_ID": "0"}

    def code(self, snapshot: int = 0) -> Code:
        if self.group == LIGHTHOUSE:
            return Code("/", "/", "/")
        workspace = str(workspace_of(self.config))
        copy = str(self.run.snapshot(snapshot)) if self.config.snapshot else None
        cwd = copy if copy and self.config.platform.remote else workspace
        sources = None if self.standalone else str(self.run.sources(snapshot))
        return Code(workspace, cwd, str(self._first_path), copy, sources, time.time())

    def fork_server_settings(self) -> dict[str, Any]:
        if self.group == LIGHTHOUSE:
            preload = []
        elif self.starts_warm:
            preload = _PRELOADED + self.config.recovery.preload
        else:
            preload = ["torch"] if self.node == 0 else []  # for the store
        return {
            "preload": preload,
            "argv": self.preloaded_argv(),
            "code": asdict(self.code()),
            "title": self.title,
            "log_limit_bytes": None if self.standalone else self.config.log_limit_mb << 20,
        }

    def preloaded_argv(self) -> list[str] | None:
        """What the user's preloaded modules find in `sys.argv`, if there are any."""
        if self.group == LIGHTHOUSE or not (self.starts_warm and self.config.recovery.preload):
            return None
        command = self.command(self.config.replica_count)
        return [command.target, *command.args]

    def hook_settings(self, assigned: Assignment) -> messages.HookSettings:
        config, saves = self.config, self.config.recovery.checkpoints and not self.standalone
        restores = saves and assigned.has_history and not assigned.will_heal
        return messages.HookSettings(
            assist=config.recovery.assist,
            finish_step=config.recovery.finish_step,
            overlap_allreduces=config.recovery.overlap_allreduces,
            guard_gradients=config.recovery.assist and config.recovery.guard_gradients,
            verify_every=config.verify_every if config.verify and not self.standalone else None,
            verify_ignore=config.verify_ignore,
            verifies_untrained=config.verify is True,
            oldest_file=str(self.run.path / "config.json"),
            hang_timeout_secs=config.recovery.hang_timeout_secs,
            host=self.host,
            identity=self.identity,
            state_dir=self.states[0] if saves else None,
            checkpoint_secs=config.recovery.checkpoint_secs,
            restore_from=self.states if restores else [],
            doubts_checkpoints=saves and assigned.doubts_checkpoints,
            final_step=assigned.final_step,
            group=self.group,
            attempt=assigned.attempt or 0,
            replica_count=assigned.replica_count,
            ranks_on_node=self.workers,
            memory_mb=None if config.platform.one_machine else config.resources.memory_mb,
        )

    def node_env(self) -> dict[str, str]:
        """The variables that must be set before torch is imported. The user's own values win."""
        if self.group == LIGHTHOUSE:
            return {**os.environ, **self.config.env}
        env = {**self._defaults(), **os.environ, **self._user_env()}
        if self.config.checkpoint_dir:
            env["FTJOBS_CHECKPOINT_DIR"] = str(self.checkpoints)
        if self.config.platform.one_machine and self.visible_gpus:
            env["CUDA_VISIBLE_DEVICES"] = ",".join(self.own_gpus)
        return env

    def rank_env(
        self, rank: int, attempt: int, replica_count: int, store_address: str, relay_url: str | None
    ) -> dict[str, str]:
        store_host, store_port = urls.split_host_port(store_address)
        logs = self.run.attempt_logs(self.group, attempt)
        max_restarts = self.config.recovery.max_restarts
        env = {
            "RANK": rank,
            "LOCAL_RANK": rank % self.workers,
            "GROUP_RANK": self.node,
            "ROLE_RANK": rank,
            "ROLE_NAME": "default",
            "WORLD_SIZE": self.world_size,
            "LOCAL_WORLD_SIZE": self.workers,
            "GROUP_WORLD_SIZE": self.config.nodes,
            "ROLE_WORLD_SIZE": self.world_size,
            "MASTER_ADDR": store_host,
            "MASTER_PORT": store_port,
            "TORCHELASTIC_RUN_ID": self.run.run_id,
            "TORCHELASTIC_RESTART_COUNT": attempt,
            "TORCHELASTIC_MAX_RESTARTS": 2**31 - 1 if max_restarts is None else max_restarts,
            "TORCHELASTIC_USE_AGENT_STORE": True,
            "TORCHELASTIC_ERROR_FILE": logs / f"rank-{rank}.error.json",
            "REPLICA_GROUP_ID": self.group,
            "NUM_REPLICA_GROUPS": replica_count,
            # Only rank 0's manager dials it, so nodes without a relay get a dead end.
            "TORCHFT_LIGHTHOUSE": relay_url or f"http://{urls.LOOPBACK}:0",
        }
        ports, chosen = self.config.network.ports, {**os.environ, **self.config.env}
        if rank == 0 and ports and "TORCHFT_MANAGER_PORT" not in chosen:
            env["TORCHFT_MANAGER_PORT"] = ports.partition("-")[0]
            with contextlib.suppress(UsageError):  # the manager then fails, and names the port
                env["TORCHFT_MANAGER_PORT"] = addresses.on_a_free_port(ports, _try_port)
        counted = {name for name, value in self.config.env.items() if "{replica_count}" in value}
        env = {n: v for n, v in self._user_env(replica_count).items() if n in counted} | env
        return {name: str(value) for name, value in env.items()}

    def redact(self, text: str) -> str:
        return redaction.redact(text, self._user_env(), os.environ)

    @cached_property
    def _first_path(self) -> Path:
        workspace, command = workspace_of(self.config), self.command(self.config.replica_count)
        if command.kind != "script":
            return workspace
        # Python follows a link to the script. Inside the workspace we keep the workspace's name.
        real, root = (workspace / command.target).resolve().parent, workspace.resolve()
        return workspace / real.relative_to(root) if real.is_relative_to(root) else real

    def _user_env(self, replica_count: int | None = None) -> dict[str, str]:
        count = replica_count or self.config.replica_count
        return {name: fill(value, self.group, count) for name, value in self.config.env.items()}

    def _defaults(self) -> dict[str, str]:
        config = self.config
        env = {
            "FTJOBS_CHECKPOINT_DIR": str(self.run.checkpoints),
            "FTJOBS_MIN_REPLICAS": str(config.min_replicas),
            "RUST_LOG": "warn",  # at `info` a manager logs six lines a step, and every member
            **SURVIVAL_SETTINGS,
            "TORCH_FR_BUFFER_SIZE": "2000",
        }
        if self.states:
            env["FTJOBS_STATE_DIR"] = self.states[0]
        if config.process_group:
            env["FTJOBS_PROCESS_GROUP"] = config.process_group
        if config.semi_sync:
            env["FTJOBS_SEMI_SYNC_METHOD"] = config.semi_sync
            env["FTJOBS_NUM_FRAGMENTS"] = str(config.num_fragments)
        if self.workers > 1 or config.platform.one_machine:
            env["OMP_NUM_THREADS"] = "1"
        if not gpus.were_chosen_by_hand(config):
            env["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # as Slurm and the health check number them
        if gpus.are_shared(config, self.visible_gpus, self.group, self.node):
            # NCCL refuses two ranks on one GPU unless it takes them for different hosts. That
            # also turns NVLink and shared memory off, so it is not done otherwise.
            env["NCCL_HOSTID"] = f"{self.run.run_id}-{self.group}-{self.node}"
        if interface := self._collective_interface():
            env["GLOO_SOCKET_IFNAME"] = interface
            env["NCCL_SOCKET_IFNAME"] = f"={interface}"  # or ib1 would match ib10 too
        return env

    def _collective_interface(self) -> str | None:
        """The interface to name to Gloo and NCCL, if any.

        Left alone, Gloo listens at the address of the host's name. On Debian that is loopback,
        which is wrong for a cluster, and anything else is wrong for one machine.
        """
        if self.config.network.interface:
            return self.config.network.interface
        if not (addresses.is_loopback(self.host) or addresses.is_loopback(socket.gethostname())):
            return None
        return next(name for name, own in addresses.interfaces().items() if self.host in own)


def _try_port(port: int) -> int:
    with socket.create_server(("", port)):
        return port
