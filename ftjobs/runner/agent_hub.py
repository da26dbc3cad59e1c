"""The runner's side of the agents' streams: takes their reports, and keeps their orders current."""

import asyncio
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from pydantic import BaseModel

from ftjobs import PROTOCOL
from ftjobs.control import adoption, assignments, code_changes
from ftjobs.control.comparing import Comparer
from ftjobs.control.journal import Journal
from ftjobs.control.liveness import Contact, Liveness
from ftjobs.control.round_merger import RoundMerger
from ftjobs.model import agent_messages as wire
from ftjobs.model import events as ev
from ftjobs.model import protocol
from ftjobs.model.agent_messages import AgentKey

_ACK_EVERY_REPORTS = 20
_MAX_QUEUED_ORDERS = 256
_BATCH = 16
_BATCH_GAP_SECS = 0.004
# How fast two monotonic clocks are allowed to drift apart.
_DRIFT = 1e-4
# Agents find a new runner through the file system, whose caches take their time.
_FIRST_CONTACT_SECS = 10
_CHANGES_ASSIGNMENTS = (
    ev.RunEnding,
    ev.SettingsChanged,
    ev.Scaled,
    ev.StopRequested,
    ev.StopRefused,
)
_CHANGES_FACTS = (
    ev.GroupsGathered,
    ev.StopRequested,
    ev.AttemptStopping,
    ev.AttemptEnded,
    ev.LeftBehind,
    *(ev.SaveBegan, ev.StateSaved, ev.SaveFailed, ev.SaveSettled, ev.StopRefused),
    ev.RollbackStarted,
    ev.RollbackEnded,
    *(ev.StateDiffered, ev.EndReached, ev.SettingsChanged),
)


@dataclass
class Session:
    """One stream. None in the queue ends it."""

    key: AgentKey
    hello: wire.Hello
    outgoing: asyncio.Queue[bytes | None] = field(default_factory=asyncio.Queue)
    assignment: wire.Assignment | None = None
    floor_sent: int = -1
    failed_last_round: bool = False
    acknowledged: int = 0
    clock_offset: float = math.inf
    last_sent: float = 0.0

    def send(self, order: BaseModel | bytes) -> None:
        # An agent that reads nothing is cut off, and gets current orders if it dials again.
        if self.outgoing.qsize() > _MAX_QUEUED_ORDERS:
            return
        if self.outgoing.qsize() == _MAX_QUEUED_ORDERS:
            self.outgoing.put_nowait(None)
        else:
            self.outgoing.put_nowait(order if isinstance(order, bytes) else _encode(order))


class AgentHub:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._state = journal.state
        self._sessions: dict[int, dict[AgentKey, Session]] = {}
        self._taken_through: dict[AgentKey, int] = {}
        self._rounds = RoundMerger()
        self._comparer = Comparer()
        self._changed_groups: set[int] = set()
        self._facts_changed = asyncio.Event()
        self.round_listeners: list[Callable[[wire.Round], None]] = []
        self.trap_listeners: list[Callable[[wire.TrapSprung], None]] = []
        self.liveness = Liveness(self._state)
        self.contacts = self.liveness.contacts
        first_contact_by = journal.now() + _FIRST_CONTACT_SECS
        self.contacts |= {
            (launch.group, launch.number, node): Contact(first_contact_by, inherited=True)
            for launch in self._state.launches()
            for node in launch.hosts
        }
        journal.listeners.append(self._note_change)

    def take_backlog(self, reports: Iterable[tuple[AgentKey, int | None, wire.Report]]) -> None:
        """Takes the reports that agents, spares or not, saved when they exited with no runner."""
        for key, spare, report in sorted(reports, key=lambda item: item[2].at):
            report.at = min(report.at, self._journal.now())
            launch = self._state.find_launch(*key[:2])
            if launch is None or launch.stand_ins.get(key[2]) == spare:
                self._take(key, report)

    def attach(self, hello: wire.Hello, update: wire.Update) -> Session:
        journal, state, key = self._journal, self._state, hello.key
        session = Session(key, hello)
        if hello.protocol != PROTOCOL:
            if not state.ending:
                journal.notice(protocol.refusal(hello.host))
            session.send(wire.Assignment(leave=True))
            return session
        journal.record_all(adoption.adopt_launch(state, hello.group, hello.launch, hello.inside))
        launch = state.find_launch(hello.group, hello.launch)
        is_ours = launch and launch.job.inside == hello.inside
        if is_ours:
            journal.record_all(adoption.adopt_spares(state, hello))
        if not (is_ours and launch and launch.expects(hello.node, hello.spare, hello.address)):
            session.send(wire.Assignment(leave=True))
            return session
        if previous := self._sessions.setdefault(hello.group, {}).get(key):
            previous.outgoing.put_nowait(None)
        self._sessions[hello.group][key] = session
        self.contacts[key] = Contact(journal.now())
        journal.record_all(adoption.adopt_attempt(state, hello))
        for report in adoption.missing_milestones(state, hello):
            report.at = round(journal.now() - max(0, update.sent - report.at), 4)
            self._take(key, report)
        self.receive(session, update)
        session.send(assignments.current_facts(state))
        self._changed_groups.add(hello.group)
        return session

    def detach(self, session: Session) -> None:
        if self._is_current(session):
            del self._sessions[session.key[0]][session.key]
            contact = self.contacts[session.key]
            now = self._journal.now()
            # A stream that a ping timeout closed belongs to a node that had gone quiet before.
            if now - contact.heard_at < self._state.plan.recovery.node_timeout_secs:
                self.contacts[session.key] = Contact(now, hung_up=True)

    def receive(self, session: Session, update: wire.Update) -> None:
        now = self._journal.now()
        if self._is_current(session):
            contact = self.contacts[session.key]
            contact.heard_at, contact.vitals = now, update.vitals
            # The quickest message so far gives the best estimate of the agent's clock.
            drift = _DRIFT * abs(update.sent - session.last_sent)
            session.clock_offset = min(session.clock_offset + drift, now - update.sent)
            session.last_sent = update.sent
            for number, report in update.reports:
                if number > self._taken_through.get(session.key, 0):
                    self._taken_through[session.key] = number
                    report.at = round(min(now, report.at + session.clock_offset), 4)
                    self._take(session.key, report)
                    if isinstance(report, wire.Round):
                        session.failed_last_round = not report.committed
            # After its reports, so that the policy knows them when it sees the agent.
            self._note_connected(session.hello)
        if update.reports:
            last = update.reports[-1][0]
            urgent = any(not isinstance(report, wire.ROUTINE) for _, report in update.reports)
            if urgent or last - session.acknowledged >= _ACK_EVERY_REPORTS:
                session.acknowledged = last
                session.send(wire.Ack(through=last))

    def send_to(self, key: AgentKey, order: BaseModel) -> bool:
        session = self._sessions.get(key[0], {}).get(key)
        if session:
            session.send(order)
        return session is not None

    def send_to_group(self, group: int, order: BaseModel) -> None:
        for session in self._sessions.get(group, {}).values():
            session.send(order)

    def send_assignments(self) -> None:
        groups, self._changed_groups = self._changed_groups, set()
        for group in groups:
            for session in self._sessions.get(group, {}).values():
                assignment = assignments.assignment_for(self._state, *session.key)
                if assignment != session.assignment:
                    session.assignment = assignment
                    # The latest step goes first, or the attempt could join a quorum behind it.
                    self._send_facts([session])
                    session.send(assignment)

    async def spread_facts(self) -> None:
        """Tells every relay of each change, a few at a time, so a restart order can overtake."""
        while True:
            await self._facts_changed.wait()
            self._facts_changed.clear()
            relays = list(self._relays())
            for first in range(0, len(relays), _BATCH):
                self._send_facts(relays[first : first + _BATCH])
                await asyncio.sleep(_BATCH_GAP_SECS)

    def tick(self) -> None:
        """Sends the latest step to relays that may be behind, and ends overdue comparisons."""
        groups, floor = self._state.groups, assignments.floor(self._state)
        stale = (each for each in self._relays() if each.floor_sent != floor)
        behind = [s for s in stale if s.failed_last_round or not groups[s.key[0]].holds_state]
        self._send_facts(behind)
        self._journal.record_all(self._comparer.flush(self._state, self._journal.now()))

    def _note_connected(self, hello: wire.Hello) -> None:
        launch = self._state.find_launch(hello.group, hello.launch)
        slot = launch and launch.slots[hello.node]
        if slot and not (slot.connected or slot.lost):
            fields = hello.model_dump(include=set(ev.AgentConnected.model_fields))
            used = adoption.attempts_used(self._state, hello)
            self._journal.record(ev.AgentConnected(**fields, attempts_used=used))

    def _relays(self) -> Iterator[Session]:
        for group, sessions in self._sessions.items():
            if group >= 0:
                yield from (session for key, session in sessions.items() if key[2] == 0)

    def _send_facts(self, sessions: list[Session]) -> None:
        facts = assignments.current_facts(self._state, self._journal.now())
        body = _encode(facts)
        for session in sessions:
            session.floor_sent = facts.floor
            session.send(body)

    def _is_current(self, session: Session) -> bool:
        return self._sessions.get(session.key[0], {}).get(session.key) is session

    def _take(self, key: AgentKey, report: wire.Report) -> None:
        if getattr(report, "group", key[0]) != key[0] or not self._state.has_owner(key[0]):
            return
        attempt = self._state.owner(key[0]).attempt
        # If a history has lost its end, two launches can have used one attempt number.
        if isinstance(report, ev.AttemptEvent) and attempt and attempt.launch.number != key[1]:
            return
        if isinstance(report, wire.Round):
            self._journal.record_all(self._rounds.merge(self._state, report))
            for listener in self.round_listeners:
                listener(report)
        elif isinstance(report, wire.Fingerprint):
            self._journal.record_all(self._comparer.add(self._state, report))
        elif isinstance(report, ev.CodeSeen):
            self._journal.record_all(code_changes.news_in(self._state, report))
        elif isinstance(report, wire.TrapSprung):
            for hear in self.trap_listeners:
                hear(report)
        elif isinstance(report, wire.Probed):
            self.liveness.note_probes(report)
        elif isinstance(report, wire.Interrupt):
            self.send_to_group(report.group, report)
        else:
            self._journal.record(report)
        if isinstance(report, ev.WorkersExited):  # before the policy takes the run for a success
            self._journal.record_all(self._comparer.flush(self._state, self._journal.now()))

    def _note_change(self, event: ev.Event) -> None:
        if isinstance(event, ev.LaunchEvent | ev.AttemptEvent):
            self._changed_groups.add(event.group)
        if isinstance(event, ev.LaunchEvent):
            self._forget_if_gone(event)
        if isinstance(event, ev.SpareTaken):
            self._changed_groups.add(ev.SPARES)
            self._forget(key := (event.group, event.launch, event.node))
            self.contacts[key] = Contact(self._journal.now(), inherited=True)
        if isinstance(event, ev.LaunchRequested) and event.inside:
            self._changed_groups.add(event.inside[0])
        if isinstance(event, _CHANGES_ASSIGNMENTS):
            self._changed_groups.update(self._sessions)
        has_new_lighthouse = isinstance(event, ev.ServiceReady) and event.group == ev.LIGHTHOUSE
        groups = self._state.groups
        is_repair = isinstance(event, ev.HealStarted) and groups[event.group].differences
        if has_new_lighthouse or is_repair or isinstance(event, _CHANGES_FACTS):
            self._facts_changed.set()

    def _forget_if_gone(self, event: ev.LaunchEvent) -> None:
        keys = [(event.group, event.launch, n) for n in range(self._state.nodes_of(event.group))]
        if event.group == ev.SPARES and isinstance(event, ev.JobEnded):
            keys = list(self.contacts)  # it may have been the last job of a group's launch
        for key in keys:
            if self._state.find_launch(*key[:2]) is None:
                self._forget(key)

    def _forget(self, key: AgentKey) -> None:
        self.contacts.pop(key, None)
        self._taken_through.pop(key, None)
        if session := self._sessions.get(key[0], {}).pop(key, None):
            session.send(wire.Assignment(leave=True))


def _encode(order: BaseModel) -> bytes:
    return order.model_dump_json().encode()
