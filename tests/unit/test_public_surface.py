"""The public names change only on purpose. `public_surface.txt` lists them, one a line.

`python -m tests.unit.test_public_surface` rewrites it. A line that goes needs its upgrade step in
CHANGELOG.md.
"""

import inspect
from pathlib import Path

import click

from ftjobs import api, components, loop
from ftjobs.cli import ftjobs
from ftjobs.model.client_messages import Hit, RunStatus
from ftjobs.model.config import RunConfig
from ftjobs.model.notifications import Notification
from ftjobs.report.model import Report
from ftjobs.simulate.prediction import Prediction

LISTED = Path(__file__).with_name("public_surface.txt")


def of_command(command, path):
    yield f"command {path}"
    for parameter in command.params:
        for name in parameter.opts:
            yield f"command {path} {name}"
        if isinstance(parameter.type, click.Choice):
            yield from (f"command {path} {name}={choice}" for choice in parameter.type.choices)
    for name, child in getattr(command, "commands", {}).items():
        yield from of_command(child, f"{path} {name}")


def of_schema(node, path, definitions):
    if "$ref" in node:
        node = definitions[node["$ref"].rpartition("/")[2]]
    yield from (f"{path}={value}" for value in node.get("enum", []))
    for name, child in node.get("properties", {}).items():
        yield f"{path}.{name}"
        yield from of_schema(child, f"{path}.{name}", definitions)
    for child in (*node.get("anyOf", []), node.get("items"), node.get("additionalProperties")):
        if isinstance(child, dict):
            yield from of_schema(child, path, definitions)


def of_model(model, name):
    schema = model.model_json_schema(mode="serialization")
    return of_schema(schema, name, schema.get("$defs", {}))


def of_function(function, path):
    yield f"python {path}"
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        by_place = parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        passed = f"argument {place}" if by_place else parameter.kind.description
        yield f"python {path}({parameter.name}{default}) as {passed}"


def of_python(owner, path, names):
    for name in names:
        value = getattr(owner, name)
        if inspect.isfunction(value):
            yield from of_function(value, f"{path}.{name}")
            continue
        yield f"python {path}.{name}"
        if inspect.isclass(value):
            own = [n for n in vars(value) if n[0] != "_" or n in ("__enter__", "__exit__")]
            own += ["__init__"] if value in (api.Run, loop.Loop) else []
            yield from of_python(value, f"{path}.{name}", own)


def offered():
    functions = [name for name, value in vars(components).items() if inspect.isfunction(value)]
    return {
        *of_command(ftjobs, "ftjobs"),
        *of_model(RunConfig, "job file "),
        *of_model(RunStatus, "status "),
        *of_model(Report, "report "),
        *of_model(Prediction, "simulate "),
        *of_model(api.Checks, "check "),
        *of_model(Hit, "hit "),
        *of_model(Notification, "notification "),
        *of_python(api, "api", api.__all__),
        *of_python(loop, "loop", loop.__all__),
        *of_python(components, "components", functions),
    }


def test_the_public_names_are_the_listed_ones():
    assert offered() == set(LISTED.read_text().splitlines()), f"see {__name__}"


if __name__ == "__main__":
    LISTED.write_text("".join(f"{line}\n" for line in sorted(offered())))
