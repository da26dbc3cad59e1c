"""From a run's report and the user's figures to a simulation, and back to a prediction."""

import dataclasses
import math
import statistics
from collections.abc import Sequence

from pydantic import BaseModel

from ftjobs.model.config import MAX_GROUPS, MAX_NODES
from ftjobs.model.errors import UsageError
from ftjobs.report.model import Report
from ftjobs.simulate import world
from ftjobs.simulate.world import Cluster, FailureCost

_DEFAULT_FAILURES = 300
_MAX_FAILURES = 5000


class Prediction(BaseModel):
    """`ftjobs simulate --json`."""

    goodput: float
    restart_from_checkpoint_goodput: float
    replica_count: int
    mtbf_secs: float
    failures: int
    rollbacks: int
    checkpoint_secs: float
    checkpoint_interval_secs: float
    restart_secs: float
    spare_nodes: int
    node_wait_secs: float
    # Of all the nodes that the run asks for, the idle spares too.
    goodput_with_spares: float

    def as_text(self) -> str:
        text = (
            f"{self.replica_count} groups, a failure every {self.mtbf_secs:g} s\n"
            f"  ftjobs                   goodput {self.goodput:6.1%}   "
            f"{self.failures} simulated failures, {self.rollbacks} rollbacks\n"
            f"  restart from checkpoint  goodput {self.restart_from_checkpoint_goodput:6.1%}   "
            f"{self.checkpoint_secs:g} s to write, every {self.checkpoint_interval_secs:.4g} s; "
            f"{self.restart_secs:.5g} s to restart"
        )
        if self.spare_nodes or self.node_wait_secs:
            text += (
                f"\nWith {self.spare_nodes} spare node(s), the mean wait for nodes is "
                f"{self.node_wait_secs:.0f} s. Counting the spares, goodput is "
                f"{self.goodput_with_spares:.1%}."
            )
        return text


def predict(
    report: Report | None,
    *,
    mtbf_secs: float,
    replica_count: int | None = None,
    min_replicas: int = 1,
    step_secs: float | None = None,
    phases: Sequence[str] = (),
    checkpoint_secs: float = 30,
    checkpoint_interval_secs: float | None = None,
    restart_secs: float | None = None,
    duration_secs: float | None = None,
    seed: int = 0,
    queue_secs: float | None = None,
    spare_queue_secs: float | None = None,
    spare_nodes: int = 0,
    nodes: int | None = None,
) -> Prediction:
    replica_count = replica_count or (report.replica_count if report else None)
    step_secs = step_secs or (report.step_secs if report else None)
    duration_secs = duration_secs or _DEFAULT_FAILURES * mtbf_secs
    if replica_count is None or not min_replicas <= replica_count <= MAX_GROUPS:
        raise UsageError(f"give a --replica-count from --min-replicas to {MAX_GROUPS}")
    if step_secs is None:
        raise UsageError("the run has too few steps to time one; give --step-secs")
    if duration_secs > _MAX_FAILURES * mtbf_secs:
        raise UsageError(f"--duration-secs can be at most {_MAX_FAILURES} times --mtbf-secs")
    nodes = nodes or (report.nodes if report else 1)
    cluster = _cluster(queue_secs, spare_queue_secs, nodes, spare_nodes)
    given = dict(map(_parse_phase, phases))
    measured = _measured_costs(report) if report else []
    finishes = report is not None and "finish-step" in report.hooks
    if report and report.step_secs:
        measured = [c.with_longer_steps(step_secs - report.step_secs, finishes) for c in measured]
    if not measured and not given:
        raise UsageError(
            "the run has no finished restart to learn from; punish it, or give --phase"
        )
    costs = [dataclasses.replace(cost, **given) for cost in measured or [FailureCost()]]

    # Young's approximation of the best interval.
    interval = checkpoint_interval_secs or math.sqrt(2 * mtbf_secs * checkpoint_secs)
    timing = step_secs, mtbf_secs, duration_secs, interval
    scenario = world.Scenario(replica_count, min_replicas, *timing, costs, seed, finishes, cluster)
    outcome = world.simulate(scenario)
    if restart_secs is None:
        down = statistics.fmean(cost.detect + cost.teardown for cost in costs)
        up = statistics.fmean(cost.schedule + cost.start for cost in costs)
        up = max(up, (report and report.startup_secs) or 0)
        restart_secs = down + outcome.node_wait_secs + up
    working_nodes = replica_count * nodes
    return Prediction(
        **dataclasses.asdict(outcome),
        restart_from_checkpoint_goodput=world.restart_goodput(
            mtbf_secs, interval, checkpoint_secs, restart_secs
        ),
        replica_count=replica_count,
        mtbf_secs=mtbf_secs,
        checkpoint_secs=checkpoint_secs,
        checkpoint_interval_secs=interval,
        restart_secs=restart_secs,
        spare_nodes=spare_nodes,
        goodput_with_spares=outcome.goodput * working_nodes / (working_nodes + spare_nodes),
    )


def _cluster(
    queue_secs: float | None, spare_queue_secs: float | None, nodes: int, spare_nodes: int
) -> Cluster | None:
    if not (1 <= nodes <= MAX_NODES and 0 <= spare_nodes <= MAX_NODES):
        raise UsageError(f"--nodes and --spare-nodes can be at most {MAX_NODES}")
    if queue_secs is None:
        if spare_nodes or spare_queue_secs:
            raise UsageError("spares save a wait in the queue; give --queue-secs too")
        return None
    return Cluster(queue_secs, spare_queue_secs or queue_secs, nodes, spare_nodes)


def _measured_costs(report: Report) -> list[FailureCost]:
    """Groups' single failures that led to a restart, and were seen through to the end."""
    return [
        FailureCost(incident.stall_secs or 0, **incident.phases.model_dump(exclude_none=True))
        for incident in report.incidents
        if incident.recovered
        and incident.restarted
        and not (incident.planned or incident.setbacks)
        and incident.group is not None
        and incident.group >= 0
    ]


def _parse_phase(text: str) -> tuple[str, float]:
    names = [field.name for field in dataclasses.fields(FailureCost)]
    name, _, value = text.partition("=")
    try:
        if name in names and 0 <= float(value) < math.inf:
            return name, float(value)
    except ValueError:
        pass
    raise UsageError(f"--phase {text}: expected NAME=SECS, with one of {', '.join(names)}")
