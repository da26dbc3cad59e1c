"""Writing a run's saved state as one file."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

from ftjobs.model.errors import FtjobsError, UsageError
from ftjobs.model.terminal import printable
from ftjobs.platforms.access import Access
from ftjobs.worker.process.processes import interpreter_command


def export(access: Access, target: Path) -> int:
    if target.is_dir() or not target.parent.is_dir():
        raise UsageError(f"--to: {target} is not the name of a file in a directory that exists")
    workspace = None
    with contextlib.suppress(FtjobsError):
        workspace = access.run.config().workspace_dir
    with access.saved_states(scratch=target.parent) as folders:
        command = interpreter_command("ftjobs.worker.state.export", "main")
        result = subprocess.run(
            [*command, str(target.absolute()), *folders],
            cwd=workspace if workspace and os.path.isdir(workspace) else "/",
            capture_output=True,
            text=True,
            errors="replace",
        )
    lines = printable(result.stderr).splitlines()
    for warning in (line for line in lines if line.startswith("warning: ")):
        print(warning, file=sys.stderr)
    if result.returncode:
        raise FtjobsError(lines[-1] if lines else "the export was killed; it may lack memory")
    return int(result.stdout.split()[-1])
