"""Puts an agent together, for a run or for a group that has no runner."""

import argparse
import os
import socket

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
from ftjobs.model.events import LIGHTHOUSE
from ftjobs.model.urls import join_host_port
from ftjobs.network import rpc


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
