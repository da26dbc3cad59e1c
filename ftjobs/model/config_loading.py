"""Flags over `--set` over the job file over the defaults, into one validated RunConfig."""

import difflib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from ftjobs.model.config import FIXED_RECOVERY_KEYS, Changes, RunConfig
from ftjobs.model.errors import UsageError
from ftjobs.model.yaml_text import MAX_DEPTH, KeyPath, is_typed, parse_yaml

MAX_FILE_BYTES = 256 << 10
_MAX_ERRORS_SHOWN = 10
_CONTINUE = "stop it, and give the key to `ftjobs continue`"


@dataclass
class _Layer:
    source: str
    values: dict[str, Any]
    base_dir: Path


def load_config(
    file: Path | None = None,
    settings: Sequence[str] = (),
    flags: Mapping[str, Any] | None = None,
    defaults: Mapping[str, Any] | None = None,
) -> RunConfig:
    """`settings` are `KEY=VALUE` texts. `flags` nests like a job file; None means not given."""
    cwd = Path.cwd()
    layers = [_Layer("", dict(defaults or {}), cwd)]
    if (address := os.environ.get("TORCHFT_LIGHTHOUSE")) and "lighthouse" not in layers[0].values:
        layers.append(_Layer("TORCHFT_LIGHTHOUSE", {"lighthouse": {"address": address}}, cwd))
    if file is not None:
        layers.append(_Layer(str(file), _read_job_file(file), file.absolute().parent))
    layers += [_Layer("--set", _parse_setting(setting), cwd) for setting in settings]
    layers.append(_Layer("", _without_none(flags or {}), cwd))
    return _with_absolute_paths(_validated(layers), layers, file.absolute().parent if file else cwd)


def load_changes(settings: Sequence[str], sections: Mapping[str, Any]) -> Changes:
    """What `ftjobs set` was given, as `KEY=VALUE` texts or nested like a job file, once checked."""
    given = [*map(_parse_setting, settings), dict(sections)]
    changed = _validated([_Layer("", each, Path()) for each in given])
    values: dict[str, Any] = {}
    for each in given:
        values = merge(values, each)
    changes: Changes = {}
    for name, keys in values.items():
        if name not in ("recovery", "notify"):
            advice = "see `ftjobs scale`" if name == "replica_count" else _CONTINUE
            raise UsageError(f"{name}: it cannot change while the run lives; {advice}")
        for key in keys or type(getattr(changed, name)).model_fields:
            if name == "recovery" and key in FIXED_RECOVERY_KEYS:
                raise UsageError(f"{name}.{key}: it cannot change while the run lives; {_CONTINUE}")
            changes.setdefault(name, {})[key] = getattr(getattr(changed, name), key)
    if not changes:
        raise UsageError("name a key to change, such as recovery.hang_timeout_secs=900")
    return changes


def _validated(layers: list[_Layer]) -> RunConfig:
    values: dict[str, Any] = {}
    for layer in layers:
        if layer.values.get("script") or layer.values.get("module"):
            values.pop("script", None)
            values.pop("module", None)
        values = merge(values, layer.values)
    try:
        return RunConfig.model_validate(_without_empty_sections(values))
    except ValidationError as error:
        problems = [_explain(problem, layers) for problem in error.errors()[:_MAX_ERRORS_SHOWN]]
        raise UsageError("\n".join(problems)) from None


def merge(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in over.items():
        both_nest = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = merge(merged[key], value) if both_nest else value
    return merged


def _read_job_file(file: Path) -> dict[str, Any]:
    try:
        with file.open("rb") as stream:
            content = stream.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"{file}: {error.strerror}") from None
    if len(content) > MAX_FILE_BYTES:
        raise UsageError(f"{file}: a job file can hold at most {MAX_FILE_BYTES >> 10} KiB")
    values = parse_yaml(content, str(file))
    if not isinstance(values, dict):  # an empty file would quietly start the bundled trainer
        raise UsageError(f"{file}: expected lines of `key: value`")
    return values


def _parse_setting(setting: str) -> dict[str, Any]:
    key, equals, text = setting.partition("=")
    path = tuple(key.strip().split("."))
    if not equals or not all(path) or len(path) > MAX_DEPTH:
        raise UsageError(f"--set {key[:80]}: expected KEY=VALUE, such as recovery.assist=false")
    is_variable = path[0] == "env" and len(path) > 1
    is_yaml = is_typed(path) or text == "null" or text.startswith(("[", "{"))
    value = parse_yaml(text, f"--set {key}", path) if is_yaml and not is_variable else text
    for part in reversed(path[1:]):
        value = {part: value}
    return {path[0]: value}


def _without_none(values: Mapping[str, Any]) -> dict[str, Any]:
    nested = {k: _without_none(v) if isinstance(v, dict) else v for k, v in values.items()}
    return {key: value for key, value in nested.items() if value is not None and value != {}}


def _without_empty_sections(
    values: dict[str, Any], model: type[BaseModel] = RunConfig
) -> dict[str, Any]:
    """`env:` with its lines commented out means no variables."""
    kept = {}
    for key, value in values.items():
        default = model.model_fields[key].default if key in model.model_fields else None
        if isinstance(default, BaseModel) and isinstance(value, dict):
            kept[key] = _without_empty_sections(value, type(default))
        elif value is not None or not isinstance(default, BaseModel | dict | list):
            kept[key] = value
    return kept


def _with_absolute_paths(config: RunConfig, layers: list[_Layer], default_dir: Path) -> RunConfig:
    """A path is relative to where it was written. A script is first sought in the workspace."""

    def written_in(*key: str) -> Path:
        layer = _origin(key, layers)
        return layer.base_dir if layer else default_dir

    def absolute(path: str, *key: str) -> str:
        return os.path.abspath(written_in(*key) / os.path.expanduser(path))

    # A remote platform's paths are in its image, apart from the code that a snapshot ships.
    state_dir = config.recovery.state_dir
    for key, path in (("checkpoint_dir", config.checkpoint_dir), ("recovery.state_dir", state_dir)):
        if config.platform.remote and not os.path.isabs(path or "/"):
            raise UsageError(f"{key}: give an absolute path, on the claim or another volume")
    if config.platform.remote and not config.snapshot:
        return config
    workspace = Path(absolute(config.workspace_dir or ".", "workspace_dir"))
    update: dict[str, Any] = {"workspace_dir": str(workspace)}
    if config.script:
        script = os.path.expanduser(config.script)
        places = [written_in("script"), workspace]
        if config.workspace_dir:
            places.reverse()
        if found := [place / script for place in places if os.path.exists(place / script)]:
            update["script"] = os.path.abspath(found[0])
    if config.platform.remote:
        return config.model_copy(update=update)
    if config.python and os.sep in config.python:
        update["python"] = absolute(config.python, "python")
    if config.checkpoint_dir:
        update["checkpoint_dir"] = absolute(config.checkpoint_dir, "checkpoint_dir")
    if state_dir:
        state_dir = absolute(state_dir, "recovery", "state_dir")
        config = config.with_changes({"recovery": {"state_dir": state_dir}})
    slurm = config.slurm.model_dump()
    for section, options in slurm.items():
        # With `chdir`, Slurm takes the other two from there.
        keys = {"chdir", "--chdir"} & set(options) or {"output", "--output", "error", "--error"}
        for key in keys & set(options) if section != "srun" else ():
            options[key] = absolute(options[key], "slurm", section, key)
    return config.model_copy(update=update | {"slurm": config.slurm.model_copy(update=slurm)})


def _origin(path: KeyPath, layers: list[_Layer]) -> _Layer | None:
    for layer in reversed(layers):
        value: Any = layer.values
        for key in path:
            if isinstance(value, dict):
                value = value.get(key, ...)
        if value is not ...:
            return layer
    return None


def _explain(problem: ErrorDetails, layers: list[_Layer]) -> str:
    """Never quotes the value: it can be a secret."""
    path = tuple(str(part) for part in problem["loc"] if part != "[key]")
    message = problem["msg"].removeprefix("Value error, ").replace("Input should", "should")
    if not path:  # a rule across keys names its key first
        key, _, message = message.partition(": ")
        path = (key,)
    elif problem["type"] == "extra_forbidden":
        message = f"unknown key; {_suggest(path)}"
    elif problem["type"] in ("model_type", "dict_type"):
        message = "should be a mapping, with indented `key: value` lines"
    elif problem["type"] == "list_type":
        message = "should be a list, such as [a, b]"
    elif problem["type"] == "string_type":
        message = "should be text; put it in quotes"
    layer = _origin(path, layers)
    source = f"{layer.source}: " if layer and layer.source else ""
    return f"{source}{'.'.join(path)}: {message}"


def _suggest(path: KeyPath) -> str:
    known = _all_keys(RunConfig)
    typed = path[-1].lower().replace("-", "_")
    siblings = [key[-1] for key in known if key[:-1] == path[:-1]]
    if close := difflib.get_close_matches(typed, siblings, n=1, cutoff=0.8):
        return f"did you mean {close[0]}?"
    if elsewhere := [key for key in known if key[-1] == typed]:
        return f"did you mean {'.'.join(elsewhere[0])}?"
    if close := difflib.get_close_matches(typed, siblings, n=1):
        return f"did you mean {close[0]}?"
    return f"the keys here are {', '.join(siblings)}"


def _all_keys(model: type[BaseModel]) -> list[KeyPath]:
    keys: list[KeyPath] = []
    for name, field in model.model_fields.items():
        keys.append((name,))
        if isinstance(field.default, BaseModel):
            keys += [(name, *inner) for inner in _all_keys(type(field.default))]
    return keys
