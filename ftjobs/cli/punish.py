"""`ftjobs punish`."""

import time
from typing import Any

import click

from ftjobs.cli import api
from ftjobs.cli._options import (
    choice,
    complete_run,
    count_option,
    number_option,
    positive_option,
    stack,
)
from ftjobs.model.errors import (
    EXIT_FAILED,
    AmbiguousRunError,
    FtjobsError,
    NoSuchRunError,
    UnreachableError,
)

_NEW_RUN_SECS = 10

_common = stack(
    click.option("--run", shell_complete=complete_run, help="Default: the only live run."),
    click.option(
        "--fault",
        default="cancel",
        show_default=True,
        help="A fault, a mix such as sigkill=3,pause=1, or llama3. See `punish --help`.",
    ),
    number_option("--group", "groups", multiple=True, help="Hit only these."),
    number_option("--protect", multiple=True, help="Never hit these."),
    number_option("--node", help="The node within the group."),
    number_option("--rank", help="The rank within the group."),
    positive_option("--fault-secs", help="How long a timed fault lasts."),
    click.option("--seed", type=int, help="Makes the times, faults and targets repeatable."),
    click.option(
        "--during",
        type=choice("forward", "allreduce", "vote", "commit", "heal", "heal-source", "checkpoint"),
        help="Hit a rank at that moment of a step, of a heal or of a save.",
    ),
    count_option("--at-step", help="Hit it in that step, or at once if that is past."),
)
_selective = stack(
    count_option("--burst", default=1, help="Groups to hit at once."),
    click.option(
        "--allow-last-holder", is_flag=True, help="May take the last group that holds the state."
    ),
)


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
def punish() -> None:
    """Inject failures into a run.

    \b
    job            cancel, preempt
    node           kill-node, freeze-node
    process        sigkill, sigterm, segfault, exception, oom, pause, deadlock, slow
    the model      nan, spike, corrupt
    communication  collective-error, abort-comms, kill-comms-process, partition
    control        lighthouse, runner
    """


@punish.command("kill_one")
@_common
@_selective
def kill_one(**options: Any) -> int:
    """Hit one group. It waits rather than take the last one that holds the state."""
    return _strike_once(**options)


@punish.command("kill_all")
@_common
def kill_all(**options: Any) -> int:
    """Hit every group, queued ones too. Training goes on from the last checkpoint."""
    click.echo("this can lose every step since the last checkpoint", err=True)
    return _strike_once(**options, burst=None, allow_last_holder=True)


@punish.command("kill_loop")
@_common
@_selective
@positive_option("--mtbf-secs", default=300, show_default=True, help="The mean interval.")
@click.option(
    "--distribution",
    type=choice("exponential", "uniform", "fixed"),
    default="exponential",
    show_default=True,
    help="Of the intervals.",
)
@count_option("--num-failures", help="Stop after this many.")
@positive_option("--duration-secs", help="Stop after this long.")
@click.option(
    "--replay", metavar="RUN", shell_complete=complete_run, help="Repeat that run's faults instead."
)
def kill_loop(run: str | None, replay: str | None, **options: Any) -> None:
    """Hit groups again and again, until stopped or until the run ends."""

    handle, past = _open(run), api.Run(replay) if replay else None
    _say(f"punishing {handle.id}")
    hits = handle.punish(**options, replay=past, say=_say)
    _say(f"done: {sum(hit.missed is None for hit in hits)} fault(s) delivered")


def _open(name: str | None) -> "api.Run":
    """A run that was started a moment ago may not exist yet."""
    deadline, has_said_so = time.monotonic() + _NEW_RUN_SECS, False
    while time.monotonic() < deadline or api.queued(name):
        try:
            if not (run := api.Run(name)).status().ended or name == run.id:
                return run
        except AmbiguousRunError as error:
            if not api.Run(error.latest).status().ended:
                raise
        except NoSuchRunError:
            pass
        if not has_said_so:
            has_said_so = True
            _say("waiting: for a run to start")
        time.sleep(0.5)
    return api.Run(name)


def _strike_once(run: str | None, **options: Any) -> int:
    handle = _open(run)
    status = handle.status()
    is_silent = not (status.ended or status.runner_alive) and status.state != "starting"
    # A runner that still has a job is only busy or on its way back, so the punisher waits for it.
    if is_silent and not handle.why_no_runner():
        raise UnreachableError(f"no runner answers for {handle.id}; `ftjobs resume` starts one")
    if not (hits := handle.punish(**options, say=_say)):
        raise FtjobsError(f"{handle.id} ended before the fault could be injected")
    return EXIT_FAILED if all(hit.missed for hit in hits) else 0


def _say(line: str) -> None:
    click.echo(f"{time.strftime('%H:%M:%S')} {line}")
