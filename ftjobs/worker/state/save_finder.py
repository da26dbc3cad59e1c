"""A group's ranks agree on the newest save that each of them can read."""

import itertools
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

from torch.distributed import PrefixStore

from ftjobs.history.saved_states import Save, newest_first
from ftjobs.model import worker_messages as messages
from ftjobs.worker.adapter.manager import Manager
from ftjobs.worker.agent_link import AgentLink
from ftjobs.worker.state.encoding import DamagedError, Encoded, read_shard

# The runner ends a start that takes too long.
_PATIENCE = timedelta(days=1)


class Found(NamedTuple):
    save: Save | None = None
    # This rank's part of it, or why it does not fit this group.
    state: Encoded | None = None
    misfit: str | None = None


def find_save(manager: Manager, link: AgentLink, folders: list[str]) -> Found:
    if not folders:
        return Found()
    store, saves = PrefixStore("ftjobs/restore", manager.store), newest_first(folders, link.warn)
    for number in map(str, itertools.count()):
        if manager.rank == 0:
            store.set(number, str(save.path) if (save := next(saves, None)) else "")
        store.wait([number], _PATIENCE)
        found, problem = Found(), ""
        try:
            if path := store.get(number).decode():
                found = _read(Path(path), manager)
        except DamagedError as error:
            problem = str(error)
        store.set(f"{number}/{manager.rank}", problem)
        store.wait(keys := [f"{number}/{rank}" for rank in range(manager.ranks)], _PATIENCE)
        if not (problems := list(filter(None, store.multi_get(keys)))):
            break
        link.warn(f"{problems[0].decode()}, so that save is passed over")
    if manager.rank == 0:
        link.send(messages.FoundSave(found.save.step if found.save else 0))
    return found


def _read(path: Path, manager: Manager) -> Found:
    if (save := Save.read(path)) is None:
        raise DamagedError(f"{path} is gone")
    if misfit := save.misfit(manager.ranks):
        return Found(save, misfit=misfit)
    if manager.ranks != len(save.shards):  # each file is to be found sound by some rank
        for rank in range(manager.rank + manager.ranks, len(save.shards), manager.ranks):
            read_shard(save, rank)
    return Found(save, read_shard(save, manager.rank))
