"""Runs a bundled example, and obeys orders at its start and before each commit.

Usage: example_with_orders.py --orders=DIRECTORY MODULE [the example's arguments]
"""

import importlib
import os
import sys
from pathlib import Path

import torchft

from ftjobs.jobs.workload import EXAMPLES


def main():
    orders = Path(sys.argv.pop(1).removeprefix("--orders="))
    names = {}

    def obey(suffix=""):
        order = orders / f"{os.environ['REPLICA_GROUP_ID']}-{os.environ['RANK']}{suffix}"
        if order.exists():
            code = order.read_text()
            order.unlink()
            exec(code, names)

    def should_commit(manager, vote=torchft.Manager.should_commit):
        names["manager"] = manager
        obey()
        return vote(manager)

    torchft.Manager.should_commit = should_commit
    obey("-start")
    sys.path.insert(0, str(EXAMPLES))
    importlib.import_module(sys.argv.pop(1)).main()


if __name__ == "__main__":
    main()
