"""Recognising a checkout and building its command. tests/torchtitan checks the real loaders."""

from pathlib import Path

import pytest

from ftjobs.jobs.torchtitan import command, detect
from ftjobs.model.config import RunConfig
from ftjobs.model.errors import UsageError


def checkout(path, version):
    (path / "torchtitan").mkdir()
    (path / "torchtitan/train.py").touch()
    if version is not None:
        (path / "assets").mkdir()
        (path / "assets/version.txt").write_text(version + "\n")
    return path


def build(path, version, **settings):
    config = RunConfig(**{"replica_count": 2, "nproc_per_node": 8} | settings)
    return command(config, checkout(path, version), 3, 5, Path("/runs/x/checkpoints"))


def test_a_folder_named_torchtitan_is_not_enough(tmp_path):
    (tmp_path / "torchtitan").mkdir()
    assert detect(tmp_path) is None
    assert detect(tmp_path / "missing") is None


@pytest.mark.parametrize(("text", "version"), [("0.4.0", "0.4.0"), ("", "unknown")])
def test_the_version_comes_from_the_checkout(tmp_path, text, version):
    assert detect(checkout(tmp_path, text)) == version


@pytest.mark.parametrize("version", ["0.3.0", "0.2.1", "0.40.0", None])
def test_an_unknown_version_is_named_with_the_known_ones(tmp_path, version):
    with pytest.raises(UsageError, match=rf"version {version or 'unknown'} .*0\.4 and 0\.2\.2"):
        build(tmp_path, version)


@pytest.mark.parametrize("version", ["0.4.0", "0.4.1"])
def test_0_4_runs_our_recipe(tmp_path, version):
    module, args = build(tmp_path, version, args=["--output-dir", "out"])
    assert module == "torchtitan.train"
    assert args == [
        "--module=ftjobs.examples.torchtitan_recipe",
        "--config=llama3",
        "--output-dir",
        "out",
    ]


def test_0_2_gets_the_current_identity_as_flags(tmp_path):
    module, args = build(
        tmp_path, "0.2.2", enable_semi_sync=True, num_fragments=3, args=["--training.steps=9"]
    )
    assert module == "ftjobs.worker.adapter.titan.v0_2"
    assert {
        "--fault_tolerance.replica_id=3",
        "--fault_tolerance.group_size=5",
        "--fault_tolerance.semi_sync_method=diloco",
        "--fault_tolerance.sync_steps=15",
        "--checkpoint.folder=/runs/x/checkpoints",
        "--model.name=llama3_ft",
    } <= set(args)
    assert args[-1] == "--training.steps=9"


def test_0_2_leaves_the_model_and_the_config_module_to_a_user_who_names_them(tmp_path):
    own = ["--job.config-file", "own.toml", "--job.custom_config_module=own"]
    _, args = build(tmp_path, "0.2.2", args=own)
    assert [arg for arg in args if arg.startswith(("--job.", "--model."))] == [own[0], own[2]]


@pytest.mark.parametrize(
    ("version", "settings", "reason"),
    [
        ("0.4.0", {"process_group": "baby-nccl"}, "no baby-nccl"),
        ("0.2.2", {"process_group": "baby-gloo"}, "no baby-gloo"),
        ("0.4.0", {"resources": {"gpu": 0}}, "does not train on CPUs"),
        ("0.4.0", {"semi_sync_method": "diloco", "num_fragments": 9}, "8 at most"),
        ("0.4.0", {"args": ["--module", "own"]}, "needs --config"),
        ("0.2.2", {"nproc_per_node": 1}, "averages no gradients"),
        ("0.2.2", {"nproc_per_node": "gpu", "resources": {"gpu": 1}}, "averages no gradients"),
    ],
)
def test_what_torchtitan_cannot_run_is_refused(tmp_path, version, settings, reason):
    with pytest.raises(UsageError, match=reason):
        build(tmp_path, version, **settings)


@pytest.mark.parametrize("settings", [{"nodes": 2}, {"semi_sync_method": "local_sgd"}])
def test_0_2_takes_one_gpu_per_node_where_groups_still_average(tmp_path, settings):
    _, args = build(tmp_path, "0.2.2", nproc_per_node=1, **settings)
    assert "--fault_tolerance.enable" in args
