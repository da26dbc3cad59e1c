"""Runs the script that has no code for checkpoints, and reads what it logs."""

import hashlib
import re

import torch

from ftjobs.history.saved_states import SavedStates

OFTEN = "--set=recovery.checkpoint_secs=1"


def start(site, *args):
    lean = [] if {"--mode=fsdp", "--loader"} & {*args} else site.lean_flags()
    return site.start(site.trainer().with_name("no_checkpoints.py"), *lean, *args)


def go_on(site, run, *args):
    return site.watch(site.spawn("ftjobs", "continue", run.id, *args))


def logged(run, word, **chosen):
    """The step and the digest of each such line."""
    found = (re.match(rf"{word} (\d+) (\w+)", line) for line in run.lines(**chosen))
    return [(int(each[1]), each[2]) for each in found if each]


def digests(run, rank=0):
    """By step. Every try at a step must have given the same."""
    by_step = {}
    for step, digest in logged(run, "commit", rank=rank):
        assert by_step.setdefault(step, digest) == digest, f"step {step} differs"
    return by_step


def digest_of(tensors):
    data = b"".join(tensor.detach().numpy().tobytes() for tensor in tensors)
    return hashlib.sha256(data).hexdigest()[:12]


def export(site, run):
    site.cli("export", run.id, "--to", file := site.directory / "exported.pt")
    return torch.load(file)


def saves(run):
    return SavedStates(run.dir.state).usable()
