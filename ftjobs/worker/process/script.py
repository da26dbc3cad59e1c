"""Turns this process into the user's program, as `python script.py` or `python -m` would."""

import faulthandler
import importlib.machinery
import json
import os
import runpy
import sys
from collections.abc import Iterable
from types import TracebackType
from typing import Any, NoReturn

from ftjobs import PROTOCOL
from ftjobs.model import worker_messages as messages
from ftjobs.worker.agent_link import AgentLink
from ftjobs.worker.process import attach, processes, warm_start
from ftjobs.worker.process.code import Code, files_behind

_TASK_VARIABLE = "FTJOBS_WORKER_TASK"


def start(task: dict[str, Any], preloaded: warm_start.Preloaded) -> NoReturn:
    os.environ.update(task.pop("env"))
    code = Code(**task["code"])
    os.chdir(code.cwd)
    if code.snapshot and (searched := os.environ.get("PYTHONPATH")):
        entries = searched.split(os.pathsep)
        os.environ["PYTHONPATH"] = os.pathsep.join(map(code.frozen, entries))
    link = AgentLink(task["socket"], task["rank"])
    if task["kind"] != "module":
        is_on_path = task["kind"] == "program" and os.sep not in task["target"]
        task["target"] = task["target"] if is_on_path else code.frozen(task["target"])
        _report_code(task, link, [os.path.abspath(task["target"])])
    if task["kind"] == "program":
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
    faulthandler.register(processes.DUMP_STACKS)
    processes.set_title(task["title"])
    code = Code(**task["code"])
    sys.path[:] = code.search_path(sys.path)
    pid = os.getpid()
    at_the_end = attach.when_imported(
        link,
        messages.HookSettings(**task["hooks"]),
        on_manager=lambda: _report_code(task, link, code.loaded_files()),
    )
    sys.argv[:] = [task["target"], *task["args"]]
    sys.excepthook = _show_only_the_scripts_frames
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
            exec(loader.source_to_code(loader.get_data(path), path), main)
    except BaseException as error:
        if not isinstance(error, SystemExit) or error.code:
            _report_code(task, link, [*files_behind(error), *code.loaded_files()])
            link.send(messages.Failing())
        raise
    finally:
        for action in at_the_end if os.getpid() == pid else ():  # a fork of it can come here too
            action()
    sys.exit(0)


def _report_code(task: dict[str, Any], link: AgentLink, paths: Iterable[str]) -> None:
    if task["rank"] == 0 and (files := Code(**task["code"]).digests(paths)):
        link.send(messages.UsesCode(files))


def _show_only_the_scripts_frames(
    kind: type[BaseException], error: BaseException, traceback: TracebackType | None
) -> None:
    frames = traceback
    while frames and frames.tb_frame.f_code is not _run.__code__:
        frames = frames.tb_next
    traceback = frames.tb_next if frames else traceback
    sys.__excepthook__(kind, error.with_traceback(traceback), traceback)
