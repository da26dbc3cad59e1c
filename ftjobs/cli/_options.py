"""Options that several commands share, and the configuration that they add up to."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from ftjobs.cli import api
from ftjobs.model.errors import AmbiguousRunError, FtjobsError, UsageError
from ftjobs.model.platforms import PLATFORMS

if TYPE_CHECKING:
    from ftjobs.model.config import RunConfig

Decorated = TypeVar("Decorated", bound=Callable[..., Any])


def _positive(text: str) -> float:
    if not 0 < (number := float(click.FLOAT(text))) < math.inf:
        raise click.BadParameter(f"{text} is not a positive number")
    return number


positive_option = partial(click.option, type=_positive, metavar="NUMBER")
number_option = partial(click.option, type=click.IntRange(min=0), metavar="N")
count_option = partial(click.option, type=click.IntRange(min=1), metavar="N")
json_option = partial(click.option, "--json", "as_json", is_flag=True, help="Print JSON.")


def choice(*words: str) -> click.Choice[str]:
    return click.Choice(words, case_sensitive=False)


def stack(*decorators: Callable[[Any], Any]) -> Callable[[Decorated], Decorated]:
    def apply(function: Decorated) -> Decorated:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def complete_run(ctx: click.Context, param: click.Parameter, typed: str) -> list[str]:
    return [run.id for run in api.runs() if run.id.startswith(typed)]


def _open(ctx: click.Context, param: click.Parameter, name: str | None) -> api.Run | None:
    # The shell may only be completing a word.
    return None if ctx.resilient_parsing else api.Run(name)


def latest_run(name: str | None) -> api.Run:
    """For commands that only read."""
    try:
        return api.Run(name)
    except AmbiguousRunError as error:
        click.echo(f"note: several runs fit, and this is the latest, {error.latest}", err=True)
        return api.Run(error.latest)


def _open_the_latest(ctx: click.Context, _: click.Parameter, name: str | None) -> api.Run | None:
    return None if ctx.resilient_parsing else latest_run(name)


run_argument = partial(click.argument, "run", required=False, shell_complete=complete_run)
open_run = run_argument(callback=_open)
open_latest_run = run_argument(callback=_open_the_latest)


def known_statuses(runs: list[api.Run]) -> Iterator[tuple[api.Run, api.RunStatus]]:
    for run in runs:
        try:
            yield run, run.status()
        except FtjobsError as error:
            click.echo(f"warning: {error}", err=True)


class ScriptCommand(click.Command):
    """Keeps what follows `--` apart, which click would mistake for SCRIPT when there is none."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        split = args.index("--") if "--" in args else len(args)
        remaining = super().parse_args(ctx, args[:split])
        ctx.params["args"] = args[split + 1 :] if "--" in args else None
        return remaining

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        takes_a_run = any(param.name == "run" for param in self.params)
        return ["[OPTIONS]", "[RUN]" if takes_a_run else "[SCRIPT | -m MODULE]", "[-- ARGS]"]


script_argument = click.argument("script", required=False, type=click.Path())
config_options = stack(
    click.option("-m", "--module", help="Run a module, as `python -m` would."),
    click.option("--config", type=click.Path(path_type=Path), metavar="FILE", help="A job file."),
    click.option(
        "--set", "settings", multiple=True, metavar="KEY=VALUE", help="Set a job-file key."
    ),
    click.option("--name", help="The run's name. Default: the script's."),
    click.option(
        "--scheduler",
        type=choice("auto", *PLATFORMS),
        help="auto is Slurm when its controller answers, otherwise local.",
    ),
    click.option("--replica-count", type=int, help="Replica groups. Default: 2."),
    click.option("--min-replicas", type=int, help="Groups needed for a step. Default: 1."),
    click.option("--nodes", type=int, help="Nodes per group. Default: 1."),
    click.option(
        "--nproc-per-node", metavar="N|auto|cpu|gpu", help="Workers per node. Default: 1."
    ),
    click.option("--max-restarts", type=int, help="Over the whole run. Default: no limit."),
    click.option("--workspace-dir", type=click.Path(), help="The workers' working directory."),
    click.option("--env", multiple=True, metavar="K=V", help="A variable for the workers."),
    click.option("--no-python", is_flag=True, default=None, help="Run SCRIPT as a program."),
    click.option("--lighthouse", metavar="URL", help="Your own. Default: $TORCHFT_LIGHTHOUSE."),
    click.option(
        "--verify/--no-verify",
        default=None,
        help="Also fail on entries that are not trained, or check nothing.",
    ),
    click.option(
        "--process-group",
        type=choice("gloo", "nccl", "baby-gloo", "baby-nccl"),
        help="Between groups. Default: NCCL with a GPU, otherwise Gloo.",
    ),
    click.option("--enable-semi-sync", type=bool, metavar="BOOL", help="Sync every few steps."),
    click.option(
        "--semi-sync-method",
        type=choice("diloco", "local_sgd"),
        help="Naming one enables semi-sync.",
    ),
    click.option("--num-fragments", type=int, help="DiLoCo's model fragments. Default: 2."),
)
detach_option = click.option("--detach", is_flag=True, help="Run the runner as a job, and return.")
_dry_run_option = click.option("--dry-run", is_flag=True, help="Show what would be submitted.")
job_options = stack(config_options, detach_option, _dry_run_option)


def config_from(options: dict[str, Any], defaults: dict[str, Any] | None = None) -> RunConfig:
    from ftjobs.model.config_loading import load_config

    flags = dict(options)
    file, settings = flags.pop("config"), flags.pop("settings")
    flags["env"] = dict(map(_split_variable, flags["env"]))
    flags["lighthouse"] = {"address": flags["lighthouse"]}
    flags["recovery"] = {"max_restarts": flags.pop("max_restarts")}
    return load_config(file, settings, flags, defaults)


def _split_variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise UsageError("--env: expected NAME=VALUE")  # the text may be a secret
    return name, value
