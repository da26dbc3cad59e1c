"""Writes histories the way the runner does, with times that are easy to add up by hand."""

from ftjobs.model import events as ev
from ftjobs.report.build import build_report

ORIGIN = 1_800_000_000.0
VERSIONS = {"torch": "2.13.0", "torchft": "2026.10.26"}


class History:
    """Times are seconds since the run was created. `now` is that of the latest record."""

    def __init__(self, groups=2, *, verify=True, name="toy"):
        self.header = ev.RunCreated(
            at=ORIGIN,
            run_id="toy-1",
            name=name,
            scheduler="local",
            replica_count=groups,
            verify=verify,
        )
        self.events = []
        self.now = 0.0
        self.step = 0
        self.quorum_id = 0
        self.members = set(range(groups))
        self.attempts = {}
        self.launches = {}
        self._recorded_members = None
        self._faults = 0

    def report(self):
        return build_report(self.header, self.events)

    def add(self, event, after=0.0, **fields):
        self.now += after
        self.events.append(event(at=ORIGIN + self.now, **fields))
        return self

    def attempt(self, event, group, after=0.0, **fields):
        return self.add(event, after, group=group, attempt=self.attempts[group], **fields)

    def launch(self, event, group, after=0.0, **fields):
        return self.add(event, after, group=group, launch=self.launches[group], **fields)

    def request(self, group):
        self.launches[group] = self.launches.get(group, -1) + 1
        self.launch(ev.LaunchRequested, group)
        return self.launch(ev.LaunchSubmitted, group, job_id="7")

    def start(self, group, after=0.0):
        self.attempts[group] = self.attempts.get(group, -1) + 1
        return self.attempt(ev.AttemptStarted, group, after, launch=self.launches[group])

    def boot(self):
        """Start everything, and commit step 1 at 5 s."""
        self.add(ev.RunnerStarted, generation=0)
        for group in [ev.LIGHTHOUSE, *self.members]:
            self.request(group).start(group).attempt(ev.ServiceReady, group, address="a:1")
        self.now = 4.0
        for group in self.members:
            self.attempt(ev.HooksInstalled, group, hooks=["abort", "phases"], versions=VERSIONS)
            self.attempt(ev.StepOffered, group, step=0).attempt(ev.QuorumJoined, group)
        self.train(1)
        for group in self.members:
            self.attempt(ev.StateHeld, group, step=1)
        return self

    def train(self, steps, secs=1.0):
        for _ in range(steps):
            self.step += 1
            members = None
            if self.members != self._recorded_members:
                self._recorded_members = set(self.members)
                self.quorum_id += 1
                members = _ranges(self.members)
            self.add(
                ev.StepCommitted,
                secs,
                step=self.step,
                quorum_id=self.quorum_id,
                contributors=len(self.members),
                members=members,
            )
        return self

    def compare(self, shared=4, diverged=None, rank=0):
        fields = {"rank": rank, "shared": shared, "diverged": diverged or {}}
        return self.add(ev.StateCompared, 0, step=self.step, groups=2, entries=9, **fields)

    def inject(self, kind, group, after=0.0, *, delivered=True):
        self._faults += 1
        attempt = self.attempts.get(group)
        self.add(
            ev.FaultInjected, after, fault=self._faults, kind=kind, group=group, attempt=attempt
        )
        return self.answer(ev.FaultDelivered) if delivered else self

    def answer(self, event, after=0.0, **fields):
        return self.add(event, after, fault=self._faults, **fields)

    def stop(self, group, cause, after=0.0, *, teardown=0.0, detail="", log="", rank=None):
        self.members.discard(group)
        self.attempt(ev.AttemptStopping, group, after, cause=cause, detail=detail, rank=rank)
        self.attempt(ev.WorkersExited, group, teardown, node=0, log_tail=log)
        return self.attempt(ev.AttemptEnded, group)

    def crash(self, group, after=0.0, *, detect=0.0, teardown=0.0, log=""):
        detail = "rank 0 was killed by SIGKILL"
        self.attempt(ev.WorkerFailed, group, after, node=0, detail=detail, log_tail=log)
        return self.stop(group, "crashed", detect, teardown=teardown, detail=detail, rank=0)

    def rejoin(self, group, *, start=0.0, join=0.0, heal=1.0):
        """Take a started attempt to its first commit."""
        self.attempt(ev.StepOffered, group, start, step=0).attempt(ev.QuorumJoined, group, join)
        self.attempt(ev.HealStarted, group, step=self.step)
        self.members.add(group)
        return self.train(1, heal).attempt(ev.StateHeld, group, step=self.step)

    def restart(self, group, *, schedule=0.0, **phases):
        return self.start(group, schedule).rejoin(group, **phases)

    def kill_and_recover(self, group):
        return self.inject("sigkill", group, 0.5).crash(group, 0.5).restart(group)

    def roll_back(self, step):
        self.add(ev.RollbackStarted, step=self.step).add(ev.RollbackEnded, step=step)
        self.step = step
        return self

    def end(self, outcome="succeeded", after=0.0):
        self.add(ev.RunEnding, after, outcome=outcome, message="it is over")
        stopped = {(e.group, e.attempt) for e in self.events if e.type == "attempt_stopping"}
        for group, attempt in self.attempts.items():
            if (group, attempt) not in stopped:
                self.stop(group, "run-ended")
        return self.add(ev.RunEnded)


def _ranges(groups):
    firsts = sorted(group for group in groups if group - 1 not in groups)
    lasts = sorted(group for group in groups if group + 1 not in groups)
    return list(zip(firsts, lasts, strict=True))


def steady(groups=2, **options):
    """21 steps, one a second, the last at 25 s, and two comparisons that agree."""
    return History(groups, **options).boot().compare(None).train(20).compare()


def eventful(name="toy", log="Traceback (most recent call last):\nRuntimeError: out of luck"):
    """Five groups that go through one of each sort of incident."""
    history = steady(5, name=name)
    history.inject("sigkill", 1, 0.3).crash(1, 0.1, detect=0.1, teardown=0.3, log=log)
    history.start(1, 0.1).train(3).rejoin(1, join=0.4, heal=1.3).train(12)
    history.inject("pause", 3, 0.5).train(1, 4).answer(ev.FaultSurvived).train(10)
    history.launch(ev.AgentLeaving, 4, 0.2, node=0).launch(ev.LaunchRetired, 4, cause="terminated")
    history.stop(4, "terminated", teardown=1.2).request(4).train(6).start(4).train(3)
    history.inject("segfault", 4).crash(4, 0.2, log=log).start(4).train(3).rejoin(4, join=0.5)
    history.add(ev.JobEnded, group=4, launch=0, cause="preempted", detail="PREEMPTED").train(9)
    history.inject("lighthouse", -1, 0.4).stop(-1, "crashed", 0.3).start(-1, 0.2)
    history.attempt(ev.ServiceReady, -1, 1.5, address="a:2").train(10)
    history.inject("oom", 0, delivered=False).answer(ev.FaultMissed, reason="no worker was running")
    history.inject("runner", None, 0.1).train(3).add(ev.RunnerStarted, generation=1).train(5)
    history.inject("deadlock", 2, 0.5).attempt(ev.HangDetected, 2, 5, cause="hung", detail="")
    history.stop(2, "hung", teardown=0.5, detail="rank 0 is silent", log=log, rank=0)
    history.start(2).train(3)
    return history.rejoin(2, join=0.3).compare().train(12).compare().end()


def crowded(groups, incidents):
    history = steady(groups)
    for number in range(incidents):
        group = number * 37 % groups
        history.inject("sigkill", group, 0.5).crash(group, 0.5, log="a log line\n" * 100)
        history.train(2).restart(group, start=number % 5).train(3)
    return history.compare()


def with_loss(history, losses):
    for loss in losses:
        history.train(1).attempt(ev.CurvesRead, 0, step=history.step, values={"loss": loss})
    return history
