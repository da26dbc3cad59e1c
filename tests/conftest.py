import contextlib

import pytest
from hypothesis import HealthCheck, settings

from tests.clusters import kubernetes_site, slurm_site
from tests.harness import Site

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Kubernetes goes last: its idle cluster would slow the rest, and its last test maims it."""

    def turn(item):
        on_kubernetes = item.get_closest_marker("kubernetes") is not None
        return on_kubernetes, on_kubernetes and item.path.name == "test_kubernetes.py"

    items.sort(key=turn)


@pytest.fixture(autouse=True)
def no_ambient_run_settings(monkeypatch, tmp_path):
    monkeypatch.delenv("TORCHFT_LIGHTHOUSE", raising=False)
    monkeypatch.setenv("FTJOBS_HOME", str(tmp_path / "home"))


@pytest.fixture
def local(tmp_path):
    with contextlib.closing(Site(tmp_path)) as site:
        yield site


@pytest.fixture
def slurm_cluster():
    if reason := slurm_site.why_unavailable():
        slurm_site.skip_or_fail(reason)
    with slurm_site.SlurmCluster() as cluster:
        yield cluster


@pytest.fixture
def slurm(tmp_path, slurm_cluster):
    with contextlib.closing(slurm_site.SlurmSite(tmp_path, slurm_cluster)) as site:
        yield site


@pytest.fixture(scope="session")
def kubernetes_cluster():
    if reason := kubernetes_site.why_unavailable():
        slurm_site.skip_or_fail(reason)
    with kubernetes_site.open_cluster() as cluster:
        yield cluster


@pytest.fixture
def kubernetes(tmp_path, kubernetes_cluster):
    with contextlib.closing(kubernetes_site.KubernetesSite(tmp_path, kubernetes_cluster)) as site:
        yield site


@pytest.fixture(
    params=[
        "local",
        pytest.param("slurm", marks=pytest.mark.slurm),
        pytest.param("kubernetes", marks=pytest.mark.kubernetes),
    ]
)
def site(request):
    """Each back end in turn."""
    return request.getfixturevalue(request.param)
