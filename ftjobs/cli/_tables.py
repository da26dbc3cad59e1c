"""A run's status as a table."""

from datetime import timedelta

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from ftjobs.model.client_messages import GroupStatus, RunStatus, SpareStatus
from ftjobs.model.events import group_label
from ftjobs.model.terminal import printable

_COLOURS = {
    "training": "green",
    "ready": "green",
    "in use": "green",
    "completed": "green",
    "abandoned": "red",
}


def plain_table(*columns: str) -> Table:
    table = Table(box=None, pad_edge=False)
    for column in columns:
        table.add_column(column, overflow="fold")
    return table


def status_table(status: RunStatus, max_rows: int = 32) -> RenderableType:
    """When rows must go, those of groups that are training go first."""
    training = sum(group.state == "training" for group in status.groups)
    stale = status.stale_secs is not None
    state = f"STALE; {_ago(status.stale_secs)} it was {status.state}" if stale else status.state
    headline = f"{status.run_id} on {status.scheduler}: {state}, step {status.step}"
    if not status.ended:
        headline += f", {training} of {status.replica_count} groups training"
        if status.spare_nodes:
            ready = sum(spare.state == "ready" for spare in status.spares)
            headline += f", {ready} of {status.spare_nodes} spares ready"
        if status.secs_since_commit is not None:
            headline += f", last commit {_ago(status.secs_since_commit)}"
    rows = status.groups
    if len(rows) > max_rows:
        rows = sorted(rows, key=lambda group: group.state == "training")[:max_rows]
    table = plain_table("JOB", "STATE", "RESTARTS", "ID", "HOSTS", "DETAIL")
    for group in filter(None, [status.lighthouse, *sorted(rows, key=lambda group: group.group)]):
        table.add_row(*_cells(group, stale))
    spares = status.spares[: max_rows // 4]
    for spare in spares:
        table.add_row(*_spare_cells(spare, stale))
    lines = [Text(headline, "bold"), *([Text(printable(status.message))] if status.message else [])]
    lines += [Text(f"waiting for {printable(status.waiting_for)}")] if status.waiting_for else []
    lines += [Text(f"warning: {printable(warning)}", "yellow") for warning in status.warnings]
    hidden = len(status.groups) - len(rows) + len(status.spares) - len(spares)
    return Group(
        *lines,
        table,
        *([Text(f"and {hidden} more; `status --json` has them all")] if hidden else []),
    )


def _ago(secs: float | None) -> str:
    secs = secs or 0
    return f"{secs:.0f} s ago" if secs < 120 else f"{timedelta(seconds=round(secs))} ago"


def _cells(group: GroupStatus, stale: bool) -> list[Text]:
    return [
        Text(group_label(group.group)),
        _state_cell(group.state, stale),
        Text(str(group.restarts)),
        Text(group.job_id or ""),
        Text(",".join(dict.fromkeys(group.hosts))),
        Text(printable(group.detail)),
    ]


def _spare_cells(spare: SpareStatus, stale: bool) -> list[Text]:
    rest = ["", spare.job_id or "", spare.host or "", printable(spare.detail)]
    return [Text(f"spare {spare.spare}"), _state_cell(spare.state, stale), *map(Text, rest)]


def _state_cell(state: str, stale: bool) -> Text:
    return Text(f"was {state}", "dim") if stale else Text(state, _COLOURS.get(state, "yellow"))
