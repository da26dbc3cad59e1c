"""Compares the ranks of one group. No heal can mend them, since each rank heals from its like."""

from collections.abc import Iterator

from ftjobs.control.comparing.tolerance import Entries, beyond_rounding, entries_in
from ftjobs.control.state import RunState
from ftjobs.model import events as ev
from ftjobs.model.agent_messages import Fingerprint
from ftjobs.model.guides import PORTING

_ISOLATED = (
    "they send each other no gradients, so each trains a model of its own on part of the data. "
    "torchft averages only between groups: average inside the group too, shard the model with "
    f"FSDP, or run one rank in each group; see {PORTING}"
)
_STARTED_APART = "they get the same gradients: give them the same first weights, by a seed"
_DRIFTED = "they were equal before, so they have not applied the same gradients"


class Ranks:
    def __init__(self) -> None:
        # Those that all ranks had. One is no proof, as the first step may have had a rate of 0.
        self._common_digests: set[int] = set()

    def check(self, state: RunState, prints: list[Fingerprint]) -> Iterator[ev.Event]:
        first = prints[0]
        other = next((each for each in prints if each.weights_digest != first.weights_digest), None)
        if other is None:
            if first.weights_digest is not None and len(self._common_digests) < 2:
                self._common_digests.add(first.weights_digest)
        elif (why := self._why_they_should_agree(prints, other)) and not state.verification.failure:
            ours, theirs = _whole_weights(first), _whole_weights(other)
            sizes = [{name: e.size for name, e in each.items()} for each in (ours, theirs)]
            if sizes[0] == sizes[1] and (names := beyond_rounding(ours, theirs, first.step)):
                who = f"ranks 0 and {other.rank} of group {first.group}"
                message = f"{who} differ in {names[0]} at step {first.step}; {why}"
                yield ev.ModelFailed(
                    message=message, step=first.step, entries=names[:1], weights_agree=False
                )
                yield ev.RunEnding(outcome="failed", message=message)

    def _why_they_should_agree(self, prints: list[Fingerprint], other: Fingerprint) -> str | None:
        """Ranks that hold different shards rightly differ, so it takes one of these signs."""
        if len(self._common_digests) > 1:
            return _DRIFTED
        if all(each.is_isolated for each in prints):
            return _ISOLATED
        has_equal_moments = other.optimizer_digest == prints[0].optimizer_digest is not None
        return _STARTED_APART if has_equal_moments else None


def _whole_weights(fingerprint: Fingerprint) -> Entries:
    entries = entries_in(fingerprint.trained).items()
    return {name: each for name, each in entries if each.is_weight and each.is_whole}
