"""Real torchtitan, as `make torchtitan` installs it, and what its witness logs."""

import json
from itertools import pairwise

import pytest

from ftjobs.model import events as ev
from tests.harness import ROOT

INSTALLED = ROOT / ".venv-torchtitan"
HELPERS = ROOT / "tests" / "torchtitan"
CHECKPOINT_EVERY = 10


class Titan:
    def __init__(self, site, version, on_gpu=False):
        self.site, self.version, self.on_gpu = site, version, on_gpu
        self.checkout = INSTALLED / version
        # 0.2.2 averages nothing between groups of one rank.
        self.ranks = 2 if version == "0.2.2" else 1
        self.env = {
            "PYTHONPATH": f"{HELPERS}:{self.checkout}:{INSTALLED / 'packages'}",
            "HF_HOME": str(site.directory / "hf"),
            "HF_HUB_OFFLINE": "1",
            **({} if on_gpu else {"CUDA_VISIBLE_DEVICES": ""}),
        }

    def flags(self):
        # NCCL takes two ranks on one GPU only if they are on different nodes.
        ranks = f"--{'nodes' if self.on_gpu else 'nproc-per-node'}={self.ranks}"
        return [
            *(f"--workspace-dir={self.checkout}", "--replica-count=2", ranks, "--verify"),
            f"--process-group={'nccl' if self.on_gpu else 'gloo'}",
            "--set=recovery.preload=[witness]",
            *(f"--env={name}={value}" for name, value in self.env.items()),
        ]

    def arguments(self, steps, pretrained=None):
        """The end of a command line. torchtitan's own output goes to the test's directory."""
        output = self.site.directory / "outputs"
        if self.version != "0.2.2":
            env = [f"--env=STEPS={steps}", *[f"--env=PRETRAINED={pretrained}"] * bool(pretrained)]
            return [*env, "--", "--module=short_steps", "--config=config", f"--output-dir={output}"]
        return [
            *("--", f"--training.steps={steps}", f"--job.dump_folder={output}"),
            *("--training.seq_len=16", "--training.local_batch_size=1", "--metrics.log_freq=1"),
            *(f"--checkpoint.interval={CHECKPOINT_EVERY}", "--checkpoint.keep_latest_k=2"),
            "--lr_scheduler.warmup_steps=20",
            *["--training.mixed_precision_param=float32"] * (not self.on_gpu),
            *[f"--checkpoint.initial_load_path={pretrained}"] * bool(pretrained),
        ]

    def assert_right(self, *runs):
        """Equal weights, the schedule's rate, and no batch twice in the model's own past."""
        for rank in range(self.ranks):
            for run in runs:
                run.assert_equal_weights(rank)
            for group in (0, 1):
                rows = [row for run in runs for row in seen(run, group, rank=rank)]
                assert all(row["rate"] == pytest.approx(row["scheduled"]) for row in rows)
                batches = [batch for row in not_rolled_back(runs, rows) for batch in row["batches"]]
                assert len(batches) == len(set(batches)) > 0

    def assert_same_end(self, run, step):
        for rank in range(self.ranks):
            ends = [seen(run, group, rank=rank)[-1] for group in (0, 1)]
            assert [(end["step"], end["is_last"]) for end in ends] == [(step, True)] * 2
            assert ends[0]["weights"] == ends[1]["weights"]


def seen(run, group, attempt=None, rank=0):
    found = (line.partition("seen {")[2] for line in run.lines(group, attempt, rank))
    return [json.JSONDecoder().raw_decode("{" + text)[0] for text in found if text]


def not_rolled_back(runs, rows):
    for run in runs:
        for start in run.events(ev.RollbackEnded) + run.events(ev.GroupsGathered):
            rows = [r for r in rows if r["at"] > start.at or r["commit"] <= (start.step or 0)]
    return rows


def assert_the_loss_is_a_mean(run):
    """A sum over the groups would begin at twice the usual value, and halve when one is down."""
    losses = [read.values["loss"] for read in run.events(ev.CurvesRead) if "loss" in read.values]
    assert 6.5 < losses[0] < 9
    assert all(later > 0.55 * earlier for earlier, later in pairwise(losses[:30]))
    return losses
