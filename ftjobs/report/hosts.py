"""Adds the trouble up by host, so that a repeat offender stands out."""

from collections import Counter, defaultdict

from ftjobs.model.causes import CAUSES
from ftjobs.report.model import Host, Incident, Setback, Spike, Straggler


def tally_hosts(
    incidents: list[Incident], stragglers: list[Straggler], spikes: list[Spike]
) -> list[Host]:
    """The worst comes first. Trouble with no name here was injected."""
    troubles: list[tuple[str | None, int | None, str | None]] = [
        *((each.host, each.group, "straggler") for each in stragglers),
        *((each.host, each.group, "spike") for each in spikes),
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
