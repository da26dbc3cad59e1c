"""How many workers a node gets, which GPUs, and which address it offers."""

import os

import pytest

from ftjobs.agent.placement import Placement
from ftjobs.history.run_dir import RunDir
from ftjobs.jobs.gpus import gpus_for, workers_per_node
from ftjobs.model.config import RunConfig
from ftjobs.model.errors import UsageError
from ftjobs.network import addresses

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


def worker_env(tmp_path, group=0, gpus="0,1", **keys):
    config = RunConfig(scheduler="local", env={"CUDA_VISIBLE_DEVICES": gpus}, **keys)
    return Placement(RunDir(tmp_path), config, group, launch=0, node=0).node_env()


def test_nccl_takes_groups_for_other_hosts_only_if_they_share_a_gpu(tmp_path):
    """A host id of its own costs a group NVLink and shared memory to the others."""
    ids = [worker_env(tmp_path, group, replica_count=4).get("NCCL_HOSTID") for group in range(4)]
    assert ids[:2] == [None, None] and len({None, *ids[2:]}) == 3


def test_nccl_gets_exactly_the_interface_and_nothing_that_kills_a_survivor(tmp_path):
    env = worker_env(tmp_path, network={"interface": "lo"})
    assert (env["NCCL_SOCKET_IFNAME"], env["GLOO_SOCKET_IFNAME"]) == ("=lo", "lo")
    # torch turns each of these on if it is not set.
    for name in ("ASYNC_ERROR_HANDLING", "DUMP_ON_TIMEOUT", "ENABLE_MONITORING"):
        assert env[f"TORCH_NCCL_{name}"] == "0"
    assert 4 * int(env["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"]) < 100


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
