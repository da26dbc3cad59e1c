"""What relays write into a quorum about themselves, and read from it about each other."""

from __future__ import annotations

import hmac
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from ftjobs.model.agent_messages import Facts, from_ranges
from ftjobs.model.events import GroupRanges
from ftjobs.model.worker_messages import Regroup

_IDS_PER_LIGHTHOUSE = 1 << 32


class Tag(BaseModel):
    """What a relay puts in its member's `data`, because a replica id does not name the group."""

    group: int
    attempt: int
    floor: int
    # The manager's own id. The lighthouse may know the member by another.
    replica_id: str
    # Its ranks may finish a step without a member that is gone.
    regroups: bool = False
    # The latest step that it was to finish or redo without some who began it, and those groups.
    finished_without: tuple[int, list[int]] | None = None
    # The step of the latest heal that it was given.
    healed_to: int = 0
    # Group to the step at which its state was found to differ.
    suspects: dict[int, int] = {}
    # Up to this quorum, nobody can have trained without it.
    seen_through: int = 0
    # The groups that could train without it in a later one.
    peers: GroupRanges = []

    def is_dead(self, facts: Facts) -> bool:
        return self.attempt <= facts.dead.get(self.group, -1)


@dataclass(frozen=True)
class Quorum:
    quorum_id: int
    # Each member's name at the lighthouse, and its replica id.
    names: dict[str, str]
    tags: list[Tag]
    # By replica id, in the order in which managers rank them.
    steps: dict[str, int]
    stores: dict[str, str]
    # Members that are not this run's, and were taken out.
    strangers: int = 0

    @classmethod
    def restore(cls, message: Any, key: str, generation: int, is_open: bool = False) -> Quorum:
        """Reads a lighthouse's quorum, and edits it into the one that the manager expects.

        Unless it `is_open`, members that did not sign with this key are taken out.
        """
        names, tags, members, strangers = {}, [], message.participants, []
        for index, member in enumerate(members):
            name, tag = member.replica_id, _signed_tag(member, key)
            if tag:
                member.replica_id, member.data = tag.replica_id, ""
                tags.append(tag)
            if tag or is_open:
                names[name] = member.replica_id
            else:
                strangers.append(index)
        for index in reversed(strangers):
            del members[index]
        _set_back_strays(members, tags)
        _set_back_suspects(members, tags)
        # A new lighthouse counts from 1 again, and a manager reconfigures only for a new id.
        # Members meet under that id, so it must not be the one that a stranger was given either.
        message.quorum_id |= 0 if is_open else (generation + 1) * _IDS_PER_LIGHTHOUSE
        steps = sorted((member.replica_id, member.step) for member in members)
        stores = {member.replica_id: member.store_address for member in members}
        return cls(message.quorum_id, names, tags, dict(steps), stores, len(strangers))

    @property
    def best_step(self) -> int:
        return max(self.steps.values())

    @property
    def floor(self) -> int:
        return max(tag.floor for tag in self.tags)

    @property
    def groups(self) -> set[int]:
        return {tag.group for tag in self.tags}

    def best_live_step(self, facts: Facts) -> int:
        live = (tag for tag in self.tags if not tag.is_dead(facts))
        return max((self.steps[tag.replica_id] for tag in live), default=0)

    def could_fork(self) -> bool:
        """Whether absent groups may be training in a quorum that none of these heard of.

        The lighthouse counts its quorums, so a jump in the id shows that there was one.
        """
        seen = max(tag.seen_through for tag in self.tags)
        if self.quorum_id - (seen or _IDS_PER_LIGHTHOUSE) in (0, 1):
            return False
        peers = {span for tag in self.tags if tag.seen_through == seen for span in tag.peers}
        return not from_ranges(peers) <= self.groups

    def gone(self, facts: Facts) -> set[int]:
        """Its groups that are dead, or were left behind in it."""
        return {
            tag.group
            for tag in self.tags
            if tag.is_dead(facts) or facts.left_behind.get(tag.group) == self.quorum_id
        }

    def regroup(self, group: int, gone: set[int], min_replicas: int) -> Regroup | None:
        """How `group` is to finish this quorum's step without those, if it can."""
        survivors = sorted((t.group, t.replica_id) for t in self.tags if t.group not in gone)
        all_can = len(self.tags) == len(self.steps) and all(tag.regroups for tag in self.tags)
        if group in gone or not all_can or len(survivors) < min_replicas:
            return None
        position = [number for number, _ in survivors].index(group)
        store = self.stores[survivors[0][1]]
        return Regroup(self.best_step, store, sorted(gone), len(survivors), position)

    def source_for(self, replica_id: str) -> int | None:
        """The group that rank 0 of this member heals from: torchft deals them out in turn."""
        best = self.best_step
        behind = [name for name, step in self.steps.items() if step < best]
        ahead = [name for name, step in self.steps.items() if step == best]
        source = ahead[behind.index(replica_id) % len(ahead)]
        return next((tag.group for tag in self.tags if tag.replica_id == source), None)


def sign(member: Any, tag: str, key: str) -> None:
    member.data = f"{_signature(member, tag, key)} {tag}"


def _signed_tag(member: Any, key: str) -> Tag | None:
    given, _, tag = member.data.partition(" ")
    is_right = hmac.compare_digest(given.encode(), _signature(member, tag, key).encode())
    return Tag.model_validate_json(tag) if is_right else None


def _signature(member: Any, tag: str, key: str) -> str:
    """It covers the member's name and store, so another cannot pass with a copy of it."""
    text = repr((member.replica_id, member.store_address, member.step, tag))
    return hmac.digest(key.encode(), text.encode(), "sha256").hex()


def _set_back_strays(members: Any, tags: list[Tag]) -> None:
    """Makes a group heal if it has a step that the others finished or redid without it.

    It may have committed that step by itself with other gradients, or have saved it before it died.
    """
    by_id = {member.replica_id: member for member in members}
    for tag in tags:
        step, gone = tag.finished_without or (-1, [])
        if by_id[tag.replica_id].step != step:
            continue
        for other in tags:
            if other.group in gone and by_id[other.replica_id].step == step != other.healed_to:
                by_id[other.replica_id].step -= 1


def _set_back_suspects(members: Any, tags: list[Tag]) -> None:
    """Makes the groups whose state differs heal, if one that is right has their step."""
    found_at = {group: step for tag in tags for group, step in tag.suspects.items()}
    ids = {tag.replica_id for tag in tags if tag.healed_to < found_at.get(tag.group, 0)}
    best = max((member.step for member in members if member.replica_id not in ids), default=0)
    for member in members:
        if member.replica_id in ids and member.step == best > 0:
            member.step -= 1
