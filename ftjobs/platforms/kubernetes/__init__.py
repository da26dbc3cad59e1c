"""Kubernetes, with no operator. On a client's machine, a run's directory is a mirror."""

from collections.abc import Iterable

from ftjobs.history.run_dir import RunDir
from ftjobs.model.config import RunConfig
from ftjobs.model.findings import Finding
from ftjobs.platforms.access import Access
from ftjobs.platforms.interface import Platform
from ftjobs.platforms.kubernetes import layout


class Kubernetes(Platform):
    def access(self, run: RunDir) -> Access:
        if not (run.path / layout.SETTINGS_FILE).exists():  # the claim itself, or a copy of it
            return super().access(run)
        from ftjobs.platforms.kubernetes.access import KubernetesAccess

        return KubernetesAccess(run)

    def with_defaults(self, config: RunConfig) -> RunConfig:
        from ftjobs.platforms.kubernetes.cluster import Cluster, pinned
        from ftjobs.platforms.kubernetes.pods import for_security_level

        settings = pinned(config.kubernetes)
        settings = for_security_level(settings, Cluster(settings).security_level())
        config = config.model_copy(update={"kubernetes": settings})
        unset = config.resources.gpu is None
        return config.with_a_gpu_per_worker() if unset and config.uses_nccl else config

    def start_first_runner(self, run: RunDir) -> None:
        from ftjobs.platforms.kubernetes.access import start_in_cluster

        start_in_cluster(run)

    def directory_on_nodes(self, run: RunDir) -> RunDir:
        return layout.directory_in_pods(run.run_id)

    def checks(self, config: RunConfig, wait_secs: float) -> Iterable[Finding]:
        from ftjobs.platforms.kubernetes.checks import check_cluster

        return check_cluster(lambda: self.with_defaults(config), wait_secs)

    def adopt_runs(self, place: str) -> None:
        from ftjobs.platforms.kubernetes.access import adopt_runs

        adopt_runs(place)


PLATFORM = Kubernetes(__name__)
