"""The platforms. Each name here is a folder in `ftjobs/platforms` and a value of `scheduler`."""

from typing import NamedTuple


class PlatformTraits(NamedTuple):
    # All groups share this machine's GPUs, CPUs and loopback address.
    one_machine: bool = False
    # The nodes have their own files and network, so the runner always runs among them.
    remote: bool = False
    # It holds the name by which the scheduler can be told to avoid this node.
    node_name_variable: str = ""


PLATFORMS = {
    "local": PlatformTraits(one_machine=True),
    "slurm": PlatformTraits(node_name_variable="SLURMD_NODENAME"),
    "kubernetes": PlatformTraits(remote=True, node_name_variable="FTJOBS_NODE_NAME"),
}


def shares_one_machine(scheduler: str) -> bool:
    """For a stored run, whose platform this release may lack."""
    return PLATFORMS.get(scheduler, PlatformTraits()).one_machine
