"""The invariants of the saved state, of islands, and of a run's end."""

import collections

# After trouble with the disk or a change of runners, a mark on the disk may be this late.
_MARK_SECS = 30


class StateCheckers:
    def __init__(self, world):
        self._world, self._loop, self._require = world, world.loop, world.checkers.require
        # By step, the weights of the one model that the run is to end with.
        self.model = {0: 0}
        self._saves = []
        # When a team was first passed by, and how many steps it has committed since.
        self._passed_at, self._island_steps = {}, collections.Counter()
        self.island_steps_allowed = 2
        self._restorable = 0
        self._trouble_until = -_MARK_SECS
        # The step and the weights that group 0's script has written at its end.
        self.result = None

    def note_trouble(self, secs):
        """With the disk, or with the runner that writes the marks on it."""
        self._trouble_until = max(self._trouble_until, self._loop.now + secs)

    def committed(self, members, step, is_island):
        if is_island and all(team in self._passed_at for team in members):
            for team in members:
                self._island_steps[team] += self._can_read_marks()
                self._require(
                    self._island_steps[team] <= self.island_steps_allowed,
                    "an island stops within two steps",
                    f"attempt {team.attempt} of group {team.group} commits step {step}",
                )
            return
        self._require(
            step > self._restorable or not self._can_read_marks(),
            "no step is trained again that is saved",
            f"step {step} is committed, and step {self._restorable} was on disk",
        )
        self._restorable = 0
        self.model = {each: weights for each, weights in self.model.items() if each < step}
        self.model[step] = members[0].weights
        for team in self._world.training.live_teams():
            if team.written_off and team not in members and not is_island:
                self._passed_at.setdefault(team, self._loop.now)

    def saved(self, team, step, weights):
        self._saves.append((self._loop.now, step, weights))

    def rolled_back(self):
        """One step is not worth a restart, unless the runner has heard that it is saved."""
        settled = self._loop.now - _MARK_SECS
        own = (s for at, s, weights in self._saves if at < settled and self._is_own(s, weights))
        self._restorable = max(own, default=0)

    def restored(self, team, step, weights):
        self._require(
            self._is_own(step, weights) or not self._can_read_marks(),
            "only the run's own model is loaded",
            f"group {team.group} loads step {step} of another",
        )

    def stopped(self):
        """For a stop of a run that had no trouble at the time."""
        newest = max(step for _, step, weights in self._saves if self._is_own(step, weights))
        detail = f"step {newest} is saved, of {max(self.model)}"
        self._require(newest == max(self.model), "a stop loses no step", detail)
        self._world.wait(0)  # a violation is raised as the clock moves

    def succeeded(self):
        last = self._world.training.last_step
        self._require(
            self.result == (last, self.model.get(last)) and max(self.model) == last,
            "success means that group 0 has saved the final model",
            f"it has saved {self.result}, and the run ended at step {max(self.model)} of {last}",
        )

    def _is_own(self, step, weights):
        return self.model.get(step) == weights

    def _can_read_marks(self):
        return self._loop.now > self._trouble_until + _MARK_SECS
