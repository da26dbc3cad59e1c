"""Why an attempt or a job stopped, and what each cause means to the runner and the report."""

from typing import Literal, NamedTuple

Cause = Literal[
    "crashed",
    "hung",
    "startup-timeout",
    "cannot-commit",
    "bad-gradients",
    "diverged",
    "agent-died",
    "job-failed",
    "false-start",
    "out-of-memory",
    "node-lost",
    "unfit",
    "cancelled",
    "terminated",
    "preempted",
    "not-submitted",
    "time-limit",
    "bad-node",
    "straggler",
    "requeued",
    "unrecorded",
    "rollback",
    "restarted",
    "rescaled",
    "scaled-down",
    "abandoned",
    "missed-the-end",
    "completed",
    "run-ended",
]


class Reason(NamedTuple):
    """Why and when something failed or was stopped, and the rank or host at fault, if one is."""

    cause: Cause
    detail: str
    at: float
    rank: int | None = None
    host: str | None = None


class CauseTraits(NamedTuple):
    # "script" spends both restart budgets, and "cluster" only `max_restarts`. "nobody" spends
    # neither, but repeats wait for the backoff. "plan" is the runner's own decision, and is free.
    blame: Literal["script", "cluster", "nobody", "plan"]
    # The workers are of no more use, so the other groups are told at once not to wait for them.
    fatal: bool = False
    # The workers will not exit by themselves, so their stacks are dumped and they are killed.
    stuck: bool = False
    # It is noticed by a silence, so it began before it was seen.
    silent: bool = False
    # It is only a symptom, and the scheduler may give the reason later.
    vague: bool = False
    # If the scheduler reports it, it replaces what the runner had concluded.
    authoritative: bool = False
    # A sound attempt is restarted on purpose, so no injected fault is to blame.
    deliberate: bool = False
    # The group is not meant to come back.
    final: bool = False
    # Another line of the runner's output already tells of it.
    quiet: bool = False
    # How many new steps the attempt must have committed, for its failure not to count as a repeat.
    progress_steps: int = 1


CAUSES: dict[Cause, CauseTraits] = {
    # A worker exited with an error, or after a signal that ftjobs passed on.
    "crashed": CauseTraits("script", fatal=True),
    "hung": CauseTraits("script", fatal=True, stuck=True, silent=True),
    "startup-timeout": CauseTraits("script", fatal=True, stuck=True),
    # Its heals or rounds kept failing, with no fault behind them.
    "cannot-commit": CauseTraits("script", fatal=True),
    # A GPU that gives them now and then still commits in between.
    "bad-gradients": CauseTraits("script", fatal=True, progress_steps=100),
    # Its trained tensors differ from the others', and no heal has cured that.
    "diverged": CauseTraits("script", fatal=True),
    "agent-died": CauseTraits("script", fatal=True, vague=True),
    "job-failed": CauseTraits("script", fatal=True),
    # Its job failed before an agent started on one of its nodes, although other jobs work.
    "false-start": CauseTraits("cluster", fatal=True),
    "out-of-memory": CauseTraits("script", authoritative=True),
    "node-lost": CauseTraits("cluster", fatal=True, silent=True, vague=True, authoritative=True),
    # A health check failed on one of its nodes.
    "unfit": CauseTraits("nobody", fatal=True),
    # Someone else cancelled its job.
    "cancelled": CauseTraits("cluster"),
    # Its agent was signalled, and the scheduler has not yet said why.
    "terminated": CauseTraits("nobody", vague=True),
    "preempted": CauseTraits("nobody", authoritative=True),
    # The scheduler refused its job, or never got it.
    "not-submitted": CauseTraits("nobody"),
    "time-limit": CauseTraits("plan", authoritative=True, deliberate=True),
    "bad-node": CauseTraits("plan"),
    # Its slow node is swapped for a spare.
    "straggler": CauseTraits("plan", fatal=True, deliberate=True),
    "requeued": CauseTraits("plan"),
    # It ended under an earlier runner, whose last records never reached the disk.
    "unrecorded": CauseTraits("plan", fatal=True),
    "rollback": CauseTraits("plan", deliberate=True),
    # By `ftjobs restart`.
    "restarted": CauseTraits("plan", fatal=True, deliberate=True),
    # It is the only group, and its script needs the new number of groups.
    "rescaled": CauseTraits("plan", deliberate=True),
    "scaled-down": CauseTraits("plan", final=True),
    "abandoned": CauseTraits("plan", final=True, quiet=True),
    # The others finished without the group that saves the model, so it makes way for the finale.
    "missed-the-end": CauseTraits("plan", fatal=True, final=True, quiet=True),
    "completed": CauseTraits("plan", final=True, quiet=True),
    "run-ended": CauseTraits("plan", final=True, quiet=True),
}
