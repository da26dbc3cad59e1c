"""The job file's `setup`, as a command that runs it and then becomes another command."""

import shlex
from pathlib import Path

# A sourced script sees the arguments, and conda's `activate` would take them for its own.
_BEFORE = 'ftjobs_command=("$@"); ftjobs_directory=$PWD; set --'
# Back again, or files in the workspace could shadow the agent's imports.
_AFTER = 'cd "$ftjobs_directory"; exec "${ftjobs_command[@]}"'


def prefix(lines: list[str], workspace: Path | None) -> list[str]:
    """What goes before the command. Each line runs in the workspace, and must succeed."""
    if not lines:
        return []
    script = [_BEFORE, *([f"cd {shlex.quote(str(workspace))} || exit"] if workspace else [])]
    for number, line in enumerate(lines, 1):
        failure = f'echo "line {number} of setup failed on $HOSTNAME, with code $?" >&2; exit 1'
        script.append(f"eval {shlex.quote(line)} || {{ {failure}; }}")
    return ["bash", "-c", "\n".join([*script, _AFTER]), "setup"]
