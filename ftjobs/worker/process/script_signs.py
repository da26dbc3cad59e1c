"""Two things that a script shows before it has a Manager, or without ever making one."""

import collections
import os
import re
import sys
from typing import Any

from ftjobs.model import worker_messages as messages
from ftjobs.worker.agent_link import AgentLink
from ftjobs.worker.process import frozen_sources

_GROUP_COUNT = "NUM_REPLICA_GROUPS"
_BEFORE_IT = "ROLE_NAME"
_IMPORTS_IT = r"(import|from)\b.*\btorchft\b"
_OPTIMIZER_STEPS = 5


def tell_if_it_lacks_torchft(link: AgentLink, has_manager: list[bool]) -> None:
    """Call it once torch is imported."""
    from torch.optim.optimizer import register_optimizer_step_post_hook

    steps: collections.Counter[int] = collections.Counter()

    def count(optimizer: Any, *_: Any) -> None:
        if not has_manager and not sys.modules["torch"].compiler.is_compiling():
            steps[id(optimizer)] += 1
            if steps[id(optimizer)] == _OPTIMIZER_STEPS and not _own_code_has(_IMPORTS_IT):
                link.send(messages.LacksTorchft())

    register_optimizer_step_post_hook(count)


def tell_if_it_reads_the_group_count(link: AgentLink) -> None:
    """A copy of the whole environment reads it too, right after the variable before it."""
    for name in (_BEFORE_IT, _GROUP_COUNT):
        os.environ[name] = os.environ.pop(name)
    kind: Any = type(os.environ)
    original, last_read = kind.__getitem__, ""

    def read(environ: Any, name: str) -> Any:
        nonlocal last_read
        if name == _GROUP_COUNT and last_read != _BEFORE_IT:
            link.send(messages.ReadsGroupCount())
            kind.__getitem__ = original
        last_read = name
        return original(environ, name)

    kind.__getitem__ = read


def tell_if_its_code_names_the_group_count(link: AgentLink) -> None:
    """It may read it from such a copy."""
    if _own_code_has(_GROUP_COUNT):
        link.send(messages.ReadsGroupCount())


def _own_code_has(pattern: str) -> bool:
    return any(re.search(pattern.encode(), text) for text in frozen_sources.imported_texts())
