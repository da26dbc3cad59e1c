"""Restarting a live run's groups, changing its settings, and removing an ended run."""

import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ftjobs import platforms
from ftjobs.api._attending import Say
from ftjobs.history.files import has_files
from ftjobs.history.run_dir import all_runs, has_ended, headers
from ftjobs.model.client_messages import ChangeSettings, RestartGroups, RunStatus
from ftjobs.model.errors import FtjobsError, UsageError
from ftjobs.model.terminal import printable
from ftjobs.platforms.access import Access

_POLL_SECS = 0.25


def restart(
    access: Access, status: Callable[[], RunStatus], groups: Sequence[int], new_code: bool, say: Say
) -> None:
    request = RestartGroups(groups=list(groups), only_check=True)
    access.call(request)
    if new_code:
        request.snapshot = _take_new_code(access)
    latest = access.call(request.model_copy(update={"only_check": False})).status
    assert latest and latest.restart
    number, said = latest.restart.number, ""
    while (progress := latest.restart) and progress.number == number and progress.groups_left:
        turn = progress.groups_left[0]
        if progress.error:
            raise FtjobsError(printable(f"the restart stopped at group {turn}: {progress.error}"))
        if latest.ended:
            raise FtjobsError(f"{latest.run_id} has {latest.state}: {printable(latest.message)}")
        line = f"restarting group {turn}" if latest.runner_alive else "waiting for a runner"
        if line != said:
            say(said := line)
        time.sleep(_POLL_SECS)
        latest = status()


def change(access: Access, settings: Sequence[str], sections: Mapping[str, Any]) -> None:
    from ftjobs.model.config_loading import load_changes
    from ftjobs.network.notifications import check_urls

    changes = load_changes(settings, sections)
    check_urls(changes.get("notify", {}).get("urls", ()), sent_from_here=access.can_host_runner)
    access.call(ChangeSettings(changes=changes))
    if "notify" in changes and not access.can_host_runner:
        access.run.change_notify(changes["notify"])  # `continue` reads this machine's copy


def check_removal(
    access: Access, status: RunStatus, checkpoints: bool, along_with: list[str]
) -> None:
    run = access.run
    if not status.ended or status.runner_alive:
        raise UsageError(f"{run.run_id} has not ended; `ftjobs stop {run.run_id}` ends it")
    if run.path.resolve().name != status.run_id:
        raise UsageError(f"{run.path} is not named after its run, so it may hold other files")
    own = platforms.of_run(run).directory_on_nodes(run)
    for other, header in headers(all_runs()) if checkpoints else ():
        needs_state = str(own.state) in (header.earlier_states or []) and not has_ended(other)
        is_needed = needs_state or platforms.checkpoints_of(other) == own.checkpoints
        if is_needed and other.run_id not in along_with:
            raise UsageError(f"{other.run_id} keeps checkpoints in {own.path}; remove that run too")


def remove(runs: list[Access], checkpoints: bool) -> list[Path]:
    """Returns the folders of checkpoints that stay, be they inside the runs' directories or not."""
    homes, used = [], []
    for run in (access.run for access in runs):
        header, on_nodes = run.header(), platforms.of_run(run).directory_on_nodes(run)
        homes.append(on_nodes.path)
        used.append(on_nodes.checkpoints_for(header))
        used += [state] if has_files(state := on_nodes.state_for(header)) else []
    inside = [path for access in runs for path in access.remove(checkpoints)]
    return list(dict.fromkeys([*inside, *(path for path in used if path.parent not in homes)]))


def _take_new_code(access: Access) -> int | None:
    """Returns its number, unless the run has nothing that can be frozen."""
    from ftjobs.history import snapshots
    from ftjobs.jobs import preflight

    config = access.run.config()
    if not config.snapshot:
        # The copies may be only on the nodes, so their numbers cannot be listed from here.
        number = time.time_ns() // 10**6
        preflight.seed_sources(access.run, config, number)
        return None if config.no_python else number
    archive = preflight.pack_code(config)
    number = snapshots.next_number(access.run)
    snapshots.keep(access.run, number, archive)
    access.install_snapshot(number)
    return number
