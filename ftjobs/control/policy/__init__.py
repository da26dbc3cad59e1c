"""Every restart decision, as a pure function of the state and the time."""

from ftjobs.control.policy import (
    bad_gradients,
    budget,
    ending,
    failed_rounds,
    failures,
    guest_lighthouse,
    health,
    launching,
    repairs,
    restarts,
    rollback,
    spares,
    stopping,
    time_limits,
    unfit_scripts,
)
from ftjobs.control.state import RunState
from ftjobs.model.events import Event

# In order of precedence. A rule can rely on those above it having nothing left to do.
_CHECKLIST = (
    ending.notice_completion,
    failures.retire_broken_launches,
    failures.stop_broken_attempts,
    failures.end_stopped_attempts,
    spares.release_used_spares,
    stopping.end_once_saved,
    ending.end_or_go_on,
    ending.wind_down,
)
_WHILE_TRAINING = (
    unfit_scripts.refuse_separate_trainings,
    unfit_scripts.stop_if_none_knows_the_end,
    repairs.stop_what_no_heal_cures,
    restarts.take_turns,
    budget.abandon_spent_groups,
    launching.keep_the_state,
    budget.fail_hopeless_run,
    bad_gradients.find_the_cause,
    bad_gradients.judge_overflows,
    failed_rounds.stop_groups_that_cannot_join,
    failed_rounds.break_the_loop,
    launching.retire_unwanted_groups,
    restarts.spread_the_new_count,
    rollback.begin,
    rollback.restart_stale_attempts,
    rollback.accept_best_offer,
    guest_lighthouse.withdraw,
    guest_lighthouse.request,
    health.judge_unfit_nodes,
    time_limits.hand_over,
    time_limits.replace_jobs,
    spares.swap_harmful_nodes,
    launching.leave_bad_nodes,
    spares.fill_vacancies,
    launching.stop_excluding_nodes,
    launching.request_launches,
    launching.start_attempts,
    launching.gather_groups,
    spares.keep_the_pool_full,
)


def decide(state: RunState, now: float) -> list[Event]:
    """The next decisions. Apply them and ask again, until there are none."""
    if state.ended:
        return []
    is_over = state.ending or state.finished or state.stopping
    for rule in _CHECKLIST + (() if is_over else _WHILE_TRAINING):
        if decisions := list(rule(state, now)):
            for decision in decisions:
                decision.at = now
            return decisions
    return []
