"""Waits for the moment at which a fault is to strike."""

import asyncio
import itertools

from ftjobs.control.journal import Journal
from ftjobs.model import agent_messages as wire
from ftjobs.model import events as ev
from ftjobs.model.client_messages import Inject
from ftjobs.runner.agent_hub import AgentHub


class Ambush:
    """Its trap holds one rank of each group at that moment, until it is lifted."""

    def __init__(self, request: Inject, ranks: dict[int, int], number: int) -> None:
        self.request, self.ranks, self.number = request, ranks, number
        # The first group to get there.
        self.caught: asyncio.Future[int] = asyncio.Future()

    def catch(self, group: int | None) -> None:
        if group is not None and group in self.ranks and not self.caught.done():
            self.caught.set_result(group)


class Ambushes:
    def __init__(self, journal: Journal, hub: AgentHub) -> None:
        self._state, self._hub = journal.state, hub
        self._laid: dict[int, Ambush] = {}
        # Workers outlive runners, and remember their numbers.
        self._numbers = itertools.count(int(journal.now() * 1000))
        journal.listeners.append(self._note_event)
        hub.trap_listeners.append(self._note_trap)

    def lay(self, request: Inject, ranks: dict[int, int]) -> Ambush:
        ambush = Ambush(request, ranks, next(self._numbers))
        self._laid[ambush.number] = ambush
        for group in ranks:
            self._send(ambush, group)
        return ambush

    def lift(self, ambush: Ambush, but_for: list[int]) -> None:
        if not self._laid.pop(ambush.number, None):
            return
        for group in ambush.ranks.keys() - but_for:
            lift = wire.Trap(number=ambush.number, rank=ambush.ranks[group], is_lifted=True)
            self._hub.send_to_group(group, lift)

    def _send(self, ambush: Ambush, group: int) -> None:
        when = ambush.request.model_dump(include={"during", "at_step"})
        trap = wire.Trap(number=ambush.number, rank=ambush.ranks[group], **when)
        self._hub.send_to_group(group, trap)

    def _note_trap(self, report: wire.TrapSprung) -> None:
        if ambush := self._laid.get(report.number):
            ambush.catch(report.group)

    def _note_event(self, event: ev.Event) -> None:
        for ambush in self._laid.values():
            during, at_step = ambush.request.during, ambush.request.at_step or 0
            if isinstance(event, ev.HooksInstalled) and event.group in ambush.ranks:
                self._send(ambush, event.group)
            # The relay sees these two also in a program that has no hooks.
            elif isinstance(event, ev.HealStarted) and event.step + 1 >= at_step:
                ambush.catch({"heal": event.group, "heal-source": event.source}.get(during or ""))
            elif isinstance(event, ev.StepCommitted) and not during and event.step + 1 >= at_step:
                ambush.catch(next(iter(ambush.ranks.keys() - self._with_hooks()), None))

    def _with_hooks(self) -> list[int]:
        return [n for n, each in self._state.running_attempts().items() if each.has_hooks]
