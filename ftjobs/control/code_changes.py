"""Notices that groups do not all run the same code."""

from collections.abc import Iterator

from ftjobs.control.state import RunState
from ftjobs.model import events as ev


def news_in(state: RunState, report: ev.CodeSeen) -> Iterator[ev.CodeSeen]:
    """Every attempt of a `no_python` program reports it, and only what is new is worth a record."""
    if files := {name: new for name, new in report.files.items() if state.code.get(name) != new}:
        changed = [name for name in files if name in state.code]
        yield report.model_copy(update={"files": files, "changed": changed})


def warnings(state: RunState) -> Iterator[str]:
    attempts = {g.number: a for g in state.trainers() if (a := g.attempt) and a.running}
    if state.code_change:
        change, seen_from = state.code_change
        if older := [n for n, attempt in attempts.items() if attempt.started_at < seen_from]:
            yield f"{change.detail}, and {_name(older)} the code from before"
    newest = max((attempt.snapshot for attempt in attempts.values()), default=0)
    if older := [number for number, attempt in attempts.items() if attempt.snapshot < newest]:
        yield f"{_name(older)} older code than the others"


def _name(groups: list[int]) -> str:
    more = f" and {len(groups) - 1} more still run" if groups[1:] else " still runs"
    return f"group {groups[0]}{more}"
