"""`ftjobs set`."""

import click


@click.command("set")
@click.argument("words", nargs=-1, required=True, metavar="[RUN] KEY=VALUE...")
def set_keys(words: tuple[str, ...]) -> None:
    """Change a live run's timeouts, budgets and notifications.

    It takes the keys under `notify`, and those under `recovery` that workers are not built on.
    """
    from ftjobs.api import Run

    run, settings = (None, words) if "=" in words[0] else (words[0], words[1:])
    handle = Run(run)
    handle.set(*settings)
    click.echo(f"{handle.id}: set {', '.join(each.partition('=')[0] for each in settings)}")
