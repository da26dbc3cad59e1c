"""The parts of a step for one Manager. Each feature is wholly on, or wholly off with a reason."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

from ftjobs.model import guarantees, testimony
from ftjobs.model.worker_messages import HookSettings
from ftjobs.worker.adapter import baby, corrections, ddp, listeners, requirements
from ftjobs.worker.adapter.manager import Manager
from ftjobs.worker.agent_link import AgentLink
from ftjobs.worker.broken_quorums import BrokenQuorums
from ftjobs.worker.state.checkpoints import CheckpointWatch
from ftjobs.worker.state.fingerprints import Fingerprints
from ftjobs.worker.state.heal_meter import HealMeter
from ftjobs.worker.state.heals import WholeHeals
from ftjobs.worker.state.registered import RegisteredState
from ftjobs.worker.state.restoring import Restore
from ftjobs.worker.state.saving import Saves
from ftjobs.worker.state.traffic import Traffic
from ftjobs.worker.step.activity import Activity
from ftjobs.worker.step.faults import InProcessFaults
from ftjobs.worker.step.finish_step import FinishStep
from ftjobs.worker.step.gradient_guard import GradientGuard, LossScaling
from ftjobs.worker.step.interrupts import Abort, Interrupts
from ftjobs.worker.step.loop_watch import LoopWatch
from ftjobs.worker.step.nccl import NcclSettings
from ftjobs.worker.step.rounds import RoundReporter
from ftjobs.worker.step.signals import DeferredSignals
from ftjobs.worker.step.stopwatch import Stopwatch
from ftjobs.worker.step.traps import Traps
from ftjobs.worker.step.witness import Witness

T = TypeVar("T")


@dataclass
class Process:
    """What has to be there before the script makes a Manager, and serves all that it makes."""

    link: AgentLink
    settings: HookSettings
    nccl_settings: NcclSettings
    checkpoints: CheckpointWatch
    loss_scaling: LossScaling
    signals: DeferredSignals = field(default_factory=DeferredSignals)


class _Off:
    def __getattr__(self, method: str) -> None:
        return None


class Parts:
    def __init__(
        self, torchfts: Any, state: RegisteredState, traffic: Traffic, process: Process
    ) -> None:
        link, settings, assist = process.link, process.settings, process.settings.assist
        self._torchfts, self._link = torchfts, link
        self.features: list[str] = []
        self.losses: list[str] = []

        # First, because the Manager below keeps the group's methods as they are at that time.
        self._make("baby-groups", assist and baby.is_used(torchfts), baby.correct, torchfts)
        self._make("patient-quorum", assist, corrections.wait_patiently_for_quorums, torchfts)
        self._make("ddp", assist, ddp.replace_its_hook, settings.overlap_allreduces)
        self._make("one-address", True, listeners.advertise, torchfts, settings.host)

        self.manager = manager = Manager(torchfts)
        broken = BrokenQuorums()
        foreign = None if manager.group.is_torchfts else guarantees.TORCHS_OWN_GROUP

        self._make("loop", manager.is_the_loops, lambda: torchfts.meet_ftjobs(link.send, settings))
        is_plain = not manager.is_the_loops  # the loop keeps its own work, and its own count

        self.rounds = self._make("rounds", True, RoundReporter, manager, link, state)
        self.activity = self._make("phases", True, Activity, manager)
        self.stopwatch = self._make("stopwatch", True, Stopwatch, manager)
        self.checkpoints = self._make("checkpoints", True, lambda: process.checkpoints)
        self.faults = self._make("faults", True, InProcessFaults, manager, link, unless=foreign)
        self.traps = self._make("traps", True, Traps, manager, link)
        self.witness = self._make(
            "witness", testimony.VARIABLE in os.environ, Witness, manager, state
        )
        self.heal_meter = self._make("transfers", True, HealMeter, manager, link, traffic)
        why_open = None if manager.has_our_transport else guarantees.OWN_TRANSPORT
        self._make("private-heals", settings.identity, lambda: None, unless=why_open)
        self.abort = self._make("abort-after-failed-commit", assist, Abort, manager.group)
        self.nccl_settings = self._make("nccl-settings", assist, lambda: process.nccl_settings)
        self.interrupts = self._make(
            "interrupts", assist, Interrupts, manager, broken, traffic, unless=foreign
        )
        self.heals = self._make(
            "whole-heals",
            assist,
            *(WholeHeals, manager, state, broken, traffic, lambda: process.settings),
        )
        self.finish = self._make(
            "finish-step",
            assist and is_plain and settings.finish_step is not False,
            *(FinishStep, manager, self.interrupts),
            unless=foreign or self._why_no_step_can_be_finished(settings),
        )
        self.guard = self._make(
            "gradient-guard",
            settings.guard_gradients,
            *(GradientGuard, manager, link, process.loss_scaling),
        )
        self.fingerprints = self._make(
            "fingerprints", settings.verify_every, Fingerprints, manager, link, state, settings
        )
        self.loop = self._make(
            "loop-watch", settings.verify_every and is_plain, LoopWatch, manager, link
        )
        self.saves = self._make(
            "saves",
            settings.state_dir,
            *(Saves, manager, link, state, lambda: process.settings, self.activity.excused),
            self.traps.while_saving,
        )
        self.restore = cast(Restore, _Off())
        if "saves" in self.features:
            self.restore = Restore(manager, link, state, settings)
            process.signals.install()
        if not manager.has_our_transport:
            corrections.fetch_without_proxies()

    def _make(
        self,
        feature: str,
        is_wanted: object,
        make: Callable[..., T],
        *args: Any,
        unless: str | None = None,
    ) -> T:
        """`unless` is why the script's own choices rule the feature out, if they do."""
        if not is_wanted:
            return cast(T, _Off())
        if not unless and (name := requirements.first_missing(self._torchfts, feature)):
            unless = guarantees.UNKNOWN_INTERNALS
            self._link.warn(f"the {feature} hook does not fit this torchft, and is off: no {name}")
        if unless:
            self.losses.append(guarantees.loss(feature, unless))
            return cast(T, _Off())
        self.features.append(feature)
        return make(*args)

    def _why_no_step_can_be_finished(self, settings: HookSettings) -> str | None:
        if not self.manager.has_plain_group:
            return guarantees.NOT_A_PLAIN_GROUP
        if self.manager.group.is_nccl and not settings.finish_step:
            return guarantees.NEVER_RUN_ON_NCCL
        return None if "interrupts" in self.features else guarantees.UNKNOWN_INTERNALS
