"""Restarting a live run's groups, changing its settings, and removing an ended run."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ftjobs import platforms
from ftjobs.api._attending import Say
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
    if new_code and access.run.config().snapshot:
        request.snapshot = _ship_new_code(access)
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
    own = platforms.of_run(run).directory_on_nodes(run).checkpoints
    for other in platforms.runs_with_checkpoints_in(own):
        if checkpoints and other.run_id not in {run.run_id, *along_with}:
            raise UsageError(f"{other.run_id} keeps its checkpoints in {own}; remove that run too")


def _ship_new_code(access: Access) -> int:
    from ftjobs.history import snapshots
    from ftjobs.jobs import preflight

    archive = preflight.pack_code(access.run.config())
    number = snapshots.next_number(access.run)
    snapshots.keep(access.run, number, archive)
    access.install_snapshot(number)
    return number
