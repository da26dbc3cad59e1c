"""Joins the ranks' transfers into one heal for each group and quorum."""

from collections import defaultdict
from collections.abc import Iterable

from ftjobs.model.events import StateFetched
from ftjobs.report.model import Heal


def describe_heals(transfers: Iterable[StateFetched], origin: float) -> list[Heal]:
    by_heal: defaultdict[tuple[int, int, int], list[StateFetched]] = defaultdict(list)
    for transfer in transfers:
        by_heal[transfer.group, transfer.attempt, transfer.quorum_id].append(transfer)
    heals = []
    for ranks in by_heal.values():
        start = min(rank.at - rank.secs for rank in ranks)
        # The ranks fetch side by side, so the heal is as long as the slowest one's transfer.
        secs, size_bytes = max(r.secs for r in ranks), sum(r.size_bytes for r in ranks)
        heal = Heal(
            at_secs=round(start - origin, 3),
            group=ranks[0].group,
            step=ranks[0].step,
            bytes=size_bytes,
            secs=secs,
            bytes_per_sec=round(size_bytes / secs) if secs else None,
        )
        heals.append(heal)
    return sorted(heals, key=lambda heal: heal.at_secs)
