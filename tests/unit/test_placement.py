"""How many workers a node gets, which GPUs, and which address it offers."""

import os

import pytest

from ftjobs.config.model import RunConfig
from ftjobs.errors import UsageError
from ftjobs.jobs.gpus import gpus_for, workers_per_node
from ftjobs.wire import addresses

EIGHT = list("01234567")
CORES = len(os.sched_getaffinity(0))


@pytest.mark.parametrize(
    ("nproc", "scheduler", "gpus", "workers"),
    [
        (3, "local", EIGHT, 3),
        ("cpu", "local", EIGHT, CORES),
        ("auto", "local", [], CORES),
        ("auto", "local", EIGHT, 4),
        ("gpu", "slurm", EIGHT, 8),
    ],
)
def test_workers_per_node(nproc, scheduler, gpus, workers):
    assert workers_per_node(RunConfig(nproc_per_node=nproc, scheduler=scheduler), gpus) == workers


def test_gpu_workers_need_a_gpu():
    with pytest.raises(UsageError, match="no GPU is visible"):
        workers_per_node(RunConfig(nproc_per_node="gpu"), [])


def test_local_groups_share_gpus_only_when_there_are_too_few():
    config = RunConfig(scheduler="local", nproc_per_node=2, replica_count=3)
    assert [gpus_for(config, EIGHT, group, 0) for group in range(3)] == [
        *map(list, ["01", "23", "45"])
    ]
    assert [gpus_for(config, EIGHT[:4], group, 0) for group in range(3)] == [
        *map(list, ["01", "23", "01"])
    ]


def test_a_loopback_address_is_never_offered_to_other_nodes(monkeypatch):
    """As on Debian, where the host's own name resolves to 127.0.1.1."""
    monkeypatch.setattr(addresses.socket, "gethostname", lambda: "127.0.1.1")
    monkeypatch.setattr(
        addresses, "interfaces", lambda: {"lo": ["127.0.1.1"], "ib0": ["192.0.2.7"]}
    )
    assert addresses.advertised_host(RunConfig(scheduler="slurm")) == "192.0.2.7"
    assert addresses.advertised_host(RunConfig(scheduler="local")) == "127.0.0.1"
    with pytest.raises(UsageError, match="only a loopback address"):
        addresses.advertised_host(RunConfig(scheduler="slurm", network={"interface": "lo"}))
