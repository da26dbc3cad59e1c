"""`ftjobs check`."""

from __future__ import annotations

import signal
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import click

from ftjobs.cli import _options, api
from ftjobs.model.errors import EXIT_FAILED, UsageError
from ftjobs.model.terminal import printable, sparkline

_NOTE = "note: the script runs several times, and writes its own output files as usual"
_COLOURS = {"pass": "green", "fail": "red", "not checked": "yellow"}


@click.command(cls=_options.ScriptCommand)
@_options.script_argument
@_options.config_options
@_options.json_option()
@click.option("--junit", type=click.Path(dir_okay=False, path_type=Path), help="Also write JUnit.")
@_options.positive_option(
    "--max-secs", default=300, show_default=True, help="Stop a clean run that takes longer."
)
def check(as_json: bool, junit: Path | None, max_secs: float, **options: Any) -> int:
    """Find out whether a script survives failures, with the right model.

    It makes a clean run, and then aims faults at each part of a step. It takes the flags of
    `run`, with three groups by default. It exits 0 only if no check has failed.
    """
    config = _options.config_from(options, {"replica_count": 3})
    if junit and not junit.absolute().parent.is_dir():
        raise UsageError(f"--junit: there is no directory {junit.parent}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that its runs are stopped
    click.echo(_NOTE, err=True)
    result = api.check(
        config, max_secs=max_secs, say=lambda row: click.echo(_row(row), err=as_json)
    )
    click.echo(result.model_dump_json(indent=2) if as_json else _summary(result))
    if junit:
        try:
            _junit(result).write(junit, encoding="utf-8", xml_declaration=True)
        except OSError as error:
            raise UsageError(f"--junit: cannot write {junit}: {error.strerror}") from None
    return 0 if result.passed else EXIT_FAILED


def _row(row: api.Check) -> str:
    result = click.style(f"{row.result:<11}", _COLOURS[row.result])
    return f"{result}  {printable(f'{row.name}: {_explanation(row)}')}"


def _explanation(row: api.Check) -> str:
    more = {"change": row.advice, "repeat": row.repeat, "its run": row.run_id}
    return "\n    ".join([row.detail, *(f"{name}: {text}" for name, text in more.items() if text)])


def _summary(result: api.Checks) -> str:
    lines = [""]
    for name, faulty in result.faulty_curves.items():
        curves = {"clean": result.clean_curves.get(name, []), "with faults": faulty}
        values = [value for curve in curves.values() for _, value in curve if value is not None]
        for run, curve in curves.items():
            lines.append(f"{sparkline(curve, values)}  {printable(name)}, {run}")
    counts = {word: sum(each.result == word for each in result.checks) for word in _COLOURS}
    tally = f"{counts['pass']} passed, {counts['fail']} failed, {counts['not checked']} not checked"
    return "\n".join([*lines, f"{'PASS' if result.passed else 'FAIL'}: {tally}"])


def _junit(result: api.Checks) -> ElementTree.ElementTree:
    results = [each.result for each in result.checks]
    counts = {"tests": [*_COLOURS], "failures": ["fail"], "skipped": ["not checked"]}
    sums = {key: str(sum(each in words for each in results)) for key, words in counts.items()}
    name = printable(f"ftjobs check {result.name}")
    suite = ElementTree.Element("testsuite", sums, name=name)
    for row in result.checks:
        case = ElementTree.SubElement(suite, "testcase", classname=name, name=row.name)
        case.set("time", str(row.secs))
        if tag := {"fail": "failure", "not checked": "skipped"}.get(row.result):
            child = ElementTree.SubElement(case, tag, message=printable(row.detail))
            child.text = printable(_explanation(row))
    return ElementTree.ElementTree(suite)
