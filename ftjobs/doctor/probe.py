"""A tiny job, submitted as a group would be, that looks back from the compute nodes."""

import shutil
import socket
import time
from collections.abc import Iterator

from torchx import specs

from ftjobs import platforms
from ftjobs.doctor import probe_node
from ftjobs.doctor.probe_node import NodeReport, read_reports
from ftjobs.history.run_dir import RunDir, home, new_run_id
from ftjobs.jobs import apps
from ftjobs.model import urls
from ftjobs.model.config import RunConfig
from ftjobs.model.errors import RejectedError
from ftjobs.model.findings import Finding
from ftjobs.network import addresses, tls
from ftjobs.platforms.backend import Backend

_SHARED = "the compute nodes share the run directory"


def check_nodes(config: RunConfig, wait_secs: float) -> Iterator[Finding]:
    run = RunDir(home() / f".{new_run_id('doctor')}")
    host = addresses.advertised_host(config)
    with _listen(host, config.network.ports) as listener:
        address = urls.join_host_port(host, listener.getsockname()[1])
        backend, app = _largest_accepted(run, config, address)
        yield Finding(f"the scheduler accepts a group's job ({backend.config.scheduler})")
        try:
            run.create(backend.config)
            run.history.unlink()  # or it would be listed as a run
            reports, problem = _run_probe(backend, app, wait_secs)
        finally:
            shutil.rmtree(run.path, ignore_errors=True)
    if problem:
        yield problem
    else:
        yield Finding(f"{_SHARED}: {', '.join(report.host for report in reports)}")
        yield from reports[0].findings
        yield from _judge(reports, config, address)


def _listen(host: str, ports: str | None) -> socket.socket:
    """Listens where the runner would. The kernel completes connections without an accept."""
    return addresses.on_a_free_port(ports, lambda port: tls.listen(host, port))


def _largest_accepted(run: RunDir, config: RunConfig, address: str) -> tuple[Backend, specs.AppDef]:
    """A probe job of two nodes, or of one if the scheduler refuses two."""

    def probe_job(nodes: int) -> tuple[Backend, specs.AppDef]:
        sized = config.model_copy(update={"nodes": nodes})
        arguments = [apps.as_text(str(run.path)), specs.macros.replica_id, address]
        app = apps.group_app(run.run_id.lstrip("."), sized, [probe_node.__name__, *arguments])
        backend = platforms.named(config.scheduler).backend(run, sized)
        backend.check(app)
        return backend, app

    try:
        return probe_job(2)
    except RejectedError:
        return probe_job(1)


def _run_probe(
    backend: Backend, app: specs.AppDef, wait_secs: float
) -> tuple[list[NodeReport], Finding | None]:
    run, job_id = backend.run, backend.launch(app)
    deadline = time.monotonic() + wait_secs
    try:
        while True:
            jobs = backend.find([app.name])
            reports = read_reports(run)
            if sum(report.finished for report in reports) == backend.config.nodes:
                return reports, None
            if not jobs or jobs[0].ended:
                reason = jobs[0].reason if jobs else "gone"
                return [], _explain_failure(backend.last_words(app.name, job_id), reason)
            if time.monotonic() > deadline:
                advice = f"it is {jobs[0].reason or 'running'}; allow it more time with --wait-secs"
                return [], Finding(f"the probe job finishes in {wait_secs:g} s", advice)
            time.sleep(backend.busy_poll_secs / 2)
    finally:
        backend.cancel_all([job_id])


def _explain_failure(last_words: str, reason: str) -> Finding:
    if last_words:
        advice = "the nodes need this interpreter, with ftjobs; see `python` and `setup`"
        return Finding("the probe job runs", f"{last_words}\n{advice}")
    advice = (
        f"the probe job ended ({reason}) without writing to {home()}; "
        "set FTJOBS_HOME to a directory on a file system that the compute nodes mount"
    )
    return Finding(_SHARED, advice)


def _judge(reports: list[NodeReport], config: RunConfig, address: str) -> Iterator[Finding]:
    cut_off = ", ".join(report.host for report in reports if not report.reaches_runner)
    advice = (
        f"{cut_off} cannot connect to {address}; set network.interface and network.ports to what "
        "the firewall allows, or use --detach to put the runner on a compute node"
    )
    yield Finding("the compute nodes reach the runner", advice if cut_off else None)

    problems = [report.address_problem for report in reports if report.address_problem]
    problems += [
        f"{report.host} cannot resolve or reach {peer}; torchft needs the nodes' ephemeral ports "
        "open to each other, and their host names to resolve unless network.interface is set"
        for report in reports
        for peer in report.unreachable_peers
    ]
    yield Finding("the compute nodes resolve and reach each other", "\n".join(problems) or None)

    wanted, fewest = config.resources.gpu or 0, min(reports, key=lambda report: report.gpus)
    advice = f"{fewest.host} sees {fewest.gpus} of {wanted}; check resources.gpu and the driver"
    subject = f"the compute nodes see their GPUs: {fewest.gpus} each"
    yield Finding(subject, advice if fewest.gpus < wanted else None)
