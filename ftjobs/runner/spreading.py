"""Keeps groups and spares off each other's nodes where that costs no wait. Slurm packs them."""

import asyncio

from ftjobs.control.launches import Launch, Role
from ftjobs.control.state import RunState
from ftjobs.model.errors import RejectedError, UnreachableError
from ftjobs.platforms.backend import Backend, Forecast

# The state is safe once this many groups are apart, and each costs the scheduler two questions.
_MAX_SPREAD_GROUPS = 16
_MAX_DELAY_SECS = 10


class Spreader:
    def __init__(self, state: RunState, backend: Backend) -> None:
        self._state = state
        self._backend = backend
        # Where each group's latest job was expected to start. Its agents tell only later.
        self._expected: dict[int, list[str]] = {}

    async def hosts_to_leave_alone(self, launch: Launch) -> list[str]:
        is_spread = launch.role is not Role.LIGHTHOUSE and launch.group < _MAX_SPREAD_GROUPS
        if launch.job.starved or not is_spread:
            return []
        taken = {
            host
            for group in self._state.trainers()[:_MAX_SPREAD_GROUPS]
            if group.number != launch.group and group.launch
            for host in group.launch.hosts.values() or self._expected.get(group.number, [])
        }
        taken.update(host for spare in self._state.idle_spares() for host in spare.hosts.values())
        if not (packed := await self._forecast(launch, [])):
            return []
        self._expected[launch.group] = packed.hosts
        apart = None if taken.isdisjoint(packed.hosts) else await self._forecast(launch, [*taken])
        if apart is None or apart.start_at > packed.start_at + _MAX_DELAY_SECS:
            return []
        self._expected[launch.group] = apart.hosts
        return sorted(taken)

    async def _forecast(self, launch: Launch, also_exclude: list[str]) -> Forecast | None:
        app = self._backend.app_for(*launch.key, avoid=launch.job.exclude + also_exclude)
        try:
            return await asyncio.to_thread(self._backend.forecast, app)
        except (RejectedError, UnreachableError):
            return None  # the submit will say so, if it matters
