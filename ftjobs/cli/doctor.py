"""`ftjobs doctor`."""

import textwrap
from typing import Any

import click

from ftjobs.cli import _options, api
from ftjobs.model.errors import EXIT_FAILED
from ftjobs.model.findings import NOTE


@click.command(cls=_options.ScriptCommand)
@_options.script_argument
@_options.config_options
@_options.positive_option("--wait-secs", default=300, show_default=True, help="For the probe job.")
def doctor(wait_secs: float, **options: Any) -> int:
    """Check the software, the timeouts and, with a tiny job, the cluster.

    Give it the flags or the job file of the run that you plan. Exit 1 if a check fails.
    """

    failed = False
    for subject, advice in api.doctor(_options.config_from(options), wait_secs=wait_secs):
        mark = click.style("FAIL", fg="red") if advice else click.style("ok  ", fg="green")
        if subject.startswith(NOTE):
            mark = click.style("note", fg="yellow")
        click.echo(f"{mark}  {subject.removeprefix(NOTE)}")
        if advice:
            click.echo(textwrap.indent(advice, " " * 6))
            failed = True
    return EXIT_FAILED if failed else 0
