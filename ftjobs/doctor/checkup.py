"""All the checks, in the order in which a run would meet the problems."""

import contextlib
import socket
from collections.abc import Iterator

from ftjobs import platforms
from ftjobs.doctor.probe import check_nodes
from ftjobs.doctor.software import check_software
from ftjobs.doctor.timeouts import check_timeouts
from ftjobs.jobs import preflight
from ftjobs.jobs.workload import workspace_of
from ftjobs.model import guarantees
from ftjobs.model.config import RunConfig
from ftjobs.model.errors import FtjobsError, UnreachableError
from ftjobs.model.findings import Finding, note
from ftjobs.network.notifications import deliver_test


def examine(config: RunConfig, wait_secs: float) -> Iterator[Finding]:
    yield from check_timeouts(config)
    yield from map(note, guarantees.foreseen_losses(config, _script_text(config)))
    if config.snapshot:
        yield _check_snapshot(config)
    if config.platform.remote:
        yield from platforms.named(config.scheduler).checks(config, wait_secs)
        return
    try:
        config, _ = platforms.settle(config)
        preflight.check_config(config)
        if not config.setup:  # which may work only on the nodes, so the probe job looks there
            yield from check_software(config)
        if config.notify.has_receivers:
            problem = deliver_test(config.notify, socket.gethostname(), config.workspace_dir)
            yield Finding("this machine can send a test notification", problem)
        if config.lighthouse.address:
            preflight.check_lighthouse(config)
            yield Finding(f"your lighthouse answers at {config.lighthouse.address}")
        yield from check_nodes(config, wait_secs)
        yield from platforms.named(config.scheduler).checks(config, wait_secs)
    except UnreachableError as error:
        advice = f"{error}\nrun this where the cluster can be reached, or use --scheduler local"
        yield Finding("the scheduler and the lighthouse answer", advice)
    except FtjobsError as error:
        advice = f"{error}\ncorrect that in the flags or the job file"
        yield Finding("the job can be submitted", advice)


def _script_text(config: RunConfig) -> str:
    """Empty if the script is not on this machine."""
    if config.script and not config.no_python:
        with contextlib.suppress(OSError):
            return (workspace_of(config) / config.script).read_text(errors="replace")
    return ""


def _check_snapshot(config: RunConfig) -> Finding:
    subject = "the workspace fits in a snapshot"
    try:
        return Finding(f"{subject}: {len(preflight.pack_code(config)) / 1e6:.1f} MB packed")
    except FtjobsError as error:
        return Finding(subject, str(error))
