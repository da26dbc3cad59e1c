"""What a new run takes over from one that has ended."""

import contextlib
import gzip
import zlib
from pathlib import Path
from typing import Any

from ftjobs import platforms
from ftjobs.control.state import RunState
from ftjobs.history.files import has_files
from ftjobs.history.run_dir import RunDir, all_runs, has_ended, headers
from ftjobs.history.saved_states import newest_first
from ftjobs.model.config import RunConfig
from ftjobs.model.errors import FtjobsError, UsageError

# With other values for these, the old snapshot may lack what is to be run.
_CHOOSE_THE_CODE = ("workspace_dir", "script", "module", "snapshot")


def settings_of(run: RunDir, state: RunState) -> dict[str, Any]:
    """As they were at its end, with its own checkpoints named."""
    if not state.ended:
        advice = "`ftjobs resume` gives it a runner, and `ftjobs stop` ends it"
        raise UsageError(f"{run.run_id} has not ended; {advice}")
    config = run.config().with_changes({"recovery": state.changed_recovery})
    folder = str(platforms.checkpoints_of(run))
    return config.model_dump() | {"replica_count": state.replica_count, "checkpoint_dir": folder}


def inherited_by(run: RunDir, state: RunState) -> dict[str, Any]:
    """The fields of the new run's header."""
    folders = platforms.of_run(run).directory_on_nodes(run).states_to_load(state.plan)
    return {
        "continues": run.run_id,
        "earlier_states": folders[:1] if state.saves.has_own else folders,
        "doubts_checkpoints": state.saves.doubts_checkpoints or None,
        "counted_loops": sorted(state.counted_loops) or None,
    }


def require_checkpoints(run: RunDir, state: RunState, config: RunConfig) -> None:
    """Where this machine cannot tell, the runner still refuses to train from step 0."""
    directory = run.checkpoints_for(config)
    if directory == platforms.checkpoints_of(run):
        found = platforms.of_run(run).access(run).may_have_checkpoints()
        found |= config.runs_in_container and not (config.platform.remote or directory.exists())
    else:
        found = config.runs_in_container or has_files(directory) or state.saves.step > 0
    if not found:
        heirs = [other for other, header in headers(all_runs()) if header.continues == run.run_id]
        if heirs:
            raise UsageError(f"{heirs[-1].run_id} has taken over its state; continue that run")
        raise UsageError(
            f"{run.run_id} has no saved state, and no checkpoint in {directory}, so it would start "
            "from step 0; if its script keeps them elsewhere, give --set checkpoint_dir=DIR"
        )
    save = next(newest_first(run.states_to_load(state.plan)), None)
    workers = config.nproc_per_node
    misfit = save and isinstance(workers, int) and save.misfit(config.nodes * workers)
    if misfit and not has_files(directory):
        raise UsageError(f"the saved state of {run.run_id} does not fit: {misfit}")


def code_of(run: RunDir, state: RunState, config: RunConfig) -> bytes | None:
    before = run.config()
    is_same_code = all(getattr(before, key) == getattr(config, key) for key in _CHOOSE_THE_CODE)
    if not (config.snapshot and is_same_code):
        return None
    archive = run.snapshot_archive(state.snapshot)
    try:
        if gzip.decompress(code := archive.read_bytes()):
            return code
        problem = "it is empty"
    except (OSError, EOFError, zlib.error) as error:
        problem = getattr(error, "strerror", None) or "it is damaged"
    raise UsageError(f"cannot read {archive}: {problem}; --new-code takes the workspace's code")


def note_on_code(code: bytes, config: RunConfig) -> str:
    from ftjobs.jobs import preflight

    with contextlib.suppress(FtjobsError):
        if preflight.pack_code(config) == code:
            return ""
    return "it runs the earlier run's snapshot, from which the workspace differs; see --new-code"


def note_on_earlier_run(name: str | None, checkpoints: Path) -> str:
    """For someone who runs the same command the next day, and expects it to go on."""
    for run, header in reversed(list(headers(all_runs()))):
        if header.name == name and has_ended(run) and platforms.checkpoints_of(run) != checkpoints:
            with contextlib.suppress(FtjobsError):
                if platforms.of_run(run).access(run).may_have_checkpoints():
                    return (
                        f"this run starts afresh, although {run.run_id} has left checkpoints; "
                        f"`ftjobs continue {run.run_id}` goes on from them"
                    )
    return ""
