"""The checks of one node, with real commands and a stand-in for NVML."""

import asyncio

import psutil
import pynvml
import pytest

from ftjobs.agent import health
from ftjobs.agent.placement import Placement
from ftjobs.history.run_dir import RunDir
from ftjobs.jobs import nvml
from ftjobs.model.config import RunConfig
from tests.harness import is_alive, wait_for
from tests.scripts.nvml_stand_in import Gpus, Library

LOST, UNSUPPORTED = pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_NOT_SUPPORTED


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    gpus = Gpus(tmp_path)
    monkeypatch.setattr(pynvml, "nvmlLib", Library(gpus.file))
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    nvml._start.cache_clear()
    yield gpus
    nvml._start.cache_clear()


class Node:
    def __init__(self, directory, **keys):
        keys = {"scheduler": "slurm", "workspace_dir": str(directory), **keys}
        self.place = Placement(RunDir(directory / "run"), RunConfig(**keys), 0, 0, 0)
        self._reports = []
        self.health = health.Health("host", self._reports.append)

    def problems(self):
        self._reports.clear()
        asyncio.run(self.health.check(self.place))
        return {report.check: report.problem for report in self._reports}

    def end_attempt(self, *pids):
        asyncio.run(self.health.wait_for_memory(self.place, pids))


@pytest.mark.parametrize(
    ("gpu", "problem"),
    [
        ({"corrected": 9, "uncorrected_ever": 2, "remaps": [1, 2, 0, 0]}, None),
        ({"errors": {"ecc": UNSUPPORTED, "remaps": UNSUPPORTED}}, None),
        ({"errors": {"memory": pynvml.NVML_ERROR_NO_PERMISSION}}, None),
        ({"uncorrected": 2}, "GPU 1 has had 2 uncorrected memory error(s)"),
        ({"remaps": [0, 1, 1, 0]}, "GPU 1 must be reset, to remap a row of its memory"),
        (
            {"errors": {"ecc": UNSUPPORTED}, "remaps": [0, 1, 0, 1]},
            "GPU 1 has failed to remap a row of its memory",
        ),
        ({"errors": {"handle": LOST}}, "GPU 1 does not answer: GPU is lost"),
        ({"errors": {"memory": LOST}}, "GPU 1 does not answer: GPU is lost"),
    ],
)
def test_what_makes_a_gpu_unfit(tmp_path, gpus, gpu, problem):
    gpus.set({}, gpu)
    assert Node(tmp_path).problems() == {"gpus": problem}


@pytest.mark.parametrize(
    ("visible", "problem"),
    [
        *((name, None) for name in ("0", "GPU-aa", "GPU-a", "MIG-GPU-aa/1/0", "0,-1,1")),
        *((name, "has had 1 uncorrected") for name in ("1", "GPU-bb", "GPU-b")),
        *((name, "is missing") for name in ("2", "GPU-cc", "MIG-cc")),
    ],
)
def test_only_the_nodes_own_gpus_count_by_index_or_by_uuid(tmp_path, gpus, visible, problem):
    gpus.set({"uuid": "GPU-aa"}, {"uuid": "GPU-bb", "uncorrected": 1})
    found = Node(tmp_path, env={"CUDA_VISIBLE_DEVICES": visible}).problems()["gpus"]
    assert found.startswith(f"GPU {visible} {problem}") if problem else found is None


def test_among_mixed_gpus_no_card_is_taken_for_another(tmp_path, gpus, monkeypatch):
    gpus.set({"name": "T4", "uncorrected": 1}, {"name": "H100"})
    # To CUDA, the user's GPU 0 is the H100.
    assert Node(tmp_path, env={"CUDA_VISIBLE_DEVICES": "0"}).problems() == {"gpus": None}
    assert Node(tmp_path, env={"CUDA_VISIBLE_DEVICES": "0,1"}).problems()["gpus"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")  # as Slurm sets it
    node = Node(tmp_path)
    assert node.place.node_env()["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID" and node.problems()["gpus"]
    assert "CUDA_DEVICE_ORDER" not in Node(tmp_path, scheduler="local").place.node_env()


def test_a_missing_gpu_and_a_dead_or_stuck_driver(tmp_path, gpus, monkeypatch):
    gpus.set(init=pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
    assert Node(tmp_path).problems() == {}  # a node that was asked for no GPU
    node = Node(tmp_path, resources={"gpu": 2})
    assert node.problems() == {"gpus": "its GPU driver does not answer: Driver Not Loaded"}
    gpus.set({})
    assert node.problems() == {"gpus": "it has only 1 of its 2 GPUs"}
    monkeypatch.setattr(health, "_NVML_SECS", 0.01)
    gpus.set({}, {}, stuck_secs=1)
    assert node.problems() == {"gpus": "its GPU driver gave no answer in 0.01 s"}
    monkeypatch.setattr(nvml, "_START_SECS", 0.01)
    assert nvml.count() == 0


def test_the_last_attempts_memory_must_be_freed(tmp_path, gpus, monkeypatch):
    monkeypatch.setattr(health, "_RELEASE_SECS", 1)
    gpus.set({"used": 5 << 30, "pids": [1]})  # another user's
    node = Node(tmp_path)
    assert node.problems() == {"gpus": None}
    for gpu, problem in [
        ({"used": 5 << 30, "pids": [1, 7]}, "process 7 of the last attempt still holds GPU memory"),
        ({"used": 9 << 30}, "GPU 0 still holds 4.3 GB of the last attempt's memory"),
        ({"used": 5 << 30, "pids": [1]}, None),
    ]:
        gpus.set(gpu)
        node.end_attempt(7, 8)
        assert node.problems() == {"gpus": problem}


def test_the_command_runs_as_the_workers_do_and_its_last_words_keep_no_secret(tmp_path, gpus):
    (tmp_path / "mine").touch()
    assert Node(tmp_path, health_check="[[ -e mine ]]").problems() == {"command": None}
    command = r'seq 5000; printf "\xff $API_TOKEN\n\n" >&2; exit 3'
    node = Node(tmp_path, health_check=command, env={"API_TOKEN": "hunter2hunter2"})
    problem = node.problems()["command"]
    assert problem.startswith("health_check exited with code 3: 4999; 5000; ")
    assert "hunter2" not in problem


@pytest.mark.parametrize(
    ("ending", "limit_secs", "problem"),
    [("wait", 1, "health_check took more than 1 s"), ("exit 0", 100, None)],
)
def test_a_command_leaves_no_process(tmp_path, gpus, ending, limit_secs, problem):
    command = f"sleep 1000 & echo $! >pid; {ending}"
    node = Node(tmp_path, health_check=command, recovery={"health_check_secs": limit_secs})
    assert node.problems() == {"command": problem}
    pid = int((tmp_path / "pid").read_text())
    wait_for(
        lambda: not any(p.pid == pid and is_alive(p) for p in psutil.process_iter()), "its end"
    )
