"""What a release offered must stay. `public_surface.txt` lists it, one promise a line.

Lines are only ever added. `python -m tests.unit.test_public_surface` adds what is new.
"""

import importlib.util
import inspect
from pathlib import Path

import click

from ftjobs import api, components
from ftjobs.cli import ftjobs
from ftjobs.model.client_messages import Hit, RunStatus
from ftjobs.model.config import RunConfig
from ftjobs.model.notifications import Notification
from ftjobs.report.model import Report
from ftjobs.simulate.prediction import Prediction

PROMISED = Path(__file__).with_name("public_surface.txt")
# Queued jobs, and pods with an older image, are started by these names.
ENTRY_POINTS = [
    "ftjobs.__main__",
    "ftjobs.agent.__main__",
    "ftjobs.runner.__main__",
    "ftjobs.doctor.probe_node",
    "ftjobs.examples.torchtitan_recipe",
    "ftjobs.schedulers.kubernetes.bridge",
    "ftjobs.schedulers.kubernetes.runner_pod",
]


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
            own += ["__init__"] if value is api.Run else []
            yield from of_python(value, f"{path}.{name}", own)


def offered():
    functions = [name for name, value in vars(components).items() if inspect.isfunction(value)]
    return {
        *of_command(ftjobs, "ftjobs"),
        *of_model(RunConfig, "job file "),
        *of_model(RunStatus, "status "),
        *of_model(Report, "report "),
        *of_model(Prediction, "simulate "),
        *of_model(Hit, "hit "),
        *of_model(Notification, "notification "),
        *of_python(api, "api", api.__all__),
        *of_python(components, "components", functions),
        *(f"module {name}" for name in ENTRY_POINTS if importlib.util.find_spec(name)),
    }


def test_nothing_that_was_promised_is_lost():
    assert sorted(set(PROMISED.read_text().splitlines()) - offered()) == []


def test_nothing_becomes_public_unnoticed():
    new = sorted(offered() - set(PROMISED.read_text().splitlines()))
    assert new == [], f"if it is meant to stay for ever, run `python -m {__name__}`"


if __name__ == "__main__":
    lines = offered().union(PROMISED.read_text().splitlines())
    PROMISED.write_text("".join(f"{line}\n" for line in sorted(lines)))
