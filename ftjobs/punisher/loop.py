"""Carries out strikes through the runner, and waits when one cannot be made yet."""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterable

from ftjobs.model.client_messages import Hit, Reply, Request, RunStatus
from ftjobs.model.errors import UnreachableError
from ftjobs.punisher.schedule import Strike
from ftjobs.punisher.targets import Aim, aim_strike, check_aim

_RETRY_SECS = 0.2
_IDLE_CHECK_SECS = 2
# By then the groups have been compared twice, which is the verdict's baseline.
WARM_UP_STEPS = 3


class Punisher:
    """`status` must answer with or without a runner."""

    def __init__(
        self,
        call: Callable[[Request], Reply],
        status: Callable[[], RunStatus],
        say: Callable[[str], object],
    ) -> None:
        self._call = call
        self._status = status
        self._say = say
        self._deadline = math.inf

    def punish(
        self,
        strikes: Iterable[Strike],
        aim: Aim,
        num_failures: int | None = None,
        duration_secs: float | None = None,
        from_step: int = 0,
    ) -> list[Hit]:
        """Returns when the strikes, the time or the run is over. It outlasts a runner."""
        self._deadline = time.monotonic() + (duration_secs or math.inf)
        first = self._status()
        if from_step > first.step:
            self._say(f"waiting: the schedule begins at step {from_step}")
            while (status := self._live_status()) and status.step < from_step:
                time.sleep(_RETRY_SECS)
        hits: list[Hit] = []
        last_at = time.monotonic()
        for strike in itertools.islice(strikes, num_failures):
            check_aim(aim, strike, first)
            if not self._sleep_until(last_at + strike.after_secs):
                break
            last_at, struck = self._strike(strike, aim)
            if not struck:
                break
            hits += struck
            for hit in struck:
                self._say(_describe(hit))
        return hits

    def _strike(self, strike: Strike, aim: Aim) -> tuple[float, list[Hit]]:
        said = None
        while status := self._live_status():
            sent_at = time.monotonic()
            reply = self._try(strike, aim, status)
            if (reason := reply.wait) is None:
                return sent_at, reply.hits
            if reason != said:
                self._say(f"waiting: {reason}")
                said = reason
            lay_in_wait = (aim.during or aim.at_step) and time.monotonic() - sent_at > _RETRY_SECS
            if not (lay_in_wait and status.runner_alive):
                time.sleep(_RETRY_SECS if status.runner_alive else 1)
        return time.monotonic(), []

    def _try(self, strike: Strike, aim: Aim, status: RunStatus) -> Reply:
        with contextlib.suppress(UnreachableError):
            if status.runner_alive:
                request = aim_strike(strike, aim, status)
                return Reply(wait=request) if isinstance(request, str) else self._call(request)
        return Reply(wait="the runner is down")

    def _sleep_until(self, when: float) -> bool:
        while (remaining := min(when, self._deadline) - time.monotonic()) > _IDLE_CHECK_SECS:
            if self._live_status() is None:
                return False
            time.sleep(_IDLE_CHECK_SECS / 2)
        time.sleep(max(0, remaining))
        return when < self._deadline

    def _live_status(self) -> RunStatus | None:
        status = self._status()
        # A run that is "ending" can go on after all, if a group has only left early.
        return None if status.ended or time.monotonic() >= self._deadline else status


def _describe(hit: Hit) -> str:
    parts = {"group": hit.group, "node": hit.node if hit.rank is None else None, "rank": hit.rank}
    where = ", ".join(f"{name} {n}" for name, n in parts.items() if n is not None)
    what = hit.kind if hit.kind in ("lighthouse", "runner") else f"{hit.kind}: {where}"
    return f"{what} (not delivered: {hit.missed})" if hit.missed else what
