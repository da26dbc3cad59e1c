import pytest


def failures(result):
    return [
        line.removeprefix("FAIL  ")
        for line in result.stdout.splitlines()
        if line.startswith("FAIL")
    ]


def test_a_broken_installation_and_missing_gpus_are_explained(local):
    second = local.directory / "torchft-0.2.0.dist-info"
    second.mkdir()
    (second / "METADATA").write_text("Name: torchft\nVersion: 0.2.0\n")
    newer = local.directory / "torch-2.110.0.dist-info"
    newer.mkdir()
    (newer / "METADATA").write_text("Name: torch\nVersion: 2.110.0\n")
    (local.directory / "own.py").write_text("dist.init_process_group(enable_reconfigure = True)")
    (local.directory / "torchft.py").write_text("raise ImportError('opentelemetry is too new')")
    flags = [
        f"--env=PYTHONPATH={local.directory}",
        "--env=CUDA_VISIBLE_DEVICES=",
        "--set=resources.gpu=1",
        "--set=health_check=no-such-tool",
    ]
    result = local.cli("doctor", "own.py", "--scheduler=local", *flags, code=1)
    assert [subject.split(":")[0] for subject in failures(result)] == [
        "torchft imports",
        "only one distribution of torchft is installed",
        "health_check passes on a compute node",
        "the compute nodes see their GPUs",
    ]
    assert "pip install 'opentelemetry-sdk<1.46'" in result.stdout
    notes = [line[6:] for line in result.stdout.splitlines() if line.startswith("note")]
    assert [each.split(",")[0] for each in notes] == [
        "survivors wait for a lost group until their process group's timeout",
        "survivors drop the step in which a group is lost",
        "torch 2.110.0 is untested; ftjobs has run on 2.11",
    ]
    assert not list(local.home.iterdir())


@pytest.mark.slurm
def test_a_healthy_cluster_passes(slurm):
    result = slurm.cli("doctor", "--nproc-per-node=2")
    assert "share the run directory: sln1, sln2" in result.stdout
    assert "see their GPUs: 2 each" in result.stdout


@pytest.mark.slurm
def test_a_cluster_with_a_private_home_bad_names_or_a_firewall_does_not(slurm):
    (slurm.directory / "torchft.py").touch()  # the real import is checked above, and is slow
    doctor = ["doctor", f"--env=PYTHONPATH={slurm.directory}"]
    slurm.home.mkdir()
    slurm.cluster.on("slhead", "mount", "-t", "tmpfs", "tmpfs", slurm.home)
    result = slurm.cli(*doctor, code=1)
    slurm.cluster.on("slhead", "umount", slurm.home)
    assert failures(result) == ["the compute nodes share the run directory"]
    assert "set FTJOBS_HOME" in result.stdout

    blocked = ["prohibit", "to", "10.77.0.1", "ipproto", "tcp", "dport", "22000"]
    slurm.cluster.on("sln1", "ip", "rule", "add", *blocked)
    slurm.cluster.on("sln2", "hostname", "unlisted")
    result = slurm.cli(*doctor, "--set=network.ports=22000-22000", code=1)
    assert "sln1 cannot connect to 10.77.0.1:22000" in result.stdout
    assert "sln1 cannot resolve or reach unlisted" in result.stdout

    # With an interface named, torchft's servers are found by address.
    slurm.cluster.control("add-fabric")
    assert "ok    the compute nodes resolve and reach each other" in (
        slurm.cli(*doctor, "--set=network.interface=slib0").stdout
    )
