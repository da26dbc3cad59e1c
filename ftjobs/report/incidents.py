"""Turns outages into the report's incidents and its figures per kind of fault."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from datetime import datetime, timedelta, timezone

from ftjobs.model.events import FaultKind
from ftjobs.report import model
from ftjobs.report.ledger import Fault
from ftjobs.report.outages import Hit, Outage

_ERROR = re.compile(r"(?:\[rank\d+\]: )?((?:[\w.]*(?:Error|Exception)\b|Fatal Python error).*)")
_MAX_ERROR_CHARACTERS = 300
_EPOCH = datetime.fromtimestamp(0, timezone.utc)


def describe(
    outage: Outage, number: int, origin: float, step: int, stall: float | None
) -> model.Incident:
    secs = dict.fromkeys(model.PHASES, 0.0)
    for phase, start, end in outage.spans:
        # Rounding the edges, not the lengths, keeps the sum equal to the total.
        secs[phase] += round(end - origin, 3) - round(start - origin, 3)
    recovered = outage.result == "recovered"
    finished = model.PHASES if recovered else model.PHASES[: model.PHASES.index(outage.phase)]
    first, *later = (_setback(hit, origin) for hit in outage.hits)
    return model.Incident(
        **dict(first, at_secs=round(outage.start - origin, 3)),
        number=number,
        group=outage.group,
        planned=first.cause in ("time-limit", "restarted", "rescaled", "straggler"),
        recovered=recovered,
        unfinished=outage.result == "unfinished",
        stall_secs=None if stall is None else round(stall, 3),
        total_secs=round(sum(secs.values()), 3) if recovered else None,
        phases=model.Phases(**{phase: round(secs[phase], 3) for phase in finished}),
        steps_lost=outage.steps_lost,
        setbacks=later,
        time=as_time(outage.start),
        step=step,
        restarted=outage.restarted,
    )


def as_time(at: float) -> datetime:
    return _EPOCH + timedelta(seconds=round(at, 3))


def undelivered(
    faults: Iterable[Fault], outages: list[Outage], origin: float
) -> list[model.UndeliveredFault]:
    delivered = {hit.fault.injected.fault for o in outages for hit in o.hits if hit.fault}
    return [
        model.UndeliveredFault(
            at_secs=round(fault.injected.at - origin, 3),
            group=fault.injected.group,
            fault=fault.injected.kind,
            reason=fault.missed or "its delivery was not confirmed",
        )
        for fault in faults
        if fault.injected.fault not in delivered
    ]


def figures_by_fault(
    faults: Iterable[Fault], incidents: list[model.Incident]
) -> dict[FaultKind, model.FaultFigures]:
    injected = Counter(fault.injected.kind for fault in faults)
    delivered: Counter[FaultKind | None] = Counter()
    recovered: Counter[FaultKind | None] = Counter()
    opened: defaultdict[FaultKind | None, list[model.Incident]] = defaultdict(list)
    for incident in incidents:
        kinds = [hit.fault for hit in incident.hits]
        delivered.update(kinds)
        if incident.recovered:
            recovered.update(kinds)
        opened[incident.fault].append(incident)
    return {
        kind: model.FaultFigures(
            injected=injected[kind],
            delivered=delivered[kind],
            recovered=recovered[kind],
            stall_secs=percentiles(incident.stall_secs for incident in opened[kind]),
            total_secs=percentiles(incident.total_secs for incident in opened[kind]),
        )
        for kind in sorted(injected)
    }


def percentiles(values: Iterable[float | None]) -> model.Percentiles | None:
    """Percentiles by nearest rank, so that each one is a value that was measured."""
    known = sorted(value for value in values if value is not None)
    if not known:
        return None
    p50, p90, p99 = (known[math.ceil(len(known) * percent / 100) - 1] for percent in (50, 90, 99))
    return model.Percentiles(p50=p50, p90=p90, p99=p99, max=known[-1])


def _setback(hit: Hit, origin: float) -> model.Setback:
    return model.Setback(
        at_secs=round(hit.at - origin, 3),
        cause=hit.cause,
        detail=hit.detail,
        fault=hit.fault.injected.kind if hit.fault else None,
        log_tail=hit.log_tail,
        host=hit.host,
        rank=hit.rank,
        error=_error(hit),
    )


def _error(hit: Hit) -> str:
    """The log's last error. A worker that was killed can only have logged other groups' errors."""
    if hit.cause != "crashed" or hit.signalled:
        return ""
    found = next(filter(None, map(_ERROR.match, reversed(hit.log_tail.splitlines()))), None)
    return found[1][:_MAX_ERROR_CHARACTERS] if found else ""
