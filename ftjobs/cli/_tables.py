"""Runs and their status as tables."""

from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from ftjobs.model.client_messages import GroupStatus, RunStatus, SpareStatus
from ftjobs.model.events import group_label
from ftjobs.model.terminal import printable, sparkline

_COLOURS = dict.fromkeys(["training", "ready", "in use", "completed"], "green")
_COLOURS["abandoned"] = "red"
_MAX_CURVES, _MAX_DETAIL = 6, 100


def print_runs(statuses: list[RunStatus]) -> None:
    table = _plain_table("RUN", "SCHEDULER", "STATE", "STEP", "GROUPS", "CREATED")
    for status in statuses:
        state = status.state if status.ended or status.runner_alive else "no runner"
        created = f"{datetime.fromtimestamp(status.created_at):%Y-%m-%d %H:%M}"
        cells = (status.run_id, status.scheduler, state, status.step, status.replica_count, created)
        table.add_row(*(Text(str(cell)) for cell in cells))
    Console(width=200).print(table)


def print_statuses(updates: Iterable[RunStatus], in_place: bool) -> None:
    console = Console()
    if not console.is_terminal:
        console.width = 400  # a pipe should get each row on one line
    if in_place and console.is_terminal:
        with Live(console=console, auto_refresh=False, transient=True) as live:
            for each in updates:
                live.update(status_table(each, max(4, console.height - 15), True), refresh=True)
        updates = [each]
    for each in updates:
        console.print(status_table(each, with_history=in_place))


def _plain_table(*columns: str) -> Table:
    table = Table(box=None, pad_edge=False)
    for column in columns:
        table.add_column(column, overflow="fold")
    return table


def status_table(
    status: RunStatus, max_rows: int = 32, with_history: bool = False
) -> RenderableType:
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
        headline += f", {status.steps_at_risk} step(s) at risk"
    elif status.saved_step:
        headline += f", saved at step {status.saved_step}"
    rows = status.groups
    if len(rows) > max_rows:
        rows = sorted(rows, key=lambda group: group.state == "training")[:max_rows]
    table = _plain_table("JOB", "STATE", "RESTARTS", "ID", "HOSTS", "DETAIL")

    def add_row(name: str, job: GroupStatus | SpareStatus, restarts: str, hosts: str) -> None:
        colour = _COLOURS.get(job.state, "yellow")
        state = Text(f"was {job.state}", "dim") if stale else Text(job.state, colour)
        rest = [restarts, job.job_id or "", hosts, printable(job.detail)]
        table.add_row(Text(name), state, *map(Text, rest))

    for group in filter(None, [status.lighthouse, *sorted(rows, key=lambda group: group.group)]):
        hosts = ",".join(dict.fromkeys(group.hosts))
        add_row(group_label(group.group), group, str(group.restarts), hosts)
    spares = status.spares[: max_rows // 4]
    for spare in spares:
        add_row(f"spare {spare.spare}", spare, "", spare.host or "")
    lines = [Text(headline, "bold"), *([Text(printable(status.message))] if status.message else [])]
    lines += [Text(figures)] if (figures := _figures(status)) else []
    lines += [Text(f"waiting for {printable(status.waiting_for)}")] if status.waiting_for else []
    lines += [Text(f"warning: {printable(warning)}", "yellow") for warning in status.warnings]
    hidden = len(status.groups) - len(rows) + len(status.spares) - len(spares)
    more = [Text(f"and {hidden} more; `status --json` has them all")] if hidden else []
    history = map(Text, _history(status) if with_history else ())
    return Group(*lines, *[table] * bool(table.rows), *more, *history)


def _figures(status: RunStatus) -> str:
    parts = [f"{status.step_secs:.3g} s a step"] if status.step_secs else []
    parts += [f"goodput {status.goodput:.1%}"] if status.goodput is not None else []
    for name, value in list(status.curves.items())[:_MAX_CURVES]:
        parts.append(
            f"{printable(name, keep='')} {'not finite' if value is None else f'{value:.4g}'}"
        )
    return ", ".join(parts)


def _history(status: RunStatus) -> Iterator[str]:
    if losses := [loss for _, loss in status.losses]:
        yield f"loss {losses[0]:.4g} {sparkline(status.losses, losses)} {losses[-1]:.4g}"
    for each in status.incidents:
        back = (
            "not back"
            if each.back_after_secs is None
            else f"back after {each.back_after_secs:.1f} s"
        )
        what = printable(each.detail or each.cause, keep="")[:_MAX_DETAIL]
        yield f"{datetime.fromtimestamp(each.at):%H:%M:%S} group {each.group}: {what}; {back}"


def _ago(secs: float | None) -> str:
    secs = secs or 0
    return f"{secs:.0f} s ago" if secs < 120 else f"{timedelta(seconds=round(secs))} ago"
