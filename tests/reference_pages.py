"""Writes the reference pages from the code: `make docs`. A test fails when they differ."""

import ast
import inspect
import itertools
import json

import click
from pydantic import BaseModel

from ftjobs.cli import ftjobs
from ftjobs.model import config, config_loading, yaml_text
from tests.harness import ROOT

NOTE = "<!-- Written by `make docs` from the code. Do not edit. -->"

CLI = """\
# Commands

{note}

`python runner.py` is `ftjobs run`, and `python punisher.py` is `ftjobs punish`.

RUN is a run's id, name or directory. It may be left out when only one run is live, or when there
is only one at all. Commands that only read otherwise take the latest.
Runs live under `$FTJOBS_HOME`, by default `~/.ftjobs`.

| Exit code | Meaning |
|---|---|
| 0 | success |
| 1 | the run, a check or a threshold failed |
| 2 | usage or configuration |
| 3 | the scheduler, the runner or your lighthouse is unreachable |
| 4 | the verdict is a fail: the model is wrong, or cannot be trusted |
| 130 | interrupted |

For completion, add `eval "$(_FTJOBS_COMPLETE=bash_source ftjobs)"` to your shell's start-up file;
`zsh_source` and `fish_source` work too.

{commands}"""

JOB_FILE = """\
# The job file

{note}

`ftjobs run --config job.yaml` reads YAML with the keys below; [examples/](../examples) has samples.
Flags win over `--set KEY=VALUE`, which wins over the file. `--set` takes a dotted key, and its
value is text unless it is `null` or starts with `[` or `{{`.

Values stay as typed: `12:00:00` is a time, and `007` in `env` keeps its zeros. A relative path
starts from the file that names it, or from the current directory for a flag. A script is first
sought in `workspace_dir`, if that is given. On Kubernetes, paths are the image's, unless `snapshot`
ships the workspace.

The limits are {file_kib} KiB, {values:,} values once aliases are expanded, {depth} levels of
nesting, {groups:,} groups, {nodes:,} nodes per group and {workers:,} workers per node.

| Key | Default | Meaning |
|---|---|---|
{rows}
"""


def command_sections(command, parent=None):
    context = click.Context(command, parent, command.name, terminal_width=96)
    yield f"## {context.command_path}\n\n```\n{command.get_help(context)}\n```\n"
    for child in getattr(command, "commands", {}).values():
        yield from command_sections(child, context)


def meanings(section):
    """The text below each key. pydantic could read it, but would do so at every command's start."""
    body = ast.parse(inspect.getsource(section)).body[0].body
    return {
        key.target.id: " ".join(text.value.value.split())
        for key, text in itertools.pairwise(body)
        if isinstance(key, ast.AnnAssign) and isinstance(text, ast.Expr)
    }


def key_rows(section, prefix=""):
    meaning = meanings(section)
    for name, field in section.model_fields.items():
        if isinstance(field.default, BaseModel):
            yield from key_rows(type(field.default), f"{prefix}{name}.")
        else:
            default = (
                "" if field.default is None else f"`{json.dumps(field.default).strip(chr(34))}`"
            )
            yield f"| `{prefix}{name}` | {default} | {meaning[name]} |"


def pages():
    return {
        ROOT / "docs" / "cli.md": CLI.format(
            note=NOTE, commands="\n".join(command_sections(ftjobs))
        ),
        ROOT / "docs" / "job-file.md": JOB_FILE.format(
            note=NOTE,
            file_kib=config_loading.MAX_FILE_BYTES >> 10,
            values=yaml_text.MAX_VALUES,
            depth=yaml_text.MAX_DEPTH,
            groups=config.MAX_GROUPS,
            nodes=config.MAX_NODES,
            workers=config.MAX_WORKERS_PER_NODE,
            rows="\n".join(key_rows(config.RunConfig)),
        ),
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
