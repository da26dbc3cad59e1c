"""What the runner knows from comparing the groups' state."""

from dataclasses import dataclass, field

from ftjobs.model import events as ev


@dataclass
class Verification:
    # The latest steps after which the trained tensors agreed, and had the very same bits.
    agreed_at: int = 0
    identical_at: int = 0
    has_last_bits: bool = False
    # Each rank and entry that has ever differed.
    untrained_differences: set[tuple[int, str]] = field(default_factory=set)
    failure: ev.ModelFailed | None = None

    def note_agreement(self, step: int, has_last_bits: bool) -> None:
        self.agreed_at = step
        self.has_last_bits |= has_last_bits
        # A group whose bits differ may only have been absent.
        if not self.has_last_bits:
            self.identical_at = step

    def steps_of_rounding(self, step: int) -> int:
        return max(1, step - self.identical_at)
