"""What the probe job runs on each node. It answers through the shared directory."""

import asyncio
import contextlib
import socket
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel

from ftjobs.agent.health import command_problem
from ftjobs.agent.placement import Placement
from ftjobs.doctor.software import check_software
from ftjobs.history.files import write_atomically
from ftjobs.history.run_dir import RunDir
from ftjobs.jobs import gpus
from ftjobs.model import urls
from ftjobs.model.config import RunConfig
from ftjobs.model.errors import UsageError
from ftjobs.model.findings import Finding
from ftjobs.network import addresses, tls
from ftjobs.network.notifications import deliver_test

_CONNECT_SECS = 5
_PEER_WAIT_SECS = 60


class NodeReport(BaseModel):
    host: str
    # What torchft's servers on this node will advertise.
    advertised: str
    port: int
    gpus: int
    address_problem: str | None = None
    reaches_runner: bool = False
    unreachable_peers: list[str] = []
    findings: list[Finding] = []
    finished: bool = False


def read_reports(run: RunDir) -> list[NodeReport]:
    return [NodeReport.model_validate_json(f.read_bytes()) for f in sorted(run.path.glob("node-*"))]


def probe(run: RunDir, node: int, runner_address: str) -> None:
    config = run.config()
    with tls.listen("::") as listener:  # on IPv4 and IPv6, as torchft's own servers do
        report = NodeReport(
            host=socket.gethostname(),
            advertised=socket.gethostname(),
            port=listener.getsockname()[1],
            gpus=len(gpus.visible_gpus(config)),
            reaches_runner=_reaches(*urls.split_host_port(runner_address)),
        )
        report.findings = list(_checks_of_one_node(run, config)) if node == 0 else []
        try:
            address = addresses.advertised_host(config)
            if config.network.interface and not config.no_python:
                report.advertised = address
        except UsageError as error:
            report.address_problem = str(error)
        # Its listener stays open until the last node has tried it.
        for finished in (False, True):
            report.finished = finished
            write_atomically(run.path / f"node-{node}", report.model_dump_json().encode())
            peers = _wait_for_peers(run, config.nodes, finished)
            report.unreachable_peers = [
                peer.advertised for peer in peers if not _reaches(peer.advertised, peer.port)
            ]


def _checks_of_one_node(run: RunDir, config: RunConfig) -> Iterator[Finding]:
    if config.setup:
        yield from check_software(config.model_copy(update={"python": None}))
    if config.health_check:
        place = Placement(run, config.model_copy(update={"snapshot": False}), 0, 0, 0)
        yield Finding("health_check passes on a compute node", asyncio.run(command_problem(place)))
    # A detached runner sends from a compute node, and those often have no way out.
    is_like_the_runner = not (config.runs_in_container or config.python)
    if config.notify.has_receivers and is_like_the_runner and not config.platform.one_machine:
        problem = deliver_test(config.notify, socket.gethostname(), config.workspace_dir)
        yield Finding("a compute node can send a test notification, as --detach needs", problem)


def _wait_for_peers(run: RunDir, count: int, finished: bool) -> list[NodeReport]:
    deadline = time.monotonic() + _PEER_WAIT_SECS
    while True:
        peers = [peer for peer in read_reports(run) if peer.finished >= finished]
        if len(peers) == count or time.monotonic() > deadline or not run.path.exists():
            return peers
        time.sleep(0.2)


def _reaches(host: str, port: int) -> bool:
    with contextlib.suppress(OSError), socket.create_connection((host, port), _CONNECT_SECS):
        return True
    return False


if __name__ == "__main__":
    probe(RunDir(Path(sys.argv[1])), int(sys.argv[2]), sys.argv[3])
