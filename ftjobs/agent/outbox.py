"""What an agent has reported, for as long as a runner may still need it."""

from ftjobs.model import agent_messages as wire
from ftjobs.model import events as ev

MAX_BUFFERED_ROUNDS = 10_000
MAX_BUFFERED_FINGERPRINTS = 64
MAX_BUFFERED_OTHERS = 1000
# All that waits is sent in one message, whose size gRPC limits.
_MAX_FINGERPRINT_BYTES = 8 << 20
_MILESTONES = (
    *(ev.ServiceReady, ev.StepOffered, ev.QuorumJoined),
    *(wire.Round, ev.WorkerFailed, ev.WorkersExited),
)


class Outbox:
    """Unacknowledged reports. Each kind has its own bound, so steps cannot push out a failure."""

    def __init__(self) -> None:
        self._kinds: dict[int, dict[int, wire.Report]] = {}
        self.last_number = 0
        # The latest acknowledged report of each kind that a new runner could not do without.
        self._milestones: dict[type, tuple[int, wire.Report]] = {}

    def add(self, report: wire.Report) -> None:
        limits = {wire.Round: MAX_BUFFERED_ROUNDS, wire.Fingerprint: MAX_BUFFERED_FINGERPRINTS}
        limit = limits.get(type(report), MAX_BUFFERED_OTHERS)
        reports = self._kinds.setdefault(limit, {})
        self.last_number += 1
        reports[self.last_number] = report
        while len(reports) > limit or (limit == MAX_BUFFERED_FINGERPRINTS and _is_too_big(reports)):
            del reports[next(iter(reports))]

    def after(self, number: int) -> list[tuple[int, wire.Report]]:
        waiting = (e for kind in self._kinds.values() for e in kind.items() if e[0] > number)
        return sorted(waiting, key=lambda item: item[0])

    def acknowledge(self, through: int) -> None:
        for reports in self._kinds.values():
            for number in [number for number in reports if number <= through]:
                report = reports.pop(number)
                if isinstance(report, _MILESTONES) and getattr(report, "committed", True):
                    self._milestones[type(report)] = (number, report)

    def milestones(self, attempt: int | None) -> list[wire.Report]:
        in_order = sorted(self._milestones.values(), key=lambda item: item[0])
        return [report for _, report in in_order if getattr(report, "attempt", -1) == attempt]

    def __len__(self) -> int:
        return sum(map(len, self._kinds.values()))


def _is_too_big(reports: dict[int, wire.Report]) -> bool:
    prints = (each for each in reports.values() if isinstance(each, wire.Fingerprint))
    texts = (text for each in prints for text in (each.trained, each.untrained, each.changed))
    return sum(len(text or "") for text in texts) > _MAX_FINGERPRINT_BYTES
