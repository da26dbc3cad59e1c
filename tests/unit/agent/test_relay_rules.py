"""The relay's rules as short stories, with no lighthouse and no clock."""

from functools import partial
from types import SimpleNamespace

import pytest

from ftjobs.agent.relay.quorums import Quorum, Tag, sign
from ftjobs.agent.relay.rules import Decision, Rules
from ftjobs.model.agent_messages import HOLD, Facts

UP = "http://lighthouse:1"


def tag(group):
    return Tag(group=group, attempt=0, floor=0, replica_id=f"m{group}", regroups=True)


class Story:
    """Group 0's relay. It is its own observer."""

    def __init__(self, min_replicas=1):
        self.rules = Rules(tag(0), "alias-0", self, min_replicas)
        self.orders, self.offers = [], []
        self.broken, self.offered = self.orders.append, self.offers.append
        self.asked = self.granted = lambda *_: None

    def learn(self, now=0, **facts):
        self.rules.learn(Facts(**{"lighthouse": UP} | facts), now)

    def is_given(self, quorum_id, groups, step=5, ahead=()):
        self.rules.begin_asking(step)
        own = Tag.model_validate_json(self.rules.member_data())
        tags = [own if group == 0 else tag(group) for group in groups]
        names = {f"alias-{each.group}": each.replica_id for each in tags}
        steps, stores = (dict.fromkeys(names.values(), value) for value in (step, "store:1"))
        steps |= {f"m{group}": step + 1 for group in ahead}
        decision = self.rules.decide(Quorum(quorum_id, names, tags, steps, stores), now=0)
        self.rules.end_asking()
        return decision


def test_heartbeats_pass_only_for_a_group_that_has_asked_and_is_not_left_behind():
    story = Story()
    assert not story.rules.passes_heartbeats
    story.is_given(1, [0, 1])
    assert story.rules.passes_heartbeats
    story.learn(left_behind={0: 1})
    assert not story.rules.passes_heartbeats and story.orders[-1].left_out


def test_a_quorum_with_a_dead_member_or_without_this_group_is_asked_for_again():
    story = Story()
    story.learn(dead={2: 0})
    assert story.is_given(1, [0, 1, 2]) == story.is_given(1, [1]) == Decision.ASK_AGAIN
    assert story.is_given(1, [0, 1]) == Decision.GRANT


def test_a_quorum_behind_the_run_is_withheld_and_its_step_is_offered():
    story = Story()
    story.learn(floor=HOLD)
    assert story.rules.is_held
    story.learn(floor=9)
    assert story.is_given(1, [0], step=5) == Decision.WITHHOLD and story.offers == [5]
    story.learn(floor=5)
    assert story.is_given(1, [0], step=5) == Decision.GRANT


def test_after_a_jump_in_the_ids_every_peer_must_be_there_or_gone():
    story = Story()
    story.is_given(1, [0, 1])
    assert story.is_given(3, [0]) == Decision.WITHHOLD
    story.learn(dead={1: 0})
    assert story.is_given(3, [0]) == Decision.GRANT


def test_a_group_that_was_seen_ahead_must_be_there_or_dead():
    story = Story()
    story.is_given(1, [0, 1], ahead=[1])
    assert story.is_given(2, [0]) == story.is_given(3, [0, 2]) == Decision.WITHHOLD
    story.learn(dead={1: 0})
    assert story.is_given(4, [0, 2]) == Decision.GRANT


def test_the_first_death_lets_the_survivors_finish_and_a_second_makes_them_drop_the_step():
    story = Story()
    story.is_given(1, [0, 1, 2])
    assert not story.rules.needs_a_new_id
    for dead in ({2: 0}, {2: 0}, {1: 0, 2: 0}):
        story.learn(dead=dead)
    first, second = story.orders
    assert (first.regroup.gone, first.regroup.size, second.regroup) == ([2], 2, None)
    assert story.rules.needs_a_new_id and story.rules.neighbours() == ["alias-0"]
    assert story.rules.tag.finished_without == (6, [2])


def test_too_few_survivors_are_not_told_to_finish():
    story = Story(min_replicas=2)
    story.is_given(1, [0, 1])
    story.learn(dead={1: 0})
    assert [order.regroup for order in story.orders] == [None]


def test_a_lighthouse_that_dies_breaks_only_a_quorum_that_is_still_forming():
    for now, orders in [(1, 1), (60, 0)]:
        story = Story()
        story.is_given(1, [0, 1])
        story.learn(now, lighthouse=None)
        assert len(story.orders) == orders


def signed(*tags):
    members = [SimpleNamespace(replica_id="", step=9, store_address="") for _ in tags]
    for member, each in zip(members, tags, strict=True):
        sign(member, each.model_dump_json(), "key")
    return SimpleNamespace(participants=members, quorum_id=1)


@pytest.mark.parametrize("forgery", ["no relay", "another run", "a copy"])
def test_a_member_that_is_not_this_runs_is_taken_out_and_counts_for_nothing(forgery):
    message = signed(tag(0), tag(1))
    stranger = message.participants[1]
    if forgery == "another run":
        sign(stranger, tag(1).model_dump_json(), "another key")
    elif forgery == "a copy":
        stranger.store_address = "elsewhere:1"
    else:
        stranger.data = ""
    quorum = Quorum.restore(message, "key", generation=0)
    assert list(quorum.steps) == ["m0"] and len(message.participants) == 1
    assert quorum.quorum_id != 1  # under which the stranger will come to the store
    for min_replicas, decision in [(1, Decision.GRANT), (2, Decision.WITHHOLD)]:
        story, told = Story(min_replicas), []
        story.met_strangers = partial(told.append, True)
        story.learn()
        assert story.rules.decide(quorum, now=0) == decision and told


def test_every_relay_sets_back_a_suspect_that_any_has_heard_of_until_it_has_healed():
    def steps(*tags):
        return list(Quorum.restore(signed(*tags), "key", generation=0).steps.values())

    knows = tag(0).model_copy(update={"suspects": {1: 8, 2: 8}})
    healed = tag(2).model_copy(update={"healed_to": 8})
    assert steps(knows, tag(1), healed) == [9, 8, 9]
    alone = tag(1).model_copy(update={"suspects": {1: 8}})
    assert steps(alone) == [9]  # there is nobody to heal from


def test_a_repair_gets_a_new_quorum_id():
    story = Story()
    story.is_given(1, [0, 1])
    story.learn(suspects={1: 5})
    assert story.rules.needs_a_new_id
    story.is_given(2, [0, 1])
    assert not story.rules.needs_a_new_id
