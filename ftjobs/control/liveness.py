"""Tells an agent that is lost from one that only the runner cannot hear.

Silence proves nothing, because the runner may be the one that is cut off or stalled. So other
agents, the witnesses, probe a silent one. It is lost only if they miss it, then the scheduler
answers the runner, and then they miss it again.
"""

from dataclasses import dataclass, field

from ftjobs.control.launches import Launch, Role, Slot
from ftjobs.control.state import RunState, Sighting
from ftjobs.model import events as ev
from ftjobs.model.agent_messages import AgentKey, Probe, Probed, Vitals

# An agent whose stream broke redials at once, so one that has not by now is dead.
_REDIAL_SECS = 1.0
_LAST_HOLDER_SECS = 60
_MAX_WITNESSES = 3
_MAX_PROBED = 128


@dataclass
class Contact:
    heard_at: float
    # Its stream was closed, as opposed to having gone quiet.
    hung_up: bool = False
    vitals: Vitals | None = None
    # This runner has not heard it under this key, so its silence says nothing about its host.
    inherited: bool = False
    # When the latest probe was ordered, the latest that reached it, and the latest that did not.
    probed_at: float = 0.0
    reached_at: float = 0.0
    missed_at: float = 0.0
    # When the first miss of this silence came in, and when the scheduler answered after that.
    doubted_at: float = 0.0
    confirmed_at: float = 0.0


@dataclass
class Findings:
    events: list[ev.Event] = field(default_factory=list)
    probes: list[tuple[AgentKey, Probe]] = field(default_factory=list)
    needs_poll: bool = False


class Liveness:
    def __init__(self, state: RunState) -> None:
        self._state = state
        self.contacts: dict[AgentKey, Contact] = {}

    @property
    def _timeout(self) -> float:
        return self._state.plan.recovery.node_timeout_secs

    def note_probes(self, report: Probed) -> None:
        for key, reached in report.reached:
            if (contact := self.contacts.get(key)) and reached:
                contact.reached_at = max(contact.reached_at, report.asked_at)
                contact.hung_up = False
            elif contact:
                contact.missed_at = max(contact.missed_at, report.asked_at)

    def sightings(self, now: float) -> list[Sighting]:
        """From the nodes that were heard lately, and whose attempt still runs."""
        running, heard_after = self._state.running_attempts(), now - self._timeout
        return [
            (attempt, contact.vitals)
            for (group, _, _), contact in self.contacts.items()
            if contact.vitals and contact.heard_at > heard_after
            if (attempt := running.get(group)) and attempt.number == contact.vitals.attempt
        ]

    def check(self, now: float, polled_from: float) -> Findings:
        """`polled_from` is when the runner began its latest poll that the scheduler answered."""
        findings, quiet_since = Findings(), now - self._timeout / 2
        quiet = [
            key
            for key, contact in self.contacts.items()
            if (contact.hung_up or contact.heard_at < quiet_since) and self._matters(key)
        ]
        if not quiet:
            return findings
        suspects = [key for key in quiet if now - self._seen_at(key) > self._patience(key) / 2]
        findings.probes = self._order_probes(suspects, now)
        for key in quiet:
            contact, (group, launch, node) = self.contacts[key], key
            is_silent = now - contact.heard_at > self._patience(key)
            if is_silent and self._slot(key).connected:
                findings.events.append(ev.AgentSilent(group=group, launch=launch, node=node))
        missed = [key for key in suspects if self.contacts[key].missed_at > self._seen_at(key)]
        lost = [key for key in missed if self._is_lost(key, now, polled_from, findings)]
        excuse = self._reasons_to_wait(suspects, now) if lost else {}
        for key in lost:
            (group, launch, node), hung_up = key, self.contacts[key].hung_up
            if key in excuse and not hung_up:
                findings.events.append(ev.Notice(message=excuse[key]))
            else:
                cause = "agent-died" if hung_up else "node-lost"
                loss = ev.AgentLost(group=group, launch=launch, node=node, cause=cause)
                loss.never_heard = self.contacts[key].inherited or None
                findings.events.append(loss)
        return findings

    def _is_lost(self, key: AgentKey, now: float, polled_from: float, findings: Findings) -> bool:
        contact, seen_at = self.contacts[key], self._seen_at(key)
        is_overdue = now - seen_at > self._patience(key)
        # During a long wait, the runner itself may be cut off after the scheduler's answer.
        is_stale = contact.doubted_at < contact.confirmed_at < now - 3 * self._timeout
        if contact.doubted_at <= seen_at or is_stale:
            contact.doubted_at = now
        if contact.confirmed_at <= contact.doubted_at:
            if polled_from < contact.doubted_at:
                findings.needs_poll = True
                return False
            contact.confirmed_at = now
        # A late answer may mean that the runner's cut has only just ended, and that the network
        # needs a moment yet.
        lateness = contact.confirmed_at - contact.doubted_at - self._timeout / 6
        settled_at = contact.confirmed_at + min(max(0, lateness), self._timeout)
        # An old miss proves nothing: the runner may have stalled since, and the agent come back.
        return is_overdue and contact.missed_at >= max(settled_at, now - self._timeout)

    def _reasons_to_wait(self, suspects: list[AgentKey], now: float) -> dict[AgentKey, str]:
        """Some losses would cost so much that they need more evidence."""
        groups = {group for group, _, _ in suspects}
        agents = set(filter(self._matters, self.contacts))
        all_hosts, reachable = (
            {self._slot(key).host for key in keys} for keys in (agents, agents - {*suspects})
        )
        # The larger part of a split cluster trains on, if it has the lighthouse.
        may_train_on = ev.LIGHTHOUSE in groups or self._state.plan.external_lighthouse
        if may_train_on and 2 * len(reachable) < len(all_hosts):
            message = "most nodes cannot be reached, so the scheduler must say if they are lost"
            return dict.fromkeys(suspects, message)
        holders = {group.number for group in self._state.holders()}
        return {
            key: "no group with the state can be reached, so they get a minute to come back"
            for key in suspects
            if key[0] in holders
            and holders <= groups
            and now - self._seen_at(key) < _LAST_HOLDER_SECS
        }

    def _order_probes(self, suspects: list[AgentKey], now: float) -> list[tuple[AgentKey, Probe]]:
        probe_secs = self._timeout / 6
        due = [key for key in suspects if now - self.contacts[key].probed_at > probe_secs]
        due = sorted(due, key=lambda key: self.contacts[key].probed_at)[:_MAX_PROBED]
        if not due:
            return []
        heard = [
            key
            for key, contact in self.contacts.items()
            if 0 <= now - contact.heard_at < self._timeout / 2 and not contact.hung_up
        ]
        able = {self._slot(key).host: key for key in heard}
        addresses = []
        for key in due:
            self.contacts[key].probed_at = now
            if able and (address := self._slot(key).address):
                addresses.append((key, address))
        probe = Probe(asked_at=now, timeout_secs=probe_secs, addresses=addresses)
        return [(key, probe) for key in list(able.values())[-_MAX_WITNESSES:] if addresses]

    def _seen_at(self, key: AgentKey) -> float:
        """The latest sign of life. A group that the others commit with is alive."""
        contact, group = self.contacts[key], self._state.owner(key[0])
        takes_part = group.has_attempt_in(self._launch(key)) and (
            group.holds_state or group.role is Role.LIGHTHOUSE
        )
        committed_at = self._state.step_at if takes_part and not contact.hung_up else 0
        return max(contact.heard_at, contact.reached_at, committed_at)

    def _patience(self, key: AgentKey) -> float:
        return min(self._timeout, _REDIAL_SECS) if self.contacts[key].hung_up else self._timeout

    def _matters(self, key: AgentKey) -> bool:
        launch, slot = self._launch(key), self._slot(key)
        is_wanted = not (launch.retired or launch.serves or slot.dropped)
        in_use = is_wanted or self._state.owner(key[0]).has_attempt_in(launch)
        return in_use and not slot.lost

    def _slot(self, key: AgentKey) -> Slot:
        return self._launch(key).slots[key[2]]

    def _launch(self, key: AgentKey) -> Launch:
        launch = self._state.find_launch(*key[:2])
        assert launch is not None, "a launch's contacts are forgotten with it"
        return launch
