"""Adds the trouble up by host, so that a repeat offender stands out."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import TypeVar

from ftjobs.model.causes import CAUSES
from ftjobs.report.incidents import as_time
from ftjobs.report.ledger import Ledger
from ftjobs.report.model import Evidence, Host, Incident, Spike, Straggler, SuspectHost
from ftjobs.report.wording import duration

# A spike or a straggler is reported up to this long after the fault that caused it is over.
_REPORTING_SECS = 5
_LONG_STRAGGLE_SECS = 60
_REPEATED_POISONINGS = 3
_MAX_EVIDENCE = 5
_Anomaly = TypeVar("_Anomaly", Straggler, Spike)


def tally_hosts(
    incidents: list[Incident], stragglers: list[Straggler], spikes: list[Spike], ledger: Ledger
) -> list[Host]:
    """The worst comes first. Trouble with no name here was injected."""
    troubles: list[tuple[str | None, int | None, str | None]] = [
        *((each.host, each.group, "straggler") for each in _not_injected(stragglers, incidents)),
        *((each.host, each.group, "spike") for each in _not_injected(spikes, incidents)),
    ]
    everywhere = _errors_everywhere(incidents, ledger)
    for incident in incidents:
        for hit in incident.hits:
            if hit.fault or hit.cause == "fault":
                troubles.append((hit.host, incident.group, None))
            elif CAUSES[hit.cause].blame != "plan" and hit.error not in everywhere:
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


def suspect_hosts(
    ledger: Ledger, incidents: list[Incident], stragglers: list[Straggler], origin: float
) -> list[SuspectHost]:
    """Only what points at the hardware counts. A script can crash or hang on any host."""
    found: defaultdict[str | None, list[tuple[float, str]]] = defaultdict(list)
    for check in ledger.failed_checks:
        found[check.host].append((check.at - origin, f"unfit: {check.problem}"))
    everywhere = _errors_everywhere(incidents, ledger)
    hits = [hit for incident in incidents for hit in incident.hits]
    for event in ledger.avoided:
        there = [hit for hit in hits if hit.host == event.avoid_host and hit.error]
        is_the_scripts = event.cause == "bad-node" and there and there[-1].error in everywhere
        if event.cause in ("node-lost", "false-start", "bad-node") and not is_the_scripts:
            found[event.avoid_host].append((event.at - origin, event.detail))
    swapped = {event.avoid_host for event in ledger.avoided if event.cause == "straggler"}
    for slow in _not_injected(stragglers, incidents):
        if slow.secs >= _LONG_STRAGGLE_SECS or slow.host in swapped:
            how = f"{slow.slowdown:.1f} times slower than its peers for {duration(slow.secs)}"
            found[slow.host].append((slow.at_secs, f"rank {slow.rank} was {how}"))
    poisonings = defaultdict(list)
    for hit in hits:
        if hit.cause == "bad-gradients" and not hit.fault:
            poisonings[hit.host].append((hit.at_secs, hit.detail))
    for host, each in poisonings.items():
        if len(each) >= _REPEATED_POISONINGS or host in found:
            known = {detail for _, detail in found[host]}
            found[host] += [(secs, detail) for secs, detail in each if detail not in known]
    return [
        SuspectHost(
            host=host,
            count=len(findings),
            evidence=[
                Evidence(at_secs=round(secs, 3), time=as_time(origin + secs), detail=detail)
                for secs, detail in sorted(findings)[-_MAX_EVIDENCE:]
            ],
        )
        for host, findings in sorted(found.items(), key=lambda item: -len(item[1]))
        if host is not None
    ]


def _errors_everywhere(incidents: list[Incident], ledger: Ledger) -> set[str]:
    """An exception that every host has had, or every one of several groups, is the script's."""
    hosts, groups = defaultdict(set), defaultdict(set)
    for incident in incidents:
        for hit in (each for each in incident.hits if each.error):
            hosts[hit.error].add(hit.host)
            groups[hit.error].add(incident.group)
    lives = {group: own for group, own in ledger.lives.items() if group >= 0}
    all_hosts = {
        host for own in lives.values() for life in own for host in life.launch.hosts.values()
    }
    in_all_groups = {error for error in groups if len(lives) > 1 and groups[error] >= lives.keys()}
    return in_all_groups | {
        error for error in hosts if len(all_hosts) > 1 and hosts[error] >= all_hosts
    }


def _not_injected(found: Sequence[_Anomaly], incidents: list[Incident]) -> Iterator[_Anomaly]:
    windows: defaultdict[object, list[tuple[float, float]]] = defaultdict(list)
    for each in incidents:
        until = each.at_secs + (each.total_secs or 0) + _REPORTING_SECS
        windows[each.fault, each.group].append((each.at_secs, until))
    for one in found:
        fault, secs = ("slow", one.secs) if isinstance(one, Straggler) else ("spike", 0)
        own = windows[fault, one.group]
        if not any(start <= one.at_secs + secs and one.at_secs <= end for start, end in own):
            yield one
