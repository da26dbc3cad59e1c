"""Is the model still right? Any failed check decides; otherwise the comparisons do."""

from bisect import bisect_right
from collections.abc import Callable
from itertools import accumulate

from ftjobs.model.events import HealStarted, RunCreated, StateHeld
from ftjobs.report.commits import Commits
from ftjobs.report.comparisons import Comparisons
from ftjobs.report.ledger import Ledger, Life
from ftjobs.report.model import Verdict
from ftjobs.report.outages import Outage
from ftjobs.report.wording import counted, listed, target

_MAX_UNEXPLAINED_HEALS = 2
# An attempt that keeps up for this many steps has healed, whatever happens to it later.
_STEPS_TO_SETTLE = 10


def judge(
    header: RunCreated,
    ledger: Ledger,
    commits: Commits,
    comparisons: Comparisons,
    outages: list[Outage],
) -> Verdict:
    if poisoned := _not_finite(ledger):
        return poisoned
    if failure := ledger.failure:
        return Verdict(
            **failure.model_dump(include={"step", "entries", "suspects", "weights_agree"}),
            result="fail",
            reason=failure.message,
            group=next(iter(failure.suspects), None),
            entry=next(iter(failure.entries), None),
        )
    if header.verify:
        trouble_at = min((outage.window[0] for outage in outages), default=float("inf"))
        back_at = max((o.end for o in outages if o.result == "recovered"), default=None)
        recovery = None if back_at is None else (back_at, commits.step_at(back_at))
        state = comparisons.judge(trouble_at, recovery, strict=header.verify is True)
        if state.result == "pass":
            state.reason += _differences(ledger, commits.step_at(float("inf")))
        if state.result == "pass" and header.verify_ignore:
            state.reason += f"; verify_ignore left out {', '.join(header.verify_ignore)}"
    else:
        state = Verdict(result="unknown", reason="the state was not compared, as `verify` is off")
    if state.result == "fail":
        return state
    return commits.disorder or _heal_loop(ledger, outages) or _fatal_fault(outages) or state


def _differences(ledger: Ledger, last_step: int) -> str:
    """After the last step nobody heals, and only the group that saves runs its end again."""
    found = ledger.differences
    left = [each for each in found if each.step >= last_step and ledger.leader not in each.suspects]
    repaired = len(found) - len(left)
    remark = f"; repaired: {counted(repaired, 'difference')}" if repaired else ""
    if left:
        remark += f"; do not use the last step's model of {listed('group', left[-1].suspects)}"
    return remark


def _not_finite(ledger: Ledger) -> Verdict | None:
    for found, life in ledger.not_finite:
        # Under LocalSGD or DiLoCo, the guard may have kept it inside that group.
        if not (life.stop and life.stop.cause == "bad-gradients"):
            entry = next(iter(found.entries), None)
            reason = f"the state is not finite: {entry} has NaN or infinity at step {found.step}"
            return Verdict(
                result="fail", reason=reason, step=found.step, entry=entry, entries=found.entries
            )
    return None


def _fatal_fault(outages: list[Outage]) -> Verdict | None:
    for outage in outages:
        for hit in outage.hits:
            if hit.fault and outage.result == "not-recovered":
                kind = hit.fault.injected.kind
                reason = f"{target(outage.group)} did not recover from the {kind} fault"
                return Verdict(result="fail", reason=reason, group=outage.group)
    return None


def _heal_loop(ledger: Ledger, outages: list[Outage]) -> Verdict | None:
    # Use the hits and not whole outages. An outage lasts for as long as its group heals in vain, so
    # it would excuse the very loop that this looks for.
    windows = [(hit.at, hit.until) for outage in outages for hit in outage.hits]
    windows += [(outage.end, outage.end) for outage in outages if outage.result == "recovered"]
    windows += [(left.at, left.at) for left in ledger.left_behind()]
    windows.sort()
    starts = [start for start, _ in windows]
    reach = list(accumulate((end for _, end in windows), max))

    def disturbed(since: float, until: float) -> bool:
        begun = bisect_right(starts, until)
        return begun > 0 and reach[begun - 1] > since

    for life in ledger.all_lives():
        if heal := _one_heal_too_many(life, disturbed):
            reason = (
                f"group {heal.group} healed again and again, up to step {heal.step}, "
                "with no fault or incident to explain it"
            )
            return Verdict(result="fail", reason=reason, step=heal.step, group=heal.group)
    return None


def _one_heal_too_many(life: Life, disturbed: Callable[[float, float], bool]) -> HealStarted | None:
    unexplained = 0
    previous: HealStarted | StateHeld | None = None
    for event in life.heals:
        if previous and disturbed(previous.at, event.at):
            unexplained = 0
        elif previous and isinstance(event, HealStarted):
            kept_up_for = event.step - previous.step if isinstance(previous, StateHeld) else 0
            unexplained = 0 if kept_up_for >= _STEPS_TO_SETTLE else unexplained + 1
            if unexplained > _MAX_UNEXPLAINED_HEALS:
                return event
        previous = event
    return None
