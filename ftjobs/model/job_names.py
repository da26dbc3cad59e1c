"""The names of a run's jobs, by which a runner finds them again."""

import re

from ftjobs.model.events import LIGHTHOUSE, SPARES

_NAMES = {LIGHTHOUSE: "lighthouse", SPARES: "spare"}


def job_name(run_id: str, group: int, launch: int) -> str:
    return f"{run_id}-{_NAMES.get(group, f'g{group}')}-{launch}"


def launch_named(run_id: str, name: str) -> tuple[int, int] | None:
    """The group and launch, if `name` is one that `job_name` gives."""
    match = re.fullmatch(rf"{re.escape(run_id)}-(lighthouse|spare|g[0-9]+)-([0-9]+)", name)
    numbers = {word: number for number, word in _NAMES.items()}
    return (numbers.get(match[1]) or int(match[1][1:]), int(match[2])) if match else None


def runner_job_name(run_id: str) -> str:
    return f"{run_id}-runner"
