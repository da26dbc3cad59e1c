"""The `ftjobs` command. Its commands parse arguments, call `api` and print."""

import atexit
import gc
import sys
from collections.abc import Sequence

import click

from ftjobs.cli import (
    changing,
    check,
    demo,
    doctor,
    export,
    punish,
    report,
    running,
    simulate,
    watching,
)
from ftjobs.model.errors import EXIT_INTERRUPTED, FtjobsError


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="ftjobs")
def ftjobs() -> None:
    """Keep torchft training alive, break it on purpose, and see what each failure cost."""


for _command in (
    *(running.run, running.continue_run, running.resume, running.wait, demo.demo, doctor.doctor),
    *(watching.list_runs, watching.status, watching.logs, report.report, simulate.simulate),
    *(changing.scale, changing.restart, changing.set_keys, changing.stop, changing.rm),
    *(check.check, punish.punish, export.export),
):
    ftjobs.add_command(_command)


def main(command: click.Command = ftjobs, args: Sequence[str] | None = None) -> None:
    # Collecting during the imports, and again at exit, would take a third of a short command.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    try:
        sys.exit(command.main(args, standalone_mode=False))
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except FtjobsError as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(error.exit_code)
    except click.Abort:
        sys.exit(EXIT_INTERRUPTED)
