"""A Hugging Face Trainer's own checkpoints. The leader writes them, and each is whole or absent."""

import contextlib
import secrets
import shutil
from pathlib import Path
from typing import Any

import torch
from transformers.trainer_callback import TrainerState
from transformers.trainer_utils import rotate_checkpoints

_STATE = "trainer_state.json"


def write(trainer: Any) -> None:
    args, state = trainer.args, trainer.state
    folder = _folder(trainer, state.global_step)
    if state.best_global_step:
        state.best_model_checkpoint = str(_folder(trainer, state.best_global_step))
    if not trainer.is_world_process_zero():
        return
    # Trainer takes any name with `checkpoint-N` in it for a checkpoint.
    draft = folder.with_name(f".draft-{state.global_step}-{secrets.token_hex(4)}")
    trainer.save_model(str(draft), _internal_call=True)
    for name, owner in {} if args.save_only_model else _parts(trainer).items():
        torch.save(owner.state_dict(), draft / name)
    state.stateful_callbacks = trainer._progress.callbacks() | {
        "TrainerControl": trainer.control.state()
    }
    state.save_to_json(str(draft / _STATE))
    with contextlib.suppress(FileNotFoundError):  # it is there after a rollback
        folder.rename(f"{draft}-replaced")
    draft.rename(folder)
    # A leader that was left behind may still be writing. Without its draft, it fails and restarts.
    for left in folder.parent.glob(".draft-*"):
        if int(left.name.split("-")[1]) < state.global_step or left.name.startswith(draft.name):
            shutil.rmtree(left, ignore_errors=True)
    best = state.best_model_checkpoint
    rotate_checkpoints(args.output_dir, args.save_total_limit, best, use_mtime=True)


def write_if_owed(trainer: Any, owed: int | None) -> None:
    is_due = owed == trainer.state.global_step and trainer.is_world_process_zero()
    if is_due and not _folder(trainer, trainer.state.global_step).exists():
        write(trainer)


def load(trainer: Any, folder: Path) -> None:
    """Trainer has loaded the weights."""
    leads_its_node = trainer.state.is_local_process_zero
    trainer.state = TrainerState.load_from_json(str(folder / _STATE))
    trainer.state.is_local_process_zero = leads_its_node
    for name, owner in _parts(trainer).items():
        owner.load_state_dict(torch.load(folder / name, map_location="cpu"))


def has_a_better_one(state: Any) -> bool:
    """Than the last step's weights, whose checkpoint the leader may still be writing."""
    if not state.best_model_checkpoint or state.best_global_step == state.global_step:
        return False
    if not Path(state.best_model_checkpoint).exists():
        raise FileNotFoundError(f"the best checkpoint, {state.best_model_checkpoint}, is gone")
    return True


def _folder(trainer: Any, step: int) -> Path:
    return Path(trainer.args.output_dir, f"checkpoint-{step}")


def _parts(trainer: Any) -> dict[str, Any]:
    scaler = {"scaler.pt": trainer.accelerator.scaler} if trainer.accelerator.scaler else {}
    return {"optimizer.pt": trainer.optimizer, "scheduler.pt": trainer.lr_scheduler, **scaler}
