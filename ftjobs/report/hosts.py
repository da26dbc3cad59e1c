"""Adds the trouble up by host, so that a repeat offender stands out."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from ftjobs.model.causes import CAUSES
from ftjobs.report.model import Host, Incident, Setback, Spike, Straggler

# A spike or a straggler is reported up to this long after the fault that caused it is over.
_REPORTING_SECS = 5


def tally_hosts(
    incidents: list[Incident], stragglers: list[Straggler], spikes: list[Spike]
) -> list[Host]:
    """The worst comes first. Trouble with no name here was injected."""
    troubles: list[tuple[str | None, int | None, str | None]] = [
        *((each.host, each.group, "straggler") for each in _not_injected(stragglers, incidents)),
        *((each.host, each.group, "spike") for each in _not_injected(spikes, incidents)),
    ]
    for incident in incidents:
        hits: list[Incident | Setback] = [incident, *incident.setbacks]
        for hit in hits:
            if hit.fault or hit.cause == "fault":
                troubles.append((hit.host, incident.group, None))
            elif CAUSES[hit.cause].blame != "plan":
                troubles.append((hit.host, incident.group, hit.cause))
    counts: defaultdict[str, Counter[str | None]] = defaultdict(Counter)
    groups: defaultdict[str, set[int]] = defaultdict(set)
    for host, group, name in troubles:
        if host is not None and group is not None:
            counts[host][name] += 1
            groups[host].add(group)
    hosts = [
        Host(
            host=host,
            groups=sorted(groups[host]),
            troubles={name: count for name, count in by_name.most_common() if name},
            injected=by_name[None],
        )
        for host, by_name in counts.items()
    ]
    return sorted(hosts, key=lambda each: (-sum(each.troubles.values()), -each.injected, each.host))


def _not_injected(
    found: Sequence[Straggler | Spike], incidents: list[Incident]
) -> Iterator[Straggler | Spike]:
    windows: defaultdict[object, list[tuple[float, float]]] = defaultdict(list)
    for each in incidents:
        until = each.at_secs + (each.total_secs or 0) + _REPORTING_SECS
        windows[each.fault, each.group].append((each.at_secs, until))
    for one in found:
        fault, secs = ("slow", one.secs) if isinstance(one, Straggler) else ("spike", 0)
        own = windows[fault, one.group]
        if not any(start <= one.at_secs + secs and one.at_secs <= end for start, end in own):
            yield one
