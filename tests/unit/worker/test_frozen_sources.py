"""Real workers with no torch, started as the fork server starts them."""

import json
import os
import socket
import subprocess
import sys
from dataclasses import asdict

import pytest

from ftjobs import PROTOCOL
from ftjobs.agent.placement import Placement
from ftjobs.history import sources
from ftjobs.history.run_dir import RunDir
from ftjobs.jobs import preflight
from ftjobs.model.agent_messages import Assignment
from ftjobs.model.config import RunConfig

# The fork server without the fork. `sys.make_manager` stands in for a torchft Manager.
SERVER = """
import json, sys
from ftjobs.worker.process import attach, script, warm_start
from ftjobs.worker.process.code import Code
sys.path[:] = filter(None, sys.path)
task, preload, code = json.loads(sys.argv[1])
preloaded = warm_start.Preloaded(preload, Code(**code), None)
def when_imported(link, settings, on_manager):
    sys.make_manager = on_manager
    return []
attach.when_imported = when_imported
script.start(task, preloaded)
"""


class Job:
    def __init__(self, directory, agent):
        self.path, self.agent = directory / "my work", agent
        self.run = RunDir(self.path / "runs" / "run")
        self.settings = {"script": "train.py", "workspace_dir": str(self.path)}

    def write(self, files):
        for name, text in files.items():
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).write_text(text)

    def seed(self, number=0):
        preflight.seed_sources(self.run, RunConfig(**self.settings), number)

    def attempt(self, number=0, preload=(), standalone=False, code=0, **env):
        """Returns the words that it prints."""
        place = Placement(self.run, RunConfig(**self.settings), 0, 0, 0, standalone, states=[""])
        task = {
            **asdict(place.command(1)),
            "protocol": PROTOCOL,
            "rank": 0,
            "env": {},
            "socket": self.agent.getsockname().decode()[1:],
            "code": asdict(place.code(number)),
            "title": "worker",
            "warm": True,
            "hooks": asdict(place.hook_settings(Assignment(attempt=0, replica_count=1))),
        }
        command = [sys.executable, "-c", SERVER, json.dumps([task, preload, asdict(place.code())])]
        self.result = subprocess.run(
            command, cwd=self.path, env=os.environ | env, capture_output=True, text=True
        )
        assert self.result.returncode == code, self.result.stderr
        return self.result.stdout.split()


@pytest.fixture
def job(tmp_path):
    with socket.socket(socket.AF_UNIX) as agent:
        agent.bind(f"\0ftjobs-test-{os.urandom(8).hex()}")
        agent.listen()
        agent.setblocking(False)
        yield Job(tmp_path, agent)


def says(*names, word):
    return dict.fromkeys(names, f"print({word!r})\n")


@pytest.mark.parametrize("seeded", [False, True])
@pytest.mark.parametrize("main", [{"script": "train.py"}, {"script": None, "module": "train"}])
def test_an_edit_counts_only_under_a_new_number(job, main, seeded):
    job.settings |= main
    job.write({"train.py": "import lib.a; print('old')", **says("lib/a.py", word="old")})
    job.seed() if seeded else job.attempt()
    job.write({"train.py": "import lib.a; print('newer')", **says("lib/a.py", word="newer")})
    assert job.attempt() == ["old", "old"]
    assert "lib/a.py has changed" in job.result.stderr
    assert job.attempt(1) == ["newer", "newer"] and not job.result.stderr
    assert job.attempt() == ["old", "old"]
    assert job.attempt(standalone=True) == ["newer", "newer"]


def test_paths_are_the_real_ones_and_source_lines_are_the_frozen_ones(job):
    script = (
        "import inspect, part\n"
        "print(__file__ == inspect.getfile(lambda: 0), part.__file__ == inspect.getfile(part.f))\n"
        "print(open(part.__file__.replace('part.py', 'data')).read(), open('data').read())\n"
        "print(inspect.getsource(part.Old))\n"
        "part.f()\n"
    )
    job.write({"train.py": script, "part.py": "class Old: pass\ndef f():\n    return 1 / 0"})
    job.seed()
    job.write({"train.py": "#\n" * 9, "part.py": "#\n" * 9, "data": "new"})
    assert job.attempt(code=1) == ["True", "True", "new", "new", "class", "Old:", "pass"]
    assert "    part.f()\n" in job.result.stderr and "    return 1 / 0\n" in job.result.stderr


def test_what_is_deleted_or_renamed_still_loads(job):
    names = ["one.py", "package/__init__.py", "package/two.py", "space/three.py", "grown.py"]
    job.write({"train.py": "import one, package.two, space.three, grown", **says(*names, word="a")})
    job.seed()
    for name in ("train.py", *names):
        (job.path / name).unlink()
    (job.path / "space").rmdir()
    job.write(says("grown/__init__.py", word="newer"))
    assert job.attempt() == ["a"] * 5


def test_a_deleted_module_hides_none_that_is_earlier_on_the_path(job):
    job.write({"train.py": "import a", **says("a.py", word="first"), **says("src/a.py", word="no")})
    job.seed()
    (job.path / "src" / "a.py").unlink()
    assert job.attempt(PYTHONPATH="src") == ["first"]


def test_whose_files_are_frozen(job):
    script = """
import importlib.util as util, runpy, sys
sys.path += ["../elsewhere", "env/site-packages"]
import on_path, installed
for name, path in {"editable": "../far/editable.py", "a": "conf/b.py", "c": ".cache/d.py"}.items():
    spec = util.spec_from_file_location(name, path)
    spec.loader.exec_module(util.module_from_spec(spec))
runpy.run_path("conf/e.py")
"""
    names = ["../elsewhere/on_path.py", "env/site-packages/installed.py", "../far/editable.py"]
    names += ["conf/b.py", ".cache/d.py", "conf/e.py"]
    job.settings["script"] = "../apart/train.py"
    job.write({"../apart/train.py": script, **says(*names, word="old")})
    job.attempt()
    job.write(says("../apart/train.py", *names, word="newer"))
    assert job.attempt() == ["old", "newer", "old", "old", "newer", "old"]


def test_a_file_is_generated_only_if_it_is_written_before_the_manager_is_made(job):
    script = """
import os, pathlib, sys, time
pathlib.Path("early.py").write_text("print('made')")
pathlib.Path("saved" + ".py").write_text("print('edited')")
sys.make_manager()
made_at = time.time()
while os.stat("late.py").st_ctime <= made_at:
    pathlib.Path("late.py").write_text("print('edited')")
import early, saved, late
"""
    job.write({"train.py": script, **says("early.py", "saved.py", "late.py", word="old")})
    job.seed()
    assert job.attempt() == ["made", "old", "old"]


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
@pytest.mark.parametrize("main", [{"script": "train.py"}, {"script": None, "module": "train"}])
def test_a_spawned_child_runs_what_its_parent_does(job, main, method):
    script = f"""
import multiprocessing, pathlib, part
def child():
    import late
    print("child")
if __name__ == "__main__":
    for name in ("train.py", "part.py"):
        pathlib.Path(name).write_text("print('edited')")
    process = multiprocessing.get_context("{method}").Process(target=child)
    process.start()
    process.join()
"""
    job.settings |= main
    job.write({"train.py": script, **says("part.py", "late.py", word="old")})
    job.seed()
    job.write(says("late.py", word="newer"))
    assert sorted(job.attempt()) == ["child", "old", "old", "old"]


def test_a_preloaded_module_is_frozen_and_new_code_starts_cold_only_if_it_differs(job):
    script = "import sys; print('part' in sys.modules); import part; print(part.VERSION)"
    job.write({"train.py": script, "part.py": "VERSION = 1"})
    job.seed()
    job.seed(1)
    job.write({"part.py": "VERSION = 22"})
    seen = [job.attempt(number, preload=["part"]) for number in range(3)]
    assert seen == [["True", "1"], ["True", "1"], ["False", "22"]]


def test_new_code_reaches_a_preloaded_extension_that_is_rebuilt(job):
    # The module stands in for an extension that is rebuilt once the fork server has loaded it.
    loader = """
import pathlib, sys, types
sys.modules["built"] = types.ModuleType("built")
sys.modules["built"].__file__ = file = __file__.replace("part.py", "built.so")
pathlib.Path(file).touch()
"""
    job.write({"train.py": "import sys; print('part' in sys.modules)", "part.py": loader})
    assert [job.attempt(number, preload=["part"]) for number in (0, 1)] == [["True"], ["False"]]


def test_a_program_cannot_be_frozen_so_each_attempt_reports_it(job):
    job.settings |= {"script": "./run.sh", "no_python": True}
    reports = []
    for word in ("old", "new"):
        job.write({"run.sh": f"#!/bin/sh\necho {word}"})
        (job.path / "run.sh").chmod(0o755)
        assert job.attempt() == [word]
        with job.agent.accept()[0] as link:
            reports.append(link.recv(1000))
    assert b'"run.sh"' in reports[0] and reports[0] != reports[1]


def test_a_run_that_cannot_keep_copies_uses_the_files(job):
    job.write({"train.py": "import part", "runs/run/sources": "", **says("part.py", word="a")})
    job.seed()
    assert job.attempt() == ["a"]


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_the_first_copy_wins(tmp_path, monkeypatch, has_hard_links):
    file, copies, link = tmp_path / "a.py", tmp_path / "copies", os.link

    def link_after_another_writer(draft, copy):
        copy.write_text("first")
        link(draft, copy if has_hard_links else "/no/where")

    file.write_text("second")
    monkeypatch.setattr(os, "link", link_after_another_writer)
    assert sources.read(copies, str(file)) == b"first"
    assert [path.name for path in copies.rglob("*") if path.is_file()] == ["a.py"]


def test_seeding_takes_only_code_and_gives_up_on_a_large_workspace(job, monkeypatch):
    left_out = ["runs/old/a.py", ".git/a.py", "env/a.py", "env/pyvenv.cfg", "notes.txt"]
    job.write(says("train.py", "lib/deep/a.py", *left_out, word="a"))
    os.mkfifo(job.path / "pipe.py")
    (job.path / "loop").symlink_to(".")

    def seeded(number):
        job.seed(number)
        root = sources.copy_of(job.run.sources(number), str(job.path))
        return sorted(str(path.relative_to(root)) for path in root.rglob("*") if path.is_file())

    assert seeded(0) == ["lib/deep/a.py", "train.py"]
    monkeypatch.setattr(sources, "_SEED_SECS", 0)
    assert seeded(1) == ["train.py"]
