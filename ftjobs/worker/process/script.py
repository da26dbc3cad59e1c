"""Turns this process into the user's program, as `python script.py` or `python -m` would."""

import contextlib
import faulthandler
import hashlib
import importlib.machinery
import io
import json
import os
import runpy
import sys
import traceback
from functools import partial
from types import TracebackType
from typing import Any, NoReturn

from ftjobs import PROTOCOL
from ftjobs.model import worker_messages as messages
from ftjobs.worker.agent_link import AgentLink
from ftjobs.worker.process import attach, processes, warm_start
from ftjobs.worker.process.code import Code
from ftjobs.worker.process.frozen_sources import FrozenSources

_TASK_VARIABLE = "FTJOBS_WORKER_TASK"
_DIGESTED_BYTES = 1 << 22


def start(task: dict[str, Any], preloaded: warm_start.Preloaded) -> NoReturn:
    os.environ.update(task.pop("env"))
    code = Code(**task["code"])
    os.chdir(code.cwd)
    if code.snapshot and (searched := os.environ.get("PYTHONPATH")):
        entries = searched.split(os.pathsep)
        os.environ["PYTHONPATH"] = os.pathsep.join(map(code.in_snapshot, entries))
    link = AgentLink(task["socket"], task["rank"])
    if task["kind"] != "module":
        is_on_path = task["kind"] == "program" and os.sep not in task["target"]
        task["target"] = task["target"] if is_on_path else code.in_snapshot(task["target"])
    if task["kind"] == "program":
        if task["rank"] == 0:
            _report_program(os.path.abspath(task["target"]), code, link)
        _exec([task["target"], *task["args"]])
    if not (task["warm"] and preloaded.fits(code, task["args"], link.warn)):
        os.environ[_TASK_VARIABLE] = json.dumps(task)
        _exec([*processes.interpreter_command(__name__, "start_cold"), task["title"]])
    warm_start.refresh_after_fork(link.warn)
    _run(task, link)


def start_cold() -> NoReturn:
    task = json.loads(os.environ.pop(_TASK_VARIABLE))
    if task.get("protocol") != PROTOCOL:
        sys.exit("ftjobs was upgraded under this run; `ftjobs stop` it, and `ftjobs continue` it")
    _run(task, AgentLink(task["socket"], task["rank"]))


def _exec(argv: list[str]) -> NoReturn:
    try:
        os.execvp(argv[0], argv)
    except OSError as error:
        sys.exit(f"cannot run {argv[0]}: {error.strerror}")


def _run(task: dict[str, Any], link: AgentLink) -> NoReturn:
    # faulthandler needs no GIL, so it shows a crash or a deadlock that Python cannot.
    faulthandler.enable()
    faulthandler.register(processes.DUMP_MAIN_STACK, all_threads=False)
    faulthandler.register(processes.DUMP_ALL_STACKS)
    processes.set_title(task["title"])
    code = Code(**task["code"])
    sys.path[:] = code.search_path(sys.path)
    if frozen := code.frozen_sources(task["target"] if task["kind"] == "script" else None):
        frozen.install()
    pid = os.getpid()
    at_the_end = attach.when_imported(
        link,
        messages.HookSettings(**task["hooks"]),
        on_manager=frozen.end_generation if frozen else lambda: None,
    )
    sys.argv[:] = [task["target"], *task["args"]]
    sys.excepthook = partial(_show_only_the_scripts_frames, frozen)
    # The existing module, because multiprocessing has already aliased it as __mp_main__.
    main = vars(sys.modules["__main__"])
    for name in [name for name in main if not name.startswith("__")]:
        del main[name]
    try:
        if task["kind"] == "module":
            runpy._run_module_as_main(task["target"])  # type: ignore[attr-defined]
        else:
            path = os.path.abspath(task["target"])
            loader = importlib.machinery.SourceFileLoader("__main__", path)
            main.update(__file__=path, __cached__=None, __loader__=loader)
            with io.open_code(path) as file:
                text = file.read()
            exec(loader.source_to_code(text, path), main)
    except BaseException as error:
        if not isinstance(error, SystemExit) or error.code:
            link.send(messages.Failing(has_traceback=not isinstance(error, SystemExit)))
        raise
    finally:
        for action in at_the_end if os.getpid() == pid else ():  # a fork of it can come here too
            action()
    sys.exit(0)


def _report_program(path: str, code: Code, link: AgentLink) -> None:
    """Only a snapshot can freeze a program, so the runner watches for a change."""
    if not (code.snapshot and path.startswith(os.path.join(code.snapshot, ""))):
        name = os.fsencode(path.removeprefix(os.path.join(code.workspace, "")))
        with contextlib.suppress(OSError), open(path, "rb") as file:
            digest = hashlib.sha256(file.read(_DIGESTED_BYTES)).hexdigest()[:12]
            link.send(messages.UsesCode({name.decode(errors="replace"): digest}))


def _show_only_the_scripts_frames(
    frozen: FrozenSources | None,
    kind: type[BaseException],
    error: BaseException,
    all_frames: TracebackType | None,
) -> None:
    frames = all_frames
    while frames and frames.tb_frame.f_code is not _run.__code__:
        frames = frames.tb_next
    frames = frames.tb_next if frames else all_frames
    # Python's own hook has better hints, but it takes its lines from the disk.
    show = traceback.print_exception if frozen and frozen.is_outdated() else sys.__excepthook__
    show(kind, error.with_traceback(frames), frames)
