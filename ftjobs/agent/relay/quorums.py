"""What relays write into a quorum about themselves, and read from it about each other."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ValidationError


class Tag(BaseModel):
    """What a relay puts in its member's `data`, because a replica id does not name the group."""

    run_id: str
    group: int
    attempt: int
    floor: int
    # The manager's own id. The lighthouse may know the member by another.
    replica_id: str
    # Unused, but a relay of release 0.1 in the same run takes a tag without it for a stranger's.
    addresses: list[str] = []


@dataclass(frozen=True)
class Quorum:
    quorum_id: int
    # Each member's name at the lighthouse, and its replica id. Strangers to this run included.
    names: dict[str, str]
    tags: list[Tag]
    # By replica id, in the order in which managers rank them.
    steps: dict[str, int]

    @classmethod
    def restore(cls, message: Any, run_id: str, generation: int) -> Quorum:
        """Reads a lighthouse's quorum, and edits it into the one that the manager expects."""
        names, tags = {}, []
        for member in message.participants:
            name = member.replica_id
            with contextlib.suppress(ValidationError):
                tag = Tag.model_validate_json(member.data)
                member.replica_id, member.data = tag.replica_id, ""
                if tag.run_id == run_id:
                    tags.append(tag)
            names[name] = member.replica_id
        # A new lighthouse counts from 1 again, and a manager reconfigures only for a new id.
        message.quorum_id |= generation << 32
        steps = sorted((member.replica_id, member.step) for member in message.participants)
        return cls(message.quorum_id, names, tags, dict(steps))

    @property
    def best_step(self) -> int:
        return max(self.steps.values())

    @property
    def floor(self) -> int:
        return max(tag.floor for tag in self.tags)

    def holds_one_of(self, dead: Mapping[int, int]) -> bool:
        return any(tag.attempt <= dead.get(tag.group, -1) for tag in self.tags)

    def source_for(self, replica_id: str) -> int | None:
        """The group that rank 0 of this member heals from: torchft deals them out in turn."""
        best = self.best_step
        behind = [name for name, step in self.steps.items() if step < best]
        ahead = [name for name, step in self.steps.items() if step == best]
        source = ahead[behind.index(replica_id) % len(ahead)]
        return next((tag.group for tag in self.tags if tag.replica_id == source), None)
