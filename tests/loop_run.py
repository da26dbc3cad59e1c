"""Runs the script that uses `ftjobs.loop`, and reads what it logs."""

import json
import sys

from tests.harness import SCRIPTS

SCRIPT = SCRIPTS / "looped.py"
DIE = "os.kill(os.getpid(), 9)"
SLEEP = "while not os.path.exists('wake'): time.sleep(0.05)"


def start(site, *args):
    return site.start(SCRIPT, *([] if "--fsdp" in args else site.lean_flags()), *args)


def records(lines, field="step"):
    found = (json.JSONDecoder().raw_decode(line)[0] for line in lines if line.startswith('{"'))
    return [each for each in found if field in each]


def by_step(lines, *fields):
    """Every rank, and every try at a step, must have given the same."""
    found = {}
    for each in records(lines):
        own = [each[field] for field in fields]
        assert found.setdefault(each["step"], own) == own, f"step {each['step']} differs"
    return found


def without_ftjobs(site, *args, ranks=1):
    """Its lines under `python`, or under torchrun."""
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    command = [sys.executable, *(torchrun if ranks > 1 else []), SCRIPT, *args, "--out=alone.pt"]
    env = site.env | ({} if "--fsdp" in args else site.lean_env())
    return site.execute(*command, env=env).stdout.splitlines()


def assert_same_steps(lines, reference, *fields, last=None):
    """Up to `last`, or else both must end at the same step."""
    ours, theirs = by_step(lines, *fields), by_step(reference, *fields)
    assert ours == {step: each for step, each in theirs.items() if step <= (last or step)}
