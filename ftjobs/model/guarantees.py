"""What the user loses when a worker hook is off, in words for `doctor`, `status` and the report."""

from collections.abc import Iterator

from ftjobs.model.config import RunConfig

_LOSSES = {
    "finish-step": "survivors drop the step in which a group is lost",
    "interrupts": "survivors wait for a lost group until their process group's timeout",
    "whole-heals": "a heal can time out, reach only some ranks, or fall in the middle of a step",
    "ddp": "under DDP, groups that use different parameters in a step come to differ",
    "private-heals": "whoever reaches a node may be able to read or replace the state in a heal",
    "one-address": "torchft's servers listen on all addresses",
    "gradient-guard": "one group's NaN gradients can reach every group's weights",
    "patient-quorum": "groups die if they wait for a quorum for longer than the script allows",
    "baby-groups": "a Baby group's rounds can keep failing after a fault",
    "checkpoints": "a restart from step 0 cannot name the checkpoint that was loaded",
    "saves": "the state is not saved, so only the script's own checkpoints outlive the run",
    "fingerprints": "a group whose weights differ is neither found nor repaired",
    "faults": "the punisher cannot raise faults inside a worker",
}
NEVER_RUN_ON_NCCL = "recovery.finish_step is off by default for NCCL"
NOT_A_PLAIN_GROUP = "the process group is not torchft's ProcessGroupGloo or ProcessGroupNCCL"
TORCHS_OWN_GROUP = "the process group is one of torch's own, and not torchft's"
OWN_TRANSPORT = "the script passes a checkpoint_transport of its own"
UNKNOWN_INTERNALS = "ftjobs does not fit this torch or torchft"
ALL_LOST = f"recovery is stock torchft's, and nothing is verified, because {UNKNOWN_INTERNALS}"


def loss(hook: str, reason: str) -> str:
    return f"{_LOSSES[hook]}, because {reason}"


def foreseen_losses(config: RunConfig, script_text: str) -> Iterator[str]:
    """As far as they can be told before a worker runs."""
    if not config.recovery.assist or config.no_python:
        return
    if "enable_reconfigure=True" in script_text.replace(" ", ""):
        yield from (loss(hook, TORCHS_OWN_GROUP) for hook in ("interrupts", "finish-step"))
    elif config.recovery.finish_step is False:
        return
    elif config.process_group in ("baby-gloo", "baby-nccl"):
        yield loss("finish-step", NOT_A_PLAIN_GROUP)
    elif config.uses_nccl and config.recovery.finish_step is None:
        yield loss("finish-step", NEVER_RUN_ON_NCCL)
