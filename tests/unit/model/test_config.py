import contextlib
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ftjobs.history.run_dir import new_run_id
from ftjobs.model.config import RunConfig
from ftjobs.model.config_loading import MAX_FILE_BYTES, load_changes, load_config
from ftjobs.model.errors import UsageError
from tests.harness import ROOT

JOB = """\
name: llama
script: train.py
args: [--lr, 1e-3, 010, 1.10, no]
env: {DEBUG: true, SEED: 007, GPUS: "0,1", EMPTY: }
replica_count: 4
slurm:
  sbatch: {time: 12:00:00, exclusive: true}
"""


@pytest.fixture
def job(tmp_path, monkeypatch):
    """Writes a job file in a directory other than the current one."""
    directory = tmp_path / "jobs"
    directory.mkdir()
    (directory / "train.py").touch()
    monkeypatch.chdir(tmp_path)

    def write(content):
        (directory / "job.yaml").write_bytes(
            content.encode() if isinstance(content, str) else content
        )
        return (directory / "job.yaml").relative_to(tmp_path)

    return write


def test_values_stay_as_typed_and_paths_follow_the_file(job, tmp_path):
    config = load_config(job(JOB))
    assert config.args == ["--lr", "1e-3", "010", "1.10", "no"]
    assert config.env == {"DEBUG": "true", "SEED": "007", "GPUS": "0,1", "EMPTY": ""}
    assert config.slurm.sbatch["time"] == "12:00:00"
    assert (config.script, config.workspace_dir) == (
        f"{tmp_path}/jobs/train.py",
        f"{tmp_path}/jobs",
    )


@pytest.mark.parametrize(
    "saved",
    [
        JOB.encode("utf-8-sig"),
        JOB.encode("utf-16"),
        JOB.replace("\n", "\r\n"),
        f"---\n{JOB}\n\n# the end\nrecovery:\nresources:\n  gpu:\n",
        JOB.replace("count: 4", "count: '4'").rstrip(),
    ],
)
def test_a_file_as_people_save_it_means_the_same(job, saved):
    clean = load_config(job(JOB))
    assert load_config(job(saved)) == clean


def test_flags_beat_settings_beat_the_file_beat_the_variable(job, monkeypatch):
    monkeypatch.setenv("TORCHFT_LIGHTHOUSE", "somewhere:1")
    settings = ["replica_count=5", "nodes=2", "env.A={x}=1", "slurm.sbatch.qos=high", "args=[a, b]"]
    config = load_config(job(JOB), settings, {"replica_count": 6, "nodes": None, "module": "m"})
    assert (config.replica_count, config.nodes, config.name, config.args) == (
        6,
        2,
        "llama",
        ["a", "b"],
    )
    assert (config.module, config.script, config.env["A"], config.env["SEED"]) == (
        "m",
        None,
        "{x}=1",
        "007",
    )
    assert list(config.slurm.sbatch) == ["time", "exclusive", "qos"]
    assert config.lighthouse.address == "http://somewhere:1"
    own = job(JOB + "lighthouse: {address: 'filed:2'}\n")
    assert load_config(own).lighthouse.address == "http://filed:2"
    assert load_config(settings=["lighthouse.address=null"]).lighthouse.address is None


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 30))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("replicas_count: 2", "replicas_count: unknown key; did you mean replica_count?"),
        ("max-restarts: 2", "max-restarts: unknown key; did you mean recovery.max_restarts?"),
        ("recovery: {zzz: 1}", "recovery.zzz: unknown key; the keys here are max_restarts"),
        ("nodes: 1\nnodes: 2", "line 2: nodes: the key is repeated"),
        ("nodes: two", "nodes: should be a valid integer"),
        ("nproc_per_node: all", "nproc_per_node: must be 1 to 1024, auto, cpu or gpu"),
        ("args: --lr 1", "args: should be a list"),
        ("env: [A=secret]", "env: should be a mapping"),
        ("env: {A: [secret]}", "env.A: should be text; put it in quotes"),
        ("env: {A: 'secret}", "not valid YAML"),
        ("min_replicas: 3", "min_replicas: 3 is above replica_count; lower it to 2"),
        ("replica_count: 5000", "replica_count: should be less than or equal to 4096"),
        ("nodes: 5000", "nodes: should be less than or equal to 4096"),
        ("recovery: {hang_timeout_secs: .nan}", "recovery.hang_timeout_secs: should be"),
        ("version: 2", "version: should be less than or equal to 1"),
        ("network: {ports: 30-20}", "network.ports: must run from a lower to a higher port"),
        ("curves: {loss: 'loss=(['}", "curves.loss: is not a valid regular expression"),
        ("curves: {loss: 'loss=.*'}", "curves.loss: must have one pair of brackets"),
        ("", "expected lines of `key: value`"),
        ("env:\n\tA: 1", "cannot start any token; indent with spaces"),
        ("- a", "expected lines of `key: value`"),
        (b"name: caf\xe9", "not UTF-8"),
        pytest.param(BOMB, "once aliases are expanded", id="aliases"),
        pytest.param("a: &a [*a]", "nested more than 32 deep", id="cycle"),
        pytest.param("a: " + "[" * 5000, "nested more than 32 deep", id="depth"),
        pytest.param("#" * (MAX_FILE_BYTES + 1), "at most 256 KiB", id="size"),
    ],
)
def test_a_bad_file_is_refused_by_name_and_key(job, content, message):
    with pytest.raises(UsageError) as refusal:
        load_config(job(content))
    assert str(refusal.value).startswith("jobs/job.yaml") and message in str(refusal.value)
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("keys", "method"),
    [
        ({}, None),
        ({"enable_semi_sync": "False"}, None),
        ({"enable_semi_sync": "true"}, "diloco"),
        ({"semi_sync_method": "local_sgd"}, "local_sgd"),
    ],
)
def test_what_turns_semi_sync_on(keys, method):
    assert load_config(flags=keys).semi_sync == method


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.yaml")), ids=lambda p: p.name)
def test_the_example_job_files_load(path):
    assert load_config(path).name


KEYS = [*RunConfig.model_fields, "sbatch", "assist", "pod_patch", "address", "ports", "A", ""]
YAML_BITS = st.lists(
    st.sampled_from([*"[]{}:,&*!|>'\"#?- \n\\ax1.~\0", "<<", "!!int", "null", "0x"])
)


@given(st.lists(st.sampled_from(KEYS), min_size=1, max_size=3), st.text() | YAML_BITS.map("".join))
def test_any_setting_gives_a_storable_config_or_a_usage_error(keys, value):
    with contextlib.suppress(UsageError):
        config = load_config(settings=[f"{'.'.join(keys)}={value}"])
        assert RunConfig.model_validate_json(config.model_dump_json()) == config


@given(st.text() | st.sampled_from(["../../etc", "/", "..", "-rf", "9" * 300, "a,b|c"]))
def test_any_name_gives_an_id_that_is_safe_everywhere(name):
    assert re.fullmatch(r"[a-z][a-z0-9-]{0,23}-[0-9a-f]{6}", new_run_id(name))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("nodes=2", "nodes: it cannot change while the run lives"),
        ("replica_count=3", "see `ftjobs scale`"),
        ("recovery.assist=false", "recovery.assist: it cannot change"),
        ("recovery.overlap_allreduces=true", "recovery.overlap_allreduces: it cannot change"),
        ("recovery.hang_timeout=5", "did you mean hang_timeout_secs"),
        ("recovery.hang_timeout_secs=-1", "should be greater than 0"),
        ("notify.events=[end]", "notify.events.0: should be 'ended'"),
        ("notify.urls=json://hunter2", "notify.urls: should be a list"),
    ],
)
def test_a_bad_change_to_a_live_run_is_refused_whole(setting, message):
    with pytest.raises(UsageError, match=message) as refusal:
        load_changes(["recovery.max_restarts=3", setting], {})
    assert "hunter2" not in str(refusal.value)


def test_a_change_can_unset_a_key():
    changes = load_changes(["recovery.max_restarts=null"], {"notify": {"urls": []}})
    assert changes == {"recovery": {"max_restarts": None}, "notify": {"urls": []}}
