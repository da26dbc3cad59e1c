"""Logs each rank's weights, rate and batches, apart from ftjobs. The workers preload it.

With DIE_AFTER_CHECKPOINT set, group 1's first attempt is killed as soon as it has a new checkpoint.
STEP_SECS is the least time that a step takes.
"""

import hashlib
import json
import os
import signal
import time
from pathlib import Path

from stand_in import IS_0_4

if IS_0_4:
    from torchtitan.experiments.torchft.trainer import FaultTolerantTrainer as Trainer
else:
    import torchtitan.models.llama3_ft  # noqa: F401
    from torchtitan.experiments.ft.train import FTTrainer as Trainer

DRAW = "microbatch_generator" if IS_0_4 else "batch_generator"
draw_unseen, batches = getattr(Trainer, DRAW), []
first_commit = last_commit = None
step_ended_at = 0


def digest(tensors):
    shards = (getattr(each, "_local_tensor", each).detach().cpu() for each in tensors)
    return hashlib.sha256(b"".join(each.numpy().tobytes() for each in shards)).hexdigest()[:12]


def draw(trainer, loader):
    for batch in draw_unseen(trainer, loader):
        batches.append(digest([batch.labels if IS_0_4 else batch[1]]))
        yield batch


def shared_state(manager, weights):
    """Under DiLoCo the groups share only the weights of the last sync, and their momentum."""
    fragments = [read() for key, read in manager._user_state_dicts.items() if "DiLoCo" in key]
    for fragment in fragments:
        yield from fragment["original_parameters"].values()
        momenta = fragment["outer_optimizer"]["state"]
        yield from (momenta[number]["momentum_buffer"] for number in sorted(momenta))
    if not fragments:
        yield from weights


def between_steps(trainer, original=Trainer.should_continue_training):
    global first_commit, last_commit, step_ended_at
    engine = trainer.engine if IS_0_4 else trainer
    manager, step = engine.ft_manager.manager, engine.state_dict()["step"]
    weights, goes_on = list(engine.model_parts[0].parameters()), original(trainer)
    if (commit := manager.current_step()) != last_commit:
        (schedule,) = engine.checkpointer.states["lr_scheduler"].schedulers
        seen = {
            "at": time.time(),
            "commit": commit,
            "step": step,
            "rate": schedule.optimizer.param_groups[0]["lr"],
            "scheduled": schedule.base_lrs[0] * schedule.lr_lambdas[0](step),
            "batches": batches,
            "weights": digest(weights),
            "is_last": not goes_on,
        }
        print(f"seen {json.dumps(seen)}")
        if last_commit is None:
            first_commit = commit
        else:
            print(f"commit {commit} {digest(shared_state(manager, weights))} {time.time():.4f}")
        if commit != first_commit and step % engine.checkpointer.interval == 0:
            die_if_asked(Path(engine.checkpointer.folder, f"step-{step}", ".metadata"))
        last_commit = commit
        batches.clear()
    time.sleep(max(0, step_ended_at + float(os.environ.get("STEP_SECS", 0)) - time.monotonic()))
    step_ended_at = time.monotonic()
    return goes_on


def die_if_asked(checkpoint):
    who = os.environ["REPLICA_GROUP_ID"], os.environ["TORCHELASTIC_RESTART_COUNT"]
    if os.environ.get("DIE_AFTER_CHECKPOINT") and who == ("1", "0"):
        while not checkpoint.exists():
            time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGKILL)


setattr(Trainer, DRAW, draw)
Trainer.should_continue_training = between_steps
