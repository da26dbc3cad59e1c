"""Puts the hooks in place once torchft is imported, by the fork server or by the script."""

import importlib.abc
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ftjobs.model.worker_messages import HookSettings
from ftjobs.worker.adapter import patching
from ftjobs.worker.agent_link import AgentLink
from ftjobs.worker.process import script_signs


def when_imported(
    link: AgentLink, settings: HookSettings, on_manager: Callable[[], None]
) -> list[Callable[[], None]]:
    """Returns what is to be called when the script has ended, which is known only by then."""
    env_at_start = dict(os.environ)
    at_the_end: list[Callable[[], None]] = []

    has_manager: list[bool] = []

    def note_manager() -> None:
        has_manager.append(True)
        on_manager()
        if is_first_rank:
            script_signs.tell_if_its_code_names_the_group_count(link)

    def attach() -> None:
        try:
            from ftjobs.worker.step.hooks import Hooks
        except ImportError as error:
            link.warn(f"ftjobs does not fit this torchft, so its hooks are off: {error}")
        else:
            at_the_end.append(Hooks(link, settings, env_at_start, note_manager).script_has_ended)

    if is_first_rank := os.environ.get("RANK") == "0":
        script_signs.tell_if_it_reads_the_group_count(link)
        _after_import("torch", lambda: script_signs.tell_if_it_lacks_torchft(link, has_manager))
    _after_import("torchft", attach)
    return at_the_end


def _after_import(name: str, action: Callable[[], None]) -> None:
    if name in sys.modules:
        action()
    else:
        # A cold worker leaves the import to the script, which may set variables first.
        sys.meta_path.insert(0, _AfterImport(name, action))


class _AfterImport(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name = name
        self._action = action
        self._searching = False

    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec and spec.loader:
            patching.wrap(spec.loader, "exec_module", self._execute)
        return spec

    def _execute(self, exec_module: Callable[[ModuleType], None], module: ModuleType) -> None:
        exec_module(module)
        self._action()
