"""Says what has gone wrong in a trial, and what to change."""

import math
import statistics
from collections.abc import Sequence

from ftjobs.api._checking.trial import Trial
from ftjobs.model import events as ev
from ftjobs.model.guides import PORTING
from ftjobs.model.noise import explained
from ftjobs.model.testimony import Batch

Curve = Sequence[tuple[int, float | None]]

REGISTER = f"register and load all that a step depends on; see {PORTING}"
END_BY_THE_STEP = f"end the loop by `manager.current_step()`, or use ftjobs.loop; see {PORTING}"
# So many restarts cannot all fall on the start of an epoch by chance.
_RESTARTS_THAT_PROVE = 4


class FailedError(Exception):
    def __init__(self, detail: str, advice: str = "") -> None:
        self.detail, self.advice = detail, advice


def require_a_sound_model(trial: Trial) -> None:
    state = trial.state
    if counted := [each for each in trial.of(ev.OwnCountSeen) if each.step and each.where]:
        raise FailedError(f"group {counted[0].group}: {counted[0].detail}", END_BY_THE_STEP)
    if differences := trial.of(ev.StateDiffered):
        found = differences[0]
        advice = f"average every gradient between the groups, and seed them alike; see {PORTING}"
        has_restarted = trial.of(ev.FaultInjected) or state.plan.continues
        who = ev.groups_label(found.suspects)
        raise FailedError(f"{who}: {found.detail}", REGISTER if has_restarted else advice)
    if state.verification.failure:
        raise FailedError(state.verification.failure.message)
    if state.ending and state.ending.outcome != "succeeded":
        raise FailedError(explained(state.ending.message, state.ending.log_tail))


def require_no_other_failure(trial: Trial, since: int) -> None:
    """An attempt may end only for the fault that hit it, or for a rollback."""
    hit = {(each.group, each.attempt) for each in trial.of(ev.FaultInjected)}
    for stop in trial.of(ev.AttemptStopping, since):
        is_planned = stop.cause in ("rollback", "completed", "run-ended", "missed-the-end")
        if not is_planned and (stop.group, stop.attempt) not in hit:
            tail = trial.state.groups[stop.group].log_tail
            what = explained(stop.detail or stop.cause, tail)
            advice = (
                f"see `ftjobs logs {trial.run.id} --group {stop.group} --attempt {stop.attempt}`"
            )
            raise FailedError(
                f"{ev.group_label(stop.group)}, which no fault had hit: {what}", advice
            )


def require_that_nothing_begins_again(clean: list[Batch], restarts: list[list[Batch]]) -> None:
    """`restarts` has one group's batches in each later start. Its first may precede its heal."""
    known = [each[1:3] for each in restarts if each[2:] and each[2].steps_done > 3]
    if len(start := clean[1:3]) < 2 or not known:
        return
    counts, latest = [each.scheduled for each in start], known[-1]
    due = max((e.scheduled for e in clean if e.steps_done < latest[1].steps_done), default=0)
    if latest[1].scheduled <= counts[1] < due:
        detail = f"a restarted group's schedule begins again, at step {latest[1].steps_done}"
        raise FailedError(detail, f"register the learning-rate scheduler; see {PORTING}")
    digests = [each.digest for each in clean]
    pair, pairs = digests[1:3], [digests[at : at + 2] for at in range(2, len(digests))]
    repeats = [each for each in known if [batch.digest for batch in each] == pair]
    if pair[0] == pair[1] or len(repeats) < len(known):
        return
    # Unshuffled data comes again in every epoch.
    period = pair in pairs and clean[2 + pairs.index(pair)].steps_done - clean[1].steps_done
    phases = {each[1].steps_done % period for each in repeats} if period else None
    if phases is None or (len(repeats) >= _RESTARTS_THAT_PROVE and len(phases) > 1):
        detail = f"a restarted group reads its first batches again, at step {latest[0].steps_done}"
        advice = f"register the loader's position, or choose the batch by the step; see {PORTING}"
        raise FailedError(detail, advice)


def compare_curves(name: str, clean: Curve, faulty: Curve) -> str:
    """Faults change the batches, so only a loss that is clearly higher at the end fails."""
    last = min(clean[-1][0], faulty[-1][0])
    theirs, ours = (
        [math.nan if v is None else v for s, v in c if s <= last] for c in (clean, faulty)
    )
    if not (theirs and ours):
        return ""
    tail, own_tail = (each[-max(3, len(each) // 5) :] for each in (theirs, ours))
    mean, own_mean = sum(tail) / len(tail), sum(own_tail) / len(own_tail)
    words = f"{name} ends at {own_mean:.4g}, and at {mean:.4g} in the clean run"
    if "loss" in name.lower() and all(map(math.isfinite, theirs)):
        allowed = max((max(theirs) - mean) / 4, 3 * statistics.pstdev(tail), abs(mean) / 20)
        if not own_mean <= mean + allowed:
            raise FailedError(words, REGISTER)
    return words
