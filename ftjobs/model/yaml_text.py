"""YAML to plain data, with scalars left as the text that was typed.

YAML's own guesses turn `12:00:00` into 43200, `1.10` into 1.1 and `no` into False. The model
knows each key's type, so it converts. Only what goes to Kubernetes unchecked needs YAML's types.
"""

from typing import Any

import yaml

from ftjobs.model.errors import UsageError

MAX_VALUES = 20_000
MAX_DEPTH = 32

KeyPath = tuple[str, ...]

_TYPED_KEYS = {
    ("kubernetes", key) for key in ("pod_patch", "group_pod_patch", "tolerations", "volumes")
}
_TAG = "tag:yaml.org,2002:"


def parse_yaml(text: str | bytes, source: str, under: KeyPath = ()) -> Any:
    try:
        root = yaml.compose(text, Loader=_ShallowLoader)
    except yaml.MarkedYAMLError as error:
        # Not str(error): it quotes the line, which can hold a secret.
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "; indent with spaces" if "'\\t'" in (error.problem or "") else ""
        raise UsageError(f"{source}{line}: not valid YAML: {error.problem}{hint}") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise UsageError(f"{source}: not UTF-8 text that YAML allows: {error}") from None
    except RecursionError:
        raise UsageError(f"{source}: nested more than {MAX_DEPTH} deep") from None
    return None if root is None else _Converter(source).convert(root, under, 0)


class _ShallowLoader(yaml.SafeLoader):
    """PyYAML would take seconds to reach Python's own limit."""

    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH + 1:
            raise RecursionError
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node


def is_typed(path: KeyPath) -> bool:
    return path[:2] in _TYPED_KEYS


class _Converter:
    def __init__(self, source: str) -> None:
        self._source = source
        self._values = 0

    def convert(self, node: yaml.Node, path: KeyPath, depth: int) -> Any:
        self._values += 1
        if self._values > MAX_VALUES:
            raise self._error(node, f"more than {MAX_VALUES} values once aliases are expanded")
        if depth > MAX_DEPTH:
            raise self._error(node, f"nested more than {MAX_DEPTH} deep")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, path, depth + 1)
        if isinstance(node, yaml.SequenceNode):
            return [self.convert(item, path, depth + 1) for item in node.value]
        return self._scalar(node, path)

    def _mapping(self, node: yaml.MappingNode, path: KeyPath, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self._error(key, "a key must be text; quote values that start with {")
            if key.tag == _TAG + "merge":
                bases = self.convert(value, path, depth)
                for base in bases if isinstance(bases, list) else [bases]:
                    if not isinstance(base, dict):
                        raise self._error(key, "<< needs a mapping")
                    merged = base | merged
            elif key.value in own:
                name = ".".join((*path, key.value))
                raise self._error(key, f"{name}: the key is repeated; keep one of them")
            else:
                own[key.value] = self.convert(value, (*path, key.value), depth)
        return merged | own

    def _scalar(self, node: yaml.Node, path: KeyPath) -> Any:
        kind = node.tag.removeprefix(_TAG)
        if kind == "null":
            return node.value if path[:1] == ("env",) and len(path) == 2 else None
        if is_typed(path) and kind in ("int", "float", "bool"):
            try:
                return yaml.SafeLoader("").construct_object(node)
            except (ValueError, KeyError, IndexError):
                raise self._error(node, f"{'.'.join(path)}: not a valid {kind}") from None
        return node.value

    def _error(self, node: yaml.Node, message: str) -> UsageError:
        return UsageError(f"{self._source}, line {node.start_mark.line + 1}: {message}")
