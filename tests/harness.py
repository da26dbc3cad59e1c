"""Drives the real CLI at a site, and watches a run through its history and logs."""

import contextlib
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from ftjobs.control import fold
from ftjobs.control.state import RunState
from ftjobs.control.status import describe
from ftjobs.history.rank_logs import LogReader
from ftjobs.history.records import HistoryReader
from ftjobs.history.run_dir import RunDir, has_ended
from ftjobs.model import events as ev

ROOT = Path(__file__).parent.parent
SCRIPTS = ROOT / "tests" / "scripts"
TRAINER = SCRIPTS / "trainer.py"
(STORED_RUN,) = (ROOT / "tests" / "fixtures" / "format-1").glob("demo-*")
PATIENCE_SECS = float(os.environ.get("FTJOBS_TEST_PATIENCE_SECS", 120))

# Longer than a test may take, so that a test which needs this timeout to fire cannot pass.
NO_TIMEOUT = "--timeout-secs=3600"
NO_SAVES = "--set=recovery.checkpoints=false"

_ROUTINE = (ev.StepCommitted, ev.StateCompared, ev.HooksInstalled)


def wait_for(condition, what, timeout_secs=PATIENCE_SECS, poll_secs=0.1):
    """Returns the condition's first true value. `what` may be a function, for a late diagnosis."""
    deadline = time.monotonic() + timeout_secs
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out: {what() if callable(what) else what}"
        time.sleep(poll_secs)
    return value


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Commit(NamedTuple):
    step: int
    digest: str
    at: float


# No group gets ahead of the rank that runs this, however slow the test itself is.
_PASS_ON = """
import pathlib
chosen, draft = str(manager.current_step() + 10), pathlib.Path({directory!r}, "passed-on")
for name, text in [*((each, {code!r}) for each in {targets!r}), ("chosen", "STEP")]:
    draft.write_text(text.replace("STEP", chosen))
    draft.replace(draft.with_name(name))
"""


class Orders:
    """Python for one rank of a test script to run at its next step, or at its next start."""

    def __init__(self, site):
        self.directory = site.directory / "orders"
        self.directory.mkdir()
        self.flag = f"--orders={self.directory}"

    def give(self, target, code):
        (self.directory / "draft").write_text(code)
        (self.directory / "draft").replace(self.directory / target)

    def wait_taken(self, target):
        wait_for(lambda: not (self.directory / target).exists(), f"{target} to take its order")

    def give_for_one_step(self, targets, code):
        """Returns the step that STEP in the code stands for. All have the order before it."""
        passing_on = _PASS_ON.format(directory=str(self.directory), targets=targets, code=code)
        self.give(targets[0], passing_on)
        wait_for((chosen := self.directory / "chosen").exists, f"{targets[0]} to choose a step")
        step = int(chosen.read_text())
        chosen.unlink()
        for target in targets:
            self.wait_taken(target)
        return step


class Site:
    """This machine. A cluster's site overrides what differs."""

    scheduler = "local"
    prefix = ()
    poll_secs = 0.1

    def __init__(self, directory):
        self.directory = directory
        self.home = directory / "home"
        self.env = {**os.environ, "FTJOBS_HOME": str(self.home)}
        self.env["PATH"] = f"{Path(sys.executable).parent}:{self.env['PATH']}"
        self.env["OMP_NUM_THREADS"] = "1"  # idle threads spin, and all groups share a few cores
        self.env["PYDANTIC_DISABLE_PLUGINS"] = "1"  # the search for them is a tenth of a command
        self.env.pop("TORCHFT_LIGHTHOUSE", None)
        self._processes = []

    def run_flags(self):
        return [f"--scheduler={self.scheduler}"]

    def trainer(self):
        """The test trainer's path, as the workers see it."""
        return TRAINER

    def shared(self, name):
        """A path that the nodes can write to: as they see it, and as the test does."""
        return self.directory / name, self.directory / name

    def refresh(self, run, logs=False):
        """Makes the run's directory here current."""

    def jobs_of(self, run):
        """Whatever the scheduler still has of the run."""
        return [p for p in self.own_processes() if f"--run-dir={run.dir.path}" in p.info["cmdline"]]

    def kill_runner(self, run):
        psutil.Process(run.dir.runner_record().pid).kill()

    def spawn(self, *command, **options):
        """In the background, with its output in the file `process.log`."""
        log = self.directory / f"output-{len(self._processes)}.log"
        with log.open("wb") as output:
            process = subprocess.Popen(
                [*self.prefix, *map(str, command)],
                **{"env": self.env, "cwd": self.directory, **options},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
            )
        process.log = log
        self._processes.append(process)
        return process

    def execute(self, *command, code=0, **options):
        result = subprocess.run(
            [*self.prefix, *map(str, command)],
            **{"env": self.env, "cwd": self.directory, "timeout": 2 * PATIENCE_SECS, **options},
            capture_output=True,
            text=True,
        )
        assert code is None or result.returncode == code, result.stdout + result.stderr
        return result

    def cli(self, *args, **options):
        return self.execute("ftjobs", *args, **options)

    def start(self, *args):
        """`ftjobs run`, attached unless told otherwise."""
        return self.watch(self.spawn("ftjobs", "run", *self.run_flags(), *args))

    def train(self, *args, lean=True):
        """The test trainer. Its own arguments follow `--`."""
        return self.start(self.trainer(), *(self.lean_flags() if lean else []), *args)

    def lean_env(self):
        """For scripts that compile and shard nothing. They start in half the time."""
        return {"PYTHONPATH": str(self.trainer().parent)}

    def lean_flags(self):
        return [f"--env={name}={value}" for name, value in self.lean_env().items()]

    def watch(self, process):
        def announced():
            exited = process.poll() is not None
            found = re.search(r"run (\S+?)(?: on \w+)?, in ", process.log.read_text())
            assert found or not exited, process.log.read_text()
            return found

        return WatchedRun(self, wait_for(announced, "the run's id")[1], process)

    def own_processes(self):
        """Everything started from this site carries its home in its environment."""
        return [
            process
            for process in psutil.process_iter(["environ", "cmdline"])
            if (process.info["environ"] or {}).get("FTJOBS_HOME") == str(self.home)
            and process.pid != os.getpid()
            and is_alive(process)
        ]

    def close(self):
        try:
            for history in self.home.glob("*/history.jsonl"):
                if not has_ended(RunDir(history.parent)):
                    self.cli("stop", history.parent.name, "--force")
            wait_for(
                lambda: not self.own_processes(),
                lambda: f"left running: {[p.info['cmdline'] for p in self.own_processes()]}",
                timeout_secs=40,
            )
        finally:
            for process in self.own_processes():
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            for process in self._processes:
                process.wait()


class WatchedRun:
    def __init__(self, site, run_id, process=None):
        self.site = site
        self.id = run_id
        self.process = process
        self.dir = RunDir(site.home / run_id)
        self._reader = HistoryReader(self.dir.history)
        self._events = []
        self._state = None

    def events(self, kind=ev.Event, **fields):
        self._catch_up()
        return [
            event
            for event in self._events
            if isinstance(event, kind) and all(getattr(event, k) == v for k, v in fields.items())
        ]

    def status(self):
        self._catch_up()
        return describe(self._state, runner_alive=True)

    def heals(self, attempt):
        """Those begun, but for one that was put off because it came as a surprise."""
        begun = self.events(ev.HealStarted, attempt=attempt)
        return [each for each in begun if each.step == begun[-1].step]

    def restarts(self):
        return [group.restarts for group in self.status().groups]

    def output(self):
        return self.process.log.read_text()

    def lines(self, group=None, attempt=None, rank=None):
        self.site.refresh(self, logs=True)
        return [line.text for line in LogReader(self.dir, group, attempt, rank).read()]

    def commits(self, group, attempt=None, rank=0):
        """Another thread's output can come between a line and its end."""
        lines = self.lines(group, attempt, rank)
        found = (re.match(r"commit (\d+) (\w+) (\d+\.\d{4})", line) for line in lines)
        return [Commit(int(f[1]), f[2], float(f[3])) for f in found if f]

    def wait(self, condition, what, timeout_secs=PATIENCE_SECS):
        def check():
            ended = self.status().ended
            value = condition()
            assert value or not ended, f"the run ended before {what}\n{self.diagnosis()}"
            return value

        poll_secs = self.site.poll_secs
        return wait_for(check, lambda: f"{what}\n{self.diagnosis()}", timeout_secs, poll_secs)

    def wait_event(self, kind, **fields):
        return self.wait(lambda: self.events(kind, **fields), f"{kind.__name__} {fields}")[0]

    def wait_steps(self, count=5):
        target = self.status().step + count
        self.wait(lambda: self.status().step >= target, f"step {target}")

    def wait_training(self, steps=5):
        """Until every group has trained for `steps` steps on end."""

        def settled():
            status = self.status()
            together = [e.contributors for e in self.events(ev.StepCommitted)[-steps:]]
            all_up = all(group.state == "training" for group in status.groups)
            return all_up and status.step >= target and together == [status.replica_count] * steps

        target = self.status().step + steps
        self.wait(settled, "every group training")

    def wait_rejoined(self, group, attempt, steps=5):
        self.wait(
            lambda: any(e.attempt >= attempt for e in self.events(ev.StateHeld, group=group)),
            f"group {group} training again",
        )
        self.wait_training(steps)

    def wait_ended(self):
        wait_for(lambda: self.status().ended, lambda: f"the end\n{self.diagnosis()}")
        return self.status()

    def exit_code(self):
        wait_for(lambda: self.process.poll() is not None, lambda: f"an exit\n{self.diagnosis()}")
        return self.process.returncode

    def punish(self, command, *args, **options):
        return self.site.cli("punish", command, "--run", self.id, *args, **options)

    def stop(self):
        self.site.cli("stop", self.id)

    def report(self, code=0):
        return json.loads(self.site.cli("report", self.id, "--json", code=code).stdout)

    def assert_equal_weights(self, rank=0):
        """At every step that two groups have logged. All groups must have one in common."""
        groups = [group.group for group in self.status().groups]
        rollbacks = self.events(ev.RollbackEnded)
        since = rollbacks[-1].at if rollbacks else 0
        logs = [
            {c.step: c.digest for c in self.commits(g, rank=rank) if c.at > since} for g in groups
        ]
        common = set.intersection(*map(set, logs))
        assert common, "the groups have no step in common"
        for step in set().union(*logs):
            assert len({log[step] for log in logs if step in log}) == 1, f"step {step} differs"

    def diagnosis(self):
        story = [e for e in self._events if not isinstance(e, _ROUTINE)]
        logs = sorted((self.dir.logs / "jobs").glob("*.log"), key=lambda log: log.stat().st_mtime)
        tails = [f"{log.name}: {log.read_text()[-600:]}" for log in logs[-4:]]
        output = [self.output()[-1500:]] if self.process else []
        return "\n".join([*(repr(event)[:400] for event in story[-25:]), *tails, *output])

    def _catch_up(self):
        self.site.refresh(self)
        for event in self._reader.read():
            self._events.append(event)
            if self._state is None:
                self._state = RunState.new(event)
            else:
                fold.apply(self._state, event)
