"""Two corrections to TorchX's own Slurm scheduler, to which `torchx run` gives our components."""

import functools
from pathlib import Path
from typing import Any

from torchx import specs
from torchx.schedulers.api import DescribeAppResponse
from torchx.schedulers.slurm_scheduler import SlurmScheduler

from ftjobs.jobs.apps import OUTPUT_FILE


@functools.cache
def apply() -> None:
    describe, schedule = SlurmScheduler.describe, SlurmScheduler.schedule

    def describe_even_if_queued(self: SlurmScheduler, app_id: str) -> DescribeAppResponse | None:
        """On Slurm 22.05, `torchx run` submits and then dies of a KeyError if any job is queued."""
        try:
            return describe(self, app_id)
        except KeyError:
            return DescribeAppResponse(app_id=app_id, state=specs.AppState.SUBMITTED)

    def schedule_with_our_output(self: SlurmScheduler, dryrun_info: Any) -> str:
        """Its three output files would land in the workspace, unless the user has named a place."""
        request = dryrun_info.request
        output = dryrun_info.app.roles[0].metadata.get(OUTPUT_FILE)
        if output and request.job_dir is None:
            Path(output).parent.mkdir(parents=True, exist_ok=True)
            request.cmd += [f"--output={output.replace('%', '%%')}"]
            for replica in request.replicas.values():
                del replica.srun_opts["output"], replica.srun_opts["error"]
        return schedule(self, dryrun_info)

    SlurmScheduler.describe = describe_even_if_queued  # type: ignore[method-assign]
    SlurmScheduler.schedule = schedule_with_our_output  # type: ignore[method-assign]
