"""Checks this node, and tells the runner. Whether to give the node up is the runner's decision."""

import asyncio
import contextlib
import os
import signal
import subprocess
from collections.abc import Callable, Collection

from ftjobs.agent.placement import Placement
from ftjobs.jobs import nvml
from ftjobs.model import events
from ftjobs.model.agent_messages import Report
from ftjobs.model.events import LIGHTHOUSE

_NVML_SECS = 10
_RELEASE_SECS = 20
_POLL_SECS = 0.05
# The driver keeps a little for itself.
_LEFTOVER_BYTES = 1 << 30
_TAIL_BYTES = 4000
_LAST_LINES = 3
_MAX_CHARACTERS = 400


class Health:
    def __init__(self, host: str, report: Callable[[Report], None]) -> None:
        self._host = host
        self._report = report
        self._used_at_first: dict[str, int] = {}
        # What the last attempt has left on the GPUs.
        self._leftovers: str | None = None
        self._checking: asyncio.Task[None] | None = None
        self._is_leaving = False

    async def check(self, place: Placement, with_command: bool = True) -> None:
        if place.standalone or place.group == LIGHTHOUSE or self._is_leaving:
            return
        self._checking = asyncio.create_task(self._check(place, with_command))
        await asyncio.wait([self._checking])
        if not self._checking.cancelled():
            self._checking.result()

    def leave(self) -> None:
        """No check may hold up the end of the job."""
        self._is_leaving = True
        if self._checking:
            self._checking.cancel()

    async def wait_for_memory(self, place: Placement, pids: Collection[int]) -> None:
        """The driver can hold a dead process's memory for a while, and the next would not fit."""

        async def until_free() -> None:
            while held := await asyncio.to_thread(self._memory_held, place, pids):
                self._leftovers = held
                await asyncio.sleep(_POLL_SECS)
            self._leftovers = None

        if place.own_gpus:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(until_free(), _RELEASE_SECS)

    async def _check(self, place: Placement, with_command: bool) -> None:
        whose = place.whose | {"host": self._host}

        def tell(check: events.Check, problem: str | None) -> None:
            self._report(events.NodeChecked(**whose, check=check, problem=problem))

        if place.own_gpus or _gpus_asked_for(place):
            asking = asyncio.to_thread(self._gpu_problem, place)
            try:
                problem = await asyncio.wait_for(asking, _NVML_SECS)
            except asyncio.TimeoutError:
                problem = f"its GPU driver gave no answer in {_NVML_SECS} s"
            tell("gpus", problem)
        if place.config.health_check and with_command:
            tell("command", await command_problem(place))

    def _gpu_problem(self, place: Placement) -> str | None:
        gpus = _gpus_to_check(place)
        self._used_at_first = nvml.used_bytes(gpus) | self._used_at_first
        return nvml.first_problem(gpus, _gpus_asked_for(place)) or self._leftovers

    def _memory_held(self, place: Placement, pids: Collection[int]) -> str | None:
        gpus = _gpus_to_check(place)
        if holders := nvml.processes(gpus).intersection(pids):
            return f"process {min(holders)} of the last attempt still holds GPU memory"
        # In a container NVML lists other pids than ours, so only the amount can tell. On one
        # machine it cannot, because groups may share a GPU.
        if not place.config.platform.one_machine:
            for gpu, used in nvml.used_bytes(gpus).items():
                if (left := used - self._used_at_first.get(gpu, used)) > _LEFTOVER_BYTES:
                    return f"GPU {gpu} still holds {left / 1e9:.1f} GB of the last attempt's memory"
        return None


async def command_problem(place: Placement) -> str | None:
    """Runs the user's `health_check` as the workers run, in their directory and environment."""
    limit_secs = place.config.recovery.health_check_secs
    # Not a pipe, which a daemon that the check starts would keep open, nor a disk that can fill.
    with open(os.memfd_create("health_check"), "w+b") as output:
        process = await asyncio.create_subprocess_exec(
            *("bash", "-c", place.config.health_check or ""),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=place.node_env(),
            cwd=place.code().cwd,
            start_new_session=True,
        )
        try:
            if (code := await asyncio.wait_for(process.wait(), limit_secs)) == 0:
                return None
            outcome = f"exited with code {code}"
        except asyncio.TimeoutError:
            outcome = f"took more than {limit_secs:g} s"
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
        output.seek(max(0, output.seek(0, os.SEEK_END) - _TAIL_BYTES))
        lines = place.redact(output.read().decode(errors="replace")).splitlines()
    words = "; ".join([line.strip() for line in lines if line.strip()][-_LAST_LINES:])
    return ": ".join(filter(None, [f"health_check {outcome}", words[-_MAX_CHARACTERS:]]))


def _gpus_to_check(place: Placement) -> list[str]:
    return nvml.identifiable(place.own_gpus, place.node_env().get("CUDA_DEVICE_ORDER"))


def _gpus_asked_for(place: Placement) -> int:
    return 0 if place.config.platform.one_machine else place.config.resources.gpu or 0
