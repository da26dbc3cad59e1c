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
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset

# A loop this long is meant to be stopped from outside.
_ENDLESS = 10**7
_PASS_THROUGH = {"enumerate", "tqdm", "track"}
_EXITS = {"exit", "_exit", "quit", "SystemExit", "StopIteration"}
_NOT_THE_SCRIPT = ("ftjobs.worker", "torch", "torchft", "runpy", "contextlib")
_PART_OF_TORCHTITAN = "ftjobs.worker.adapter.titan."


class CountedLoop(NamedTuple):
    where: str
    # Equal for two processes that have as many turns of the same loop before them.
    signature: int


def is_the_scripts(frame: FrameType) -> bool:
    module = f"{frame.f_globals.get('__name__')}."
    is_a_library = module.startswith(tuple(f"{name}." for name in _NOT_THE_SCRIPT))
    return not is_a_library or module.startswith(_PART_OF_TORCHTITAN)


def scripts_frames() -> list[tuple[FrameType, int]]:
    """Those of the caller's stack, with their lines, the outermost first."""
    stack = reversed(list(traceback.walk_stack(inspect.currentframe())))
    return [(frame, line) for frame, line in stack if is_the_scripts(frame)]


def find_counted_loop(manager_made_at: list[tuple[CodeType, int]]) -> CountedLoop | None:
    """Looks at the loops around the caller that began after the Manager was made."""
    with contextlib.suppress(Exception):
        loops: list[tuple[ast.For | ast.While, FrameType]] = []
        for frame, line in scripts_frames():
            made_at = [each for code, each in manager_made_at if code is frame.f_code]
            for node in _statements_around(frame, line):
                is_a_loop = isinstance(node, ast.For | ast.While)
                if not loops and (not is_a_loop or any(_contains(node, n) for n in made_at)):
                    continue
                if _can_be_left(node, line) or (loops and _may_skip_earlier_turns(node)):
                    return None
                loops += [(node, frame)] * is_a_loop
        turns = [_turns(*each) for each in loops]
        if 1 < turns[0] < _ENDLESS and all(turns):
            loop, frame = loops[0]
            head = ast.unparse(loop.iter if isinstance(loop, ast.For) else loop.test)
            where = f"{os.path.basename(frame.f_code.co_filename)}:{loop.lineno}"
            return CountedLoop(where, zlib.crc32(f"{head} {turns}".encode()))
    return None


def _statements_around(frame: FrameType, line: int) -> list[Any]:
    """From the frame's function inwards."""
    found: list[Any] = []
    nodes: list[Any] = ast.parse("".join(linecache.getlines(frame.f_code.co_filename))).body
    while node := next((each for each in nodes if _contains(each, line)), None):
        found = [node] if isinstance(node, ast.FunctionDef) else [*found, node]
        nodes = list(ast.iter_child_nodes(node))
    return found


def _contains(node: Any, line: int) -> bool:
    return isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or 0)


def _may_skip_earlier_turns(around: Any) -> bool:
    """A plain flag cannot, and nor can `i % n == 0`."""
    if not isinstance(around, ast.If):
        return isinstance(around, ast.While)
    orders = ast.Lt | ast.LtE | ast.Gt | ast.GtE
    return any(isinstance(node, orders | ast.Call) for node in ast.walk(around.test))


def _can_be_left(around: Any, line: int) -> bool:
    """Or can skip the step. A function may well return once it has made its step."""
    is_a_loop = isinstance(around, ast.For | ast.While)
    for node in ast.walk(around):
        is_an_exit = isinstance(node, ast.Name | ast.Attribute) and _last_name(node) in _EXITS
        if is_an_exit or isinstance(node, ast.Break | ast.Yield):
            return True
        if isinstance(node, ast.Return | ast.Continue) and node.lineno < line:
            return True
        if isinstance(node, ast.Return) and is_a_loop:
            return True
    return False


def _turns(loop: ast.For | ast.While, frame: FrameType) -> int:
    """How many it makes from its beginning. It is 1 if it may resume, and 0 if it may never run."""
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
    if is_stateless or type(items) in (list, tuple, range):
        return len(items)
    return int(isinstance(items, DataLoader))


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
    return _last_name(call.func)


def _last_name(expression: ast.expr) -> str:
    return ast.unparse(expression).rpartition(".")[2]
