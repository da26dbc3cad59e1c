"""Counts failures against the restart budgets, and takes counts back."""

from ftjobs.control.launches import Launch, Role
from ftjobs.control.state import Group, RunState
from ftjobs.model.causes import CAUSES, Reason


def charge(state: RunState, group: Group, launch: Launch, reason: Reason) -> None:
    attempt = group.attempt if group.attempt and group.attempt.launch is launch else None
    if attempt and not launch.charged:
        worked = attempt.has_committed or group.role is Role.LIGHTHOUSE
        new_steps = state.high_water - attempt.high_water_at_start
        if worked and new_steps >= CAUSES[reason.cause].progress_steps:
            group.setbacks, group.strikes, launch.failures = 0, 0, []
    group.was_signalled |= reason.cause == "terminated"
    blame = CAUSES[reason.cause].blame
    if launch.charged or blame == "plan":
        return
    launch.charged = True
    group.setback = reason
    group.setbacks += 1
    if blame == "script":
        group.strikes += 1
        launch.failures.append(attempt.suspect_node if attempt else None)
    if blame != "nobody":
        count_failure(state, group)


def count_failure(state: RunState, group: Group) -> None:
    if group.role is Role.TRAINER:
        state.failures += 1
        group.failure_number = state.failures


def forgive(group: Group) -> None:
    group.abandoned = group.setback = group.rejection = None
    group.setbacks = group.strikes = group.failure_number = 0
    group.differences = []


def excuse_failed_rounds(state: RunState) -> None:
    """Rounds and heals fail whenever a member goes, so the count starts again."""
    state.failed_rounds.rounds = 0
    for group in state.groups.values():
        if group.attempt:
            group.attempt.heals.count = 0
