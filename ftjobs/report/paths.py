"""Counts how often a run has been through each recovery path."""

from collections import Counter

from ftjobs.model import events as ev

PATHS = (
    *("restart", "new job", "heal", "dropped round", "left behind", "hang", "bad gradients"),
    *("repair", "rollback", "continue", "script's end again", "spare"),
    *("new lighthouse", "new runner"),
)


class Paths:
    def __init__(self, header: ev.RunCreated) -> None:
        self._continues = bool(header.continues)
        self._counts: Counter[str] = Counter()
        # A path counts once for each of these, however many ranks or groups tell of it.
        self._seen: set[tuple[object, ...]] = set()
        self._aims: dict[int, str] = {}

    def add(self, event: ev.Event) -> None:
        match event:
            case ev.AttemptStarted(finale=True):
                self._count("script's end again")
            case ev.AttemptStarted() if event.attempt:
                self._count("new lighthouse" if event.group == ev.LIGHTHOUSE else "restart")
            case ev.LaunchSubmitted() if event.launch and event.group >= 0:
                self._count("new job")
            case ev.StateFetched() if event.step:
                self._count("heal", event.group, event.quorum_id, event.step)
            case ev.StepFailed():
                self._count("dropped round", event.step, event.quorum_id)
            case ev.LeftBehind():
                self._count("left behind")
            case ev.AttemptStopping(cause="hung"):
                self._count("hang")
            case ev.BadGradients(scale=None) | ev.GradientSpiked(dropped=True):
                self._count("bad gradients", event.step)
            case ev.StateDiffered():
                self._count("repair", event.step)
            case ev.RollbackEnded():
                self._count("rollback")
            case ev.GroupsGathered(step=int()) if self._continues:
                self._count("continue")
            case ev.SpareTaken():
                self._count("spare")
            case ev.RunnerStarted() if event.generation > 1:
                self._count("new runner")
            case ev.FaultInjected(during=str(moment)):
                self._aims[event.fault] = moment
            case ev.FaultDelivered() if event.fault in self._aims:
                self._count(f"fault during {self._aims.pop(event.fault)}")

    def counts(self) -> dict[str, int]:
        return dict.fromkeys(PATHS, 0) | self._counts

    def _count(self, path: str, *key: object) -> None:
        if not key or (path, *key) not in self._seen:
            self._seen.add((path, *key))
            self._counts[path] += 1
