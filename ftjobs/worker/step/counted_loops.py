"""Reads the script's training loop from its source, and says if nothing but a count can end it.

In any doubt it is not such a loop.
"""

import ast
import contextlib
import inspect
import linecache
import os
import traceback
import zlib
from types import FrameType
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset

# A loop this long is meant to be stopped from outside.
_ENDLESS = 10**7
_PASS_THROUGH = {"enumerate", "tqdm", "track"}
_EXITS = {"exit", "quit"}
_NOT_THE_SCRIPT = ("ftjobs.worker", "torch", "torchft", "runpy", "contextlib")


class CountedLoop(NamedTuple):
    where: str
    # Equal for two processes that have as many turns of the same loop before them.
    signature: int


def is_the_scripts(frame: FrameType) -> bool:
    module = f"{frame.f_globals.get('__name__')}."
    return not module.startswith(tuple(f"{name}." for name in _NOT_THE_SCRIPT))


def find_counted_loop() -> CountedLoop | None:
    """Looks at the outermost loop around the caller."""
    with contextlib.suppress(Exception):
        for frame, line in reversed(list(traceback.walk_stack(inspect.currentframe()))):
            if is_the_scripts(frame) and (loop := _outermost_loop(frame, line)):
                if _can_be_left(loop, line) or not 1 < (turns := _turns(loop, frame)) < _ENDLESS:
                    return None
                head = ast.unparse(loop.iter if isinstance(loop, ast.For) else loop.test)
                where = f"{os.path.basename(frame.f_code.co_filename)}:{loop.lineno}"
                return CountedLoop(where, zlib.crc32(f"{head} {turns}".encode()))
    return None


def _outermost_loop(frame: FrameType, line: int) -> ast.For | ast.While | None:
    code, found = frame.f_code, None
    nodes: list[Any] = ast.parse("".join(linecache.getlines(code.co_filename))).body
    while node := next((each for each in nodes if _contains(each, line)), None):
        if isinstance(node, ast.FunctionDef):
            found = None  # a loop around its definition is not around this call
        elif isinstance(node, ast.For | ast.While):
            found = found or node
        nodes = list(ast.iter_child_nodes(node))
    return found


def _contains(node: Any, line: int) -> bool:
    return isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or 0)


def _can_be_left(loop: ast.For | ast.While, line: int) -> bool:
    """Or can skip the turns that were made before a restart."""
    for node in ast.walk(loop):
        if isinstance(node, ast.Break | ast.Return | ast.Raise | ast.Yield):
            return True
        if isinstance(node, ast.Call) and _name(node).lstrip("_") in _EXITS:
            return True
        if isinstance(node, ast.Continue) and node.lineno < line:
            return True
        # A condition around the step may stand for the `continue`.
        if isinstance(node, ast.If | ast.While) and node is not loop and _contains(node, line):
            return True
    return False


def _turns(loop: ast.For | ast.While, frame: FrameType) -> int:
    """How many it makes from its beginning, or 0 if that is not certain."""
    if isinstance(loop, ast.While):
        return _turns_of_while(loop, frame)
    source = loop.iter
    while isinstance(source, ast.Call) and _name(source) in _PASS_THROUGH:
        source = source.args[0]
    if isinstance(source, ast.Call) and _name(source) in ("range", "trange"):
        has_fixed_start = len(source.args) == 1 or isinstance(source.args[0], ast.Constant)
        return len(range(*(_value(each, frame) for each in source.args))) * has_fixed_start
    items = _value(source, frame)
    is_stateless = type(items) is DataLoader and _always_begins_again(items)
    return len(items) if is_stateless or type(items) in (list, tuple, range) else 0


def _turns_of_while(loop: ast.While, frame: FrameType) -> int:
    match loop.test:
        case ast.Compare(ast.Name(counter), [ast.Lt() | ast.LtE()], [bound]):
            nodes = list(ast.walk(loop))
            raised = [node.target for node in nodes if isinstance(node, ast.AugAssign)]
            names = (node for node in nodes if isinstance(node, ast.Name) and node.id == counter)
            if all(name in raised for name in names if isinstance(name.ctx, ast.Store)):
                return int(_value(bound, frame) - _value(loop.test.left, frame))
    return 0


def _always_begins_again(loader: Any) -> bool:
    samplers = filter(None, (loader.sampler, loader.batch_sampler))
    homes = {type(sampler).__module__.partition(".")[0] for sampler in samplers}
    return homes <= {"torch", "torchft"} and not isinstance(loader.dataset, IterableDataset)


def _value(expression: ast.expr, frame: FrameType) -> Any:
    """It calls nothing of the script's."""
    calls = (node for node in ast.walk(expression) if isinstance(node, ast.Call))
    if any(_name(call) not in ("len", "int") for call in calls):
        raise ValueError("not a plain expression")
    return eval(ast.unparse(expression), frame.f_globals, frame.f_locals)


def _name(call: ast.Call) -> str:
    return ast.unparse(call.func).rpartition(".")[2]
