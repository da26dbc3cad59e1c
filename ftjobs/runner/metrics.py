"""The optional Prometheus endpoint."""

import math

from ftjobs.model import events as ev
from ftjobs.model import urls
from ftjobs.model.config import RunConfig
from ftjobs.model.errors import UsageError
from ftjobs.network import addresses
from ftjobs.runner.main_loop import Runner


def require_prometheus() -> None:
    try:
        import prometheus_client  # noqa: F401
    except ImportError:
        raise UsageError("metrics_port needs a client: pip install prometheus-client") from None


def serve_metrics(runner: Runner, config: RunConfig) -> str:
    """Returns its URL. Counters start from zero with each runner, as Prometheus expects."""
    from prometheus_client import CollectorRegistry, Counter, Gauge, start_http_server

    state, registry = runner.state, CollectorRegistry()
    gauges = {
        "step": ("The latest committed step", lambda: state.step),
        "last_commit_timestamp_seconds": ("When it was committed", lambda: state.step_at),
        "saved_step": ("The latest step that is saved", lambda: state.saves.step),
        "groups_wanted": ("The requested number of groups", lambda: state.replica_count),
        "groups_holding_state": ("Groups that hold the state", lambda: len(state.holders())),
        "step_seconds": ("The time of a recent healthy step", lambda: state.so_far.step_secs),
        "goodput": ("The goodput so far", lambda: state.so_far.goodput),
        "rollbacks": ("Times that no group held the state", lambda: state.rollbacks),
    }
    readers = [
        (Gauge(f"ftjobs_{name}", text, registry=registry), read)
        for name, (text, read) in gauges.items()
    ]
    curves = Gauge("ftjobs_curve", "Its latest value", ["name"], registry=registry)
    stops = Counter("ftjobs_attempts_stopped", "By cause", ["cause"], registry=registry)
    faults = Counter("ftjobs_faults_injected", "By kind", ["kind"], registry=registry)
    failed = Counter("ftjobs_rounds_failed", "Rounds that some group lost", registry=registry)

    def count(event: ev.Event) -> None:
        if isinstance(event, ev.AttemptStopping):
            stops.labels(event.cause).inc()
        elif isinstance(event, ev.FaultInjected):
            faults.labels(event.kind).inc()
        elif isinstance(event, ev.StepFailed):
            failed.inc()

    def refresh() -> None:  # here, because the server's thread must not read the state
        for gauge, read in readers:
            gauge.set(_or_nan(read()))
        for name, value in state.so_far.curves.items():
            curves.labels(name).set(_or_nan(value))

    runner.journal.listeners.append(count)
    runner.on_tick.append(refresh)
    host = addresses.advertised_host(config)
    server, _ = start_http_server(config.metrics_port or 0, host, registry)
    return f"http://{urls.join_host_port(host, server.server_port)}/metrics"


def _or_nan(value: float | None) -> float:
    return math.nan if value is None else value
