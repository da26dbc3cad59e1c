"""`ftjobs doctor`."""

import textwrap
from typing import Any

import click

from ftjobs.cli._options import (
    ScriptCommand,
    config_from,
    config_options,
    positive_option,
    script_argument,
)
from ftjobs.model.errors import EXIT_FAILED
from ftjobs.model.findings import NOTE


@click.command(cls=ScriptCommand)
@script_argument
@config_options
@positive_option("--wait-secs", default=300, show_default=True, help="For the probe job.")
def doctor(wait_secs: float, **options: Any) -> int:
    """Check the software, the timeouts and, with a tiny job, the cluster.

    Give it the flags or the job file of the run that you plan. Exit 1 if a check fails.
    """
    from ftjobs import api

    failed = False
    for subject, advice in api.doctor(config_from(options), wait_secs=wait_secs):
        mark = click.style("FAIL", fg="red") if advice else click.style("ok  ", fg="green")
        if subject.startswith(NOTE):
            mark = click.style("note", fg="yellow")
        click.echo(f"{mark}  {subject.removeprefix(NOTE)}")
        if advice:
            click.echo(textwrap.indent(advice, " " * 6))
            failed = True
    return EXIT_FAILED if failed else 0
