"""The relay against the real lighthouse, with the test playing the managers."""

import asyncio
import contextlib
import sys

import grpc
import pytest

from ftjobs.agent.relay.quorums import Tag
from ftjobs.agent.relay.rules import Rules
from ftjobs.agent.relay.server import Relay
from ftjobs.model.agent_messages import Facts
from ftjobs.network import lighthouse, rpc
from ftjobs.worker.adapter.torch_internals import torchft_extension

# Field 9 of a member, which the relay does not declare: length-delimited, six bytes.
UNDECLARED = b"\x4a\x06handle"


@pytest.fixture(scope="module")
def extension():
    return sys.modules.get("torchft._torchft") or torchft_extension()


@pytest.fixture
def start_lighthouse(extension):
    servers = []

    def start(silence_ms=10**7):
        # A quorum that waits for a straggler would outlast the test.
        options = {"min_replicas": 1, "join_timeout_ms": 10**7, "heartbeat_timeout_ms": silence_ms}
        servers.append(extension.LighthouseServer(bind="127.0.0.1:0", quorum_tick_ms=10, **options))
        return f"http://127.0.0.1:{servers[-1].address().rpartition(':')[2]}"

    yield start
    for server in servers:
        server.shutdown()


class Manager:
    """Also the relay's observer."""

    def __init__(self, group, attempt=0, token="token"):
        self.name = f"manager-{group}-{attempt}"
        tag = Tag(group=group, attempt=attempt, floor=0, replica_id="", regroups=True)
        self.relay = Relay(Rules(tag, f"alias-{group}", self, min_replicas=1), token)
        self.orders = []

    async def start(self, stack, facts):
        url = await self.relay.start()
        stack.push_async_callback(self.relay.close)
        channel = grpc.aio.insecure_channel(lighthouse.grpc_target(url), rpc.CHANNEL_OPTIONS)
        self._channel = await stack.enter_async_context(channel)
        self.relay.learn(facts)
        return self

    async def heartbeat(self):
        request = lighthouse.HeartbeatRequest(replica_id=self.name).SerializeToString()
        await self._channel.unary_unary(lighthouse.HEARTBEAT)(request)

    async def ask(self, step):
        request = lighthouse.QuorumRequest()
        request.requester.MergeFromString(UNDECLARED)
        request.requester.replica_id, request.requester.step = self.name, step
        send = self._channel.unary_unary(lighthouse.QUORUM)
        call = asyncio.ensure_future(send(request.SerializeToString()))
        while not (await asyncio.wait([call], timeout=0.05))[0]:
            await self.heartbeat()
        return lighthouse.QuorumResponse.FromString(call.result()).quorum

    async def ask_in_background(self, step):
        asking = asyncio.create_task(self.ask(step))
        while not (self.relay.rules.asking or asking.done()):
            await asyncio.sleep(0.005)
        return asking

    def asked(self, step): ...
    def offered(self, step): ...
    def granted(self, quorum, replica_id): ...
    def broken(self, order):
        self.orders.append(order)

    @property
    def broken_ids(self):
        return [order.quorum_id for order in self.orders]


def names(quorum):
    return sorted(member.replica_id for member in quorum.participants)


def run(scenario):
    async def main():
        async with contextlib.AsyncExitStack() as stack:
            await asyncio.wait_for(scenario(stack), 60)

    asyncio.run(main())


async def pair_in_a_quorum(stack, facts):
    first, second = [await Manager(group).start(stack, facts) for group in (0, 1)]
    await first.ask(5)
    joining = await second.ask_in_background(5)
    while len((quorum := await first.ask(5)).participants) < 2:
        pass
    await joining
    return first, second, quorum


async def meet(managers, step):
    """A lighthouse that soon forgets the silent may first give each a quorum of its own."""

    async def until_together(manager):
        while len((quorum := await manager.ask(step)).participants) < len(managers):
            pass
        return quorum

    return (await asyncio.gather(*map(until_together, managers)))[0]


async def ask_in_vain(manager, step):
    """Returns the call, once its relay has had an answer and has asked again."""
    client, requests = manager.relay._lighthouse, []

    def count(request, ask=client.ask):
        requests.append(request)
        return ask(request)

    client.ask = count
    asking = asyncio.create_task(manager.ask(step))
    while len(requests) < 2:
        assert not asking.done()
        await asyncio.sleep(0.005)
    return asking


def test_fields_pass_through_and_a_slow_starter_blocks_nobody(start_lighthouse):
    async def scenario(stack):
        facts = Facts(lighthouse=start_lighthouse())
        quick, slow = [await Manager(group).start(stack, facts) for group in (0, 1)]
        await slow.heartbeat()
        (member,) = (await quick.ask(0)).participants
        assert (member.replica_id, member.data) == (quick.name, "")
        assert UNDECLARED in member.SerializeToString()

    run(scenario)


def test_a_restarted_attempt_takes_its_predecessors_place_in_a_new_quorum(start_lighthouse):
    async def scenario(stack):
        facts = Facts(lighthouse=start_lighthouse())
        survivor, dead, before = await pair_in_a_quorum(stack, facts)
        await dead.relay.close()
        successor = await Manager(1, attempt=1).start(stack, facts)
        after, _ = await asyncio.gather(survivor.ask(5), successor.ask(0))
        assert names(after) == [survivor.name, successor.name]
        assert after.quorum_id > before.quorum_id

    run(scenario)


def test_a_quorum_with_a_dead_member_is_withheld(start_lighthouse):
    async def scenario(stack):
        facts = Facts(lighthouse=start_lighthouse())
        survivor, dying, before = await pair_in_a_quorum(stack, facts)
        survivor.relay.learn(facts.model_copy(update={"dead": {1: 0}}))
        assert survivor.broken_ids == [before.quorum_id]
        asking = await survivor.ask_in_background(6)
        assert names(await dying.ask(6)) == [survivor.name, dying.name]
        successor = await Manager(1, attempt=1).start(stack, facts)
        await successor.ask(0)
        assert names(await asking) == [survivor.name, successor.name]

    run(scenario)


def test_a_group_that_has_a_step_which_the_others_finished_without_it_heals_once(start_lighthouse):
    async def scenario(stack):
        facts = Facts(lighthouse=start_lighthouse())
        survivor, dead, _ = await pair_in_a_quorum(stack, facts)
        await dead.relay.close()
        survivor.relay.learn(facts.model_copy(update={"dead": {1: 0}}))
        regroup = survivor.orders[0].regroup
        assert (regroup.step, regroup.gone, regroup.size) == (5, [1], 1)

        # It had committed step 6 with everyone's gradients, and saved it.
        successor = await Manager(1, attempt=1).start(stack, facts)
        for expected in (5, 6):
            for quorum in await asyncio.gather(survivor.ask(6), successor.ask(6)):
                steps = {member.replica_id: member.step for member in quorum.participants}
                assert steps == {survivor.name: 6, successor.name: expected}

    run(scenario)


def test_a_group_that_has_a_step_which_the_others_redid_without_it_heals(start_lighthouse):
    async def scenario(stack):
        facts = Facts(lighthouse=start_lighthouse(silence_ms=400))
        failed, unheard = [await Manager(group).start(stack, facts) for group in (0, 1)]
        await meet([failed, unheard], 5)
        for _ in range(2):  # its first try alone fails too
            assert names(await failed.ask(5)) == [failed.name]
        asking = await ask_in_vain(unheard, 6)
        while len((await failed.ask(6)).participants) < 2:
            pass
        steps = {member.replica_id: member.step for member in (await asking).participants}
        assert steps == {failed.name: 6, unheard.name: 5}

    run(scenario)


@pytest.mark.parametrize("why", ["the other had a quorum alone", "it was left behind"])
def test_no_quorum_is_given_without_a_group_that_may_be_training(start_lighthouse, why):
    async def scenario(stack):
        facts = Facts(lighthouse=start_lighthouse(silence_ms=400))
        silent, waiting = [await Manager(group).start(stack, facts) for group in (0, 1)]
        before = await meet([silent, waiting], 5)
        if why == "it was left behind":
            waiting.relay.learn(facts.model_copy(update={"left_behind": {1: before.quorum_id}}))
        else:
            assert (await silent.ask(6)).quorum_id == before.quorum_id + 1
        asking = await ask_in_vain(waiting, 6)
        waiting.relay.learn(facts.model_copy(update={"dead": {0: 0}}))
        assert names(await asking) == [waiting.name]

    run(scenario)


def test_a_new_lighthouse_gives_new_ids_and_no_quorum_of_one(start_lighthouse):
    async def scenario(stack):
        first, second, before = await pair_in_a_quorum(stack, Facts(lighthouse=start_lighthouse()))
        asking = await first.ask_in_background(6)
        replaced = Facts(lighthouse=start_lighthouse(), generation=1)
        first.relay.learn(replaced)
        while not first.broken_ids:
            await asyncio.sleep(0.005)
        done, _ = await asyncio.wait([asking], timeout=0.3)  # long enough to be granted one alone
        assert not done
        second.relay.learn(replaced)
        after = await second.ask(6)
        assert names(await asking) == names(after) == [first.name, second.name]
        assert after.quorum_id >> 32 == 2 and first.broken_ids == [before.quorum_id]

    run(scenario)


def test_an_answer_that_crosses_a_change_of_lighthouse_does_not_strand_the_relay(start_lighthouse):
    async def scenario(stack):
        manager = await Manager(0).start(stack, Facts(lighthouse=start_lighthouse()))
        client, replaced = (
            manager.relay._lighthouse,
            Facts(lighthouse=start_lighthouse(), generation=1),
        )

        async def answer_as_the_change_arrives(request, ask=client.ask):
            answer = await ask(request)
            manager.relay.learn(replaced)
            return answer

        client.ask = answer_as_the_change_arrives
        await manager.ask(0)
        assert (await asyncio.wait_for(manager.ask(1), 30)).quorum_id >> 32 == 2

    run(scenario)
