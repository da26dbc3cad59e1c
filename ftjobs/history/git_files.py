"""Asks git which files of a directory it does not ignore."""

import os
import subprocess
import tempfile
from pathlib import Path

from ftjobs.model.errors import UsageError

# A git hook sets them, for a repository that need not be the workspace's.
_OF_ANOTHER_REPOSITORY = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")


def repository_of(directory: Path) -> Path | None:
    """None also if the repository ignores the directory, since its rules would leave nothing."""
    real = directory.resolve()
    top = next((each for each in (real, *real.parents) if (each / ".git").exists()), None)
    if top and top != real:
        name = f"./{real.relative_to(top)}"
        return None if _ask(top, top, "check-ignore", "--no-index", name) else top
    return top


def not_ignored(directory: Path) -> set[Path]:
    """Files, nested repositories, and the directories that lead to them. Some may be deleted."""
    top = repository_of(directory) or directory.resolve()
    listing = _ask(top, directory, "ls-files", "-coz", "--exclude-standard")
    found: set[Path] = set()
    for name in filter(None, listing.split("\0")):
        path = directory / name
        while path != directory and path not in found:
            found.add(path)
            path = path.parent
    return found


def _ask(top: Path, directory: Path, *question: str) -> str:
    answer = _git(directory, *question) if (top / ".git").exists() else None
    if answer is None or answer.returncode > 1:
        # Git reads .gitignore only for a repository. An empty one stands in for one it cannot use.
        with tempfile.TemporaryDirectory() as empty:
            _git(Path(empty), "init", "--bare")
            answer = _git(directory, f"--git-dir={empty}", f"--work-tree={top}", *question)
    if answer.returncode > 1:  # 1 is check-ignore's "no"
        reason = answer.stderr.decode(errors="replace").strip()
        raise UsageError(f"snapshot: git cannot list {directory}: {reason}")
    return os.fsdecode(answer.stdout)


def _git(directory: Path, *args: str) -> subprocess.CompletedProcess[bytes]:
    env = {name: value for name, value in os.environ.items() if name not in _OF_ANOTHER_REPOSITORY}
    try:
        return subprocess.run(["git", "-C", directory, *args], env=env, capture_output=True)
    except FileNotFoundError:
        raise UsageError("snapshot: install git, which says what .gitignore leaves out") from None
