"""Prints what a script can see of the way in which it was started, as one JSON line."""

import atexit
import json
import multiprocessing
import os
import random
import signal
import sys

import numpy
import torch
import torch.distributed


class Answer:
    """Pickled in a spawned child as __mp_main__.Answer."""

    value = 42


def answer(_):
    return Answer()


if __name__ == "__main__":
    atexit.register(print, "atexit ran")
    torch.distributed.init_process_group("gloo")
    total = torch.tensor([int(os.environ["RANK"]) + 1])
    torch.distributed.all_reduce(total)
    seen = {
        "argv": sys.argv,
        "file": __file__,
        "main": sys.modules["__main__"].Answer is Answer,
        "spec": __spec__ and __spec__.name,
        "path": sys.path,
        "cwd": os.getcwd(),
        "start_method": multiprocessing.get_start_method(allow_none=True),
        "signals": [str(signal.getsignal(number)) for number in (2, 10, 12, 13, 15, 17)],
        "cpu_policy": os.sched_getscheduler(0),
        "threads": torch.get_num_threads(),
        "sum": total.item(),
        "loader": [int(x) for x in torch.utils.data.DataLoader(range(3), num_workers=1)],
        "random": [random.random(), numpy.random.rand(), torch.rand(1).item()],
        "env": dict(os.environ),
    }
    if "--spawn" in sys.argv and os.environ["RANK"] == "0":
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            seen["spawned"] = pool.map(answer, [0])[0].value
    os.environ["TORCH_LOGS"] = "all"
    print("seen", json.dumps(seen))
    torch.distributed.destroy_process_group()
