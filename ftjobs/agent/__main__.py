"""The command of every group's job, and of the lighthouse's."""

import argparse
import asyncio
import logging
import os
import queue
import signal
import socket
import sys
import time
import traceback
from logging.handlers import QueueHandler, QueueListener
from pathlib import Path

from ftjobs import PROTOCOL
from ftjobs.agent import probes
from ftjobs.agent.node import Agent
from ftjobs.agent.placement import Placement
from ftjobs.agent.runner_link import RunnerLink
from ftjobs.agent.standalone import StandaloneLink
from ftjobs.history.run_dir import RunDir, home
from ftjobs.jobs import handoff
from ftjobs.model import protocol
from ftjobs.model.agent_messages import AgentKey, Hello
from ftjobs.model.errors import FtjobsError
from ftjobs.model.events import LIGHTHOUSE
from ftjobs.model.urls import join_host_port
from ftjobs.network import rpc
from ftjobs.worker.process import processes


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="ftjobs.agent")
    parser.add_argument("--run-dir", type=Path)
    parser.add_argument("--group", type=int, required=True)
    parser.add_argument("--launch", type=int, default=0)
    parser.add_argument("--node", type=int, required=True)
    parser.add_argument("--inside", type=int, nargs=2, metavar=("GROUP", "LAUNCH"))
    # Without a runner:
    parser.add_argument("--name")
    parser.add_argument("--store-host-variable")
    parser.add_argument("--store-port", type=int)
    return parser.parse_args()


async def serve_run(run: RunDir, key: AgentKey, inside: tuple[int, int] | None = None) -> int:
    protocol.require(header := run.header())
    config, (group, launch, node) = run.config(), key
    states, token = run.states_to_load(header), run.token()
    place = Placement(run, config, group, launch, node, states=states, token=token)
    hello = Hello(
        **place.whose,
        host=os.environ.get(config.platform.node_name_variable) or socket.gethostname(),
        workers=1 if group == LIGHTHOUSE else place.workers,
        protocol=PROTOCOL,
        inside=inside,
    )
    link = RunnerLink(run, hello, config.recovery.node_timeout_secs)
    # A spare also answers as the node whose place it has taken.
    answerer = probes.answerer(lambda: (key, hello.key))
    hello.address = rpc.listen(answerer, config, token)
    await answerer.start()
    await Agent(place, link, hello.host).run()
    link.leave_backlog()
    return 0


async def serve_alone(args: argparse.Namespace) -> int:
    run, config = RunDir(home() / args.name), handoff.read(args.name)
    place = Placement(run, config, args.group, 0, args.node, True, args.store_port)
    store_address = None
    if args.node > 0:
        store_address = join_host_port(os.environ[args.store_host_variable], args.store_port)
    link = StandaloneLink(place, store_address)
    await Agent(place, link, socket.gethostname()).run()
    return int(link.failed)


def main() -> None:
    args = parse_arguments()
    log_writer = _log_from_a_thread(f"%(asctime)s agent {args.node}: %(message)s")
    processes.adopt_orphans()
    code = 1
    try:
        key = args.group, args.launch, args.node
        run = args.run_dir and RunDir(args.run_dir)
        serving = serve_run(run, key, args.inside) if run else serve_alone(args)
        code = asyncio.new_event_loop().run_until_complete(serving)
    except FtjobsError as error:
        logging.error("%s", error)
    except Exception:
        traceback.print_exc()
    finally:
        _kill_descendants()
        log_writer.stop()
        sys.stdout.flush()
        os._exit(code)  # gRPC's threads can hold up a normal exit


def _log_from_a_thread(pattern: str) -> QueueListener:
    """The log is on the shared disk, and a stall there must not silence the agent."""
    lines: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
    logging.basicConfig(level=logging.INFO, format=pattern, handlers=[QueueHandler(lines)])
    writer = QueueListener(lines, logging.StreamHandler())
    writer.start()
    return writer


def _kill_descendants() -> None:
    deadline = time.monotonic() + 10
    while processes.signal_descendants(signal.SIGKILL) and time.monotonic() < deadline:
        time.sleep(0.005)
        try:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            return


if __name__ == "__main__":
    main()
