"""A run of three groups of scripts/known_gradients.py, and what each of its steps did."""

import json

from ftjobs.model import events as ev
from tests.harness import SCRIPTS, Orders

# Averages of the first weight's gradient, which is 6, 12 and 24 in groups 0, 1 and 2.
ALL_THREE, WITHOUT_2, WITHOUT_0 = 14, 9, 18


class KnownRun:
    def __init__(self, site, *args, flags=()):
        self.orders = Orders(site)
        script = SCRIPTS / "known_gradients.py"
        flags = [*flags, *([] if "hsdp" in args else site.lean_flags())]
        # On a busy machine, late news of a death would drop a step.
        own = [self.orders.flag, "--patient", *args]
        self.run = site.start(script, "--replica-count=3", *flags, "--", *own)
        self.run.wait_training(steps=3)

    def strike(self, trap, group=2, rank=0):
        """Returns the step in which that rank sprang the trap, once its group is back."""
        attempt = self.run.restarts()[group]
        self.orders.give(f"{group}-{rank}", trap)
        self.run.wait_rejoined(group, attempt + 1)
        said = [line for line in self.run.lines(group, attempt, rank) if "obeying" in line]
        return int(said[-1].split()[-1])

    def kill_both_ranks_before(self, allreduce):
        """Of group 2, in one step, which it returns."""
        attempt, trap = self.run.restarts()[2], f"later[STEP] = {{{allreduce}: before(die)}}"
        step = self.orders.give_for_one_step(["2-0", "2-1"], trap)
        self.run.wait_rejoined(2, attempt + 1)
        return step

    def tell(self, group, code, rank=0):
        self.orders.give(f"{group}-{rank}", code)
        self.orders.wait_taken(f"{group}-{rank}")

    def states(self, group, rank=0):
        lines = [json.loads(line) for line in self.run.lines(group, rank=rank) if line[:1] == "{"]
        return {line["step"]: line for line in lines}

    def moves(self, step, group=0, rank=0):
        """How far each weight moved in that step, as a gradient of the first weight."""
        states = self.states(group, rank)
        moves = []
        for number, (old, new) in enumerate(
            zip(states[step - 1]["weights"], states[step]["weights"], strict=True)
        ):
            assert new[0] == new[1], "the elements of a weight differ"
            moves.append((old[0] - new[0]) / (number + 1))
        return moves

    def batches(self, step):
        states = self.states(0)
        return states[step]["batches"] - states[step - 1]["batches"]

    def failed_rounds(self):
        return len(self.run.events(ev.StepFailed))

    def assert_all_agree(self, rank=0):
        """On the weights, and on the count of batches."""
        self.run.assert_equal_weights(rank)
        logs = [self.states(group, rank) for group in range(3)]
        for step in set().union(*logs):
            assert len({log[step]["batches"] for log in logs if step in log}) == 1, f"step {step}"

    def assert_ranks_agree(self):
        """A group's ranks have the same gradients, so they must have the same weights."""
        for group in range(3):
            first, second = self.states(group, rank=0), self.states(group, rank=1)
            for step in sorted(first.keys() & second.keys()):
                assert first[step] == second[step], f"group {group}, step {step}"
