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

_KUBERNETES = contextlib.ExitStack()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests run side by side, so the long kinds start first and the short ones fill the end.

    The Kubernetes tests share one cluster and so one worker. The last of them maims that cluster.
    """

    def turn(item):
        if item.get_closest_marker("kubernetes"):
            item.add_marker(pytest.mark.xdist_group("kubernetes"))
            return 0, item.path.name == "test_kubernetes.py"
        return 1 if item.get_closest_marker("slurm") else 2, "unit" in item.path.parts

    items.sort(key=turn)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(nextitem):
    try:
        return (yield)
    finally:
        if not (nextitem and nextitem.get_closest_marker("kubernetes")):
            _KUBERNETES.close()  # an idle cluster would slow the other tests


@pytest.fixture(autouse=True)
def no_ambient_run_settings(monkeypatch, tmp_path):
    monkeypatch.delenv("TORCHFT_LIGHTHOUSE", raising=False)
    monkeypatch.setenv("FTJOBS_HOME", str(tmp_path / "home"))


@pytest.fixture
def local(tmp_path):
    with contextlib.closing(Site(tmp_path)) as site:
        yield site


@pytest.fixture
def slurm_cluster(request):
    """A parameter adds lines to slurm.conf."""
    if reason := slurm_site.why_unavailable():
        slurm_site.skip_or_fail(reason)
    with slurm_site.SlurmCluster(settings=getattr(request, "param", "")) as cluster:
        yield cluster


@pytest.fixture
def slurm(tmp_path, slurm_cluster):
    with contextlib.closing(slurm_site.SlurmSite(tmp_path, slurm_cluster)) as site:
        yield site


@pytest.fixture(scope="session")
def kubernetes_cluster():
    if reason := kubernetes_site.why_unavailable():
        slurm_site.skip_or_fail(reason)
    return _KUBERNETES.enter_context(kubernetes_site.open_cluster())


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
    """Each platform in turn."""
    return request.getfixturevalue(request.param)
