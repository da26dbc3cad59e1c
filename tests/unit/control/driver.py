"""Drives the policy by hand: a test plays the scheduler, the agents and the clock."""

from ftjobs.control.journal import Journal
from ftjobs.control.state import RunState
from ftjobs.model import events as ev
from ftjobs.model.config import Recovery


class Driver:
    def __init__(self, groups=2, min_replicas=1, nodes=1, spare_nodes=0, **recovery):
        self.now = 1000.0
        self.header = ev.RunCreated(
            run_id="run",
            name="run",
            scheduler="local",
            replica_count=groups,
            min_replicas=min_replicas,
            nodes=nodes,
            spare_nodes=spare_nodes,
            recovery=Recovery(**recovery),
        )
        self.history = []
        self.state = RunState.new(self.header)
        self.journal = Journal(self.state, self.history.append, lambda: self.now)
        self.journal.decide()

    def tell(self, *events):
        """Returns the decisions that follow."""
        for event in events:
            self.journal.record(event)
        seen = len(self.history)
        self.journal.decide()
        return self.history[seen:]

    def after(self, secs):
        self.now += secs
        return self.tell()

    def of(self, kind, **fields):
        matching = (event for event in self.history if isinstance(event, kind))
        return [e for e in matching if all(getattr(e, k) == v for k, v in fields.items())]

    def launch(self, group):
        return {"group": group, "launch": self.state.owner(group).launch_count - 1}

    def attempt(self, group):
        return {"group": group, "attempt": self.state.groups[group].attempt.number}

    def connect(self, group):
        whose = self.launch(group)
        nodes = range(self.state.nodes_of(group))
        hellos = [ev.AgentConnected(**whose, node=n, host=f"host{group}.{n}") for n in nodes]
        return self.tell(ev.LaunchSubmitted(**whose, job_id="1"), *hellos)

    def start(self):
        self.connect(ev.LIGHTHOUSE)
        self.tell(ev.ServiceReady(**self.attempt(ev.LIGHTHOUSE), address="lighthouse:1"))
        for group in range(self.state.replica_count):
            self.connect(group)
        return self

    def offer(self, group, step=0):
        return self.tell(ev.StepOffered(**self.attempt(group), step=step))

    def commit(self, *groups, step=None):
        step = step or self.state.step + 1
        members = [(group, group) for group in groups]
        quorum = ev.StepCommitted(
            step=step, quorum_id=self.state.quorum_id + 1, contributors=len(groups), members=members
        )
        joins = [ev.QuorumJoined(**self.attempt(group)) for group in groups]
        holds = [ev.StateHeld(**self.attempt(group), step=step) for group in groups]
        return self.tell(*joins, quorum, *holds)

    def train(self, step=10):
        self.start()
        for group in range(self.state.replica_count):
            self.offer(group)
        self.commit(*range(self.state.replica_count), step=step)
        return self

    def exits(self, group, completed=False):
        nodes = range(self.state.nodes_of(group))
        return [ev.WorkersExited(**self.attempt(group), node=n, completed=completed) for n in nodes]

    def crash(self, group):
        failure = ev.WorkerFailed(**self.attempt(group), node=0, detail="boom", log_tail="trace")
        return self.tell(failure, *self.exits(group))


def kinds(decisions):
    return [decision.type for decision in decisions]
