"""Frozen copies of a workspace's code, as an archive and unpacked in the run's directory."""

import gzip
import io
import os
import shutil
import tarfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from ftjobs.history import git_files
from ftjobs.history.files import write_atomically
from ftjobs.history.run_dir import RunDir, home
from ftjobs.history.sources import is_an_environment
from ftjobs.model.errors import UsageError

MAX_MB = 100
MAX_FILES = 20_000
_NEVER = (".git", "__pycache__")


def pack(workspace: Path, script: Path | None, left_out: Sequence[Path] = ()) -> bytes:
    """The same files always give the same bytes. `script` goes in even if it is ignored."""
    archive = io.BytesIO()
    try:
        paths = _within_limits(workspace, {home().resolve(), *(p.resolve() for p in left_out)})
        if script and not any(script.is_relative_to(path) for path in paths):
            paths.append(script)
        with (
            gzip.GzipFile(fileobj=archive, mode="wb", compresslevel=1, mtime=0) as packed,
            tarfile.open(fileobj=packed, mode="w") as tar,
        ):
            for path in paths:
                _add(tar, workspace, path)
    except OSError as error:
        raise UsageError(f"snapshot: cannot read {error.filename}: {error.strerror}") from None
    return archive.getvalue()


def next_number(run: RunDir) -> int:
    archives = run.snapshot(0).parent.glob("[0-9]*.tar.gz")
    return max((int(path.name.partition(".")[0]) for path in archives), default=0) + 1


def keep(run: RunDir, number: int, archive: bytes) -> None:
    with run.writing():
        run.snapshot(number).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(run.snapshot_archive(number), archive)


def unpack(run: RunDir, number: int) -> None:
    """A snapshot that is there already may be in use, so it is never replaced."""
    draft = run.snapshot(number).with_name(f".{number}")
    with run.writing(), tarfile.open(run.snapshot_archive(number)) as tar:
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        tar.extraction_filter = getattr(tarfile, "tar_filter", None)  # early 3.10 and 3.11 lack it
        tar.extractall(draft)
        draft.rename(run.snapshot(number))


def _within_limits(workspace: Path, left_out: set[Path]) -> list[Path]:
    paths: list[Path] = []
    counts: Counter[str] = Counter()
    sizes: Counter[str] = Counter()
    total = 0
    is_below_a_top = git_files.repository_of(workspace) not in (None, workspace.resolve())
    wanted = git_files.not_ignored(workspace) if is_below_a_top else None
    for path in _walk(workspace, wanted, left_out):
        top, size = path.relative_to(workspace).parts[0], path.stat().st_size
        paths.append(path)
        counts[top], sizes[top], total = counts[top] + 1, sizes[top] + size, total + size
        if total > MAX_MB * 10**6 or len(paths) > MAX_FILES:
            limit = f"{MAX_FILES:,} files" if paths[MAX_FILES:] else f"{MAX_MB} MB"
            by = counts if paths[MAX_FILES:] else sizes
            raise UsageError(
                f"snapshot: {workspace} has more than {limit}, above all in "
                f"{by.most_common(1)[0][0]}; list what is not code in .gitignore, or choose "
                "another workspace_dir"
            )
    return paths


def _walk(directory: Path, wanted: set[Path] | None, left_out: set[Path]) -> Iterator[Path]:
    """Files, and links to directories. Sockets and broken links are no code.

    `wanted` is None until git has a say.
    """
    if (directory / ".git").exists() or (wanted is None and (directory / ".gitignore").is_file()):
        wanted = git_files.not_ignored(directory)
    for path in sorted(directory.iterdir()):
        if path.name in _NEVER or (wanted is not None and path not in wanted):
            continue
        is_dir = path.is_dir()
        if path.is_file() or (is_dir and path.is_symlink()):
            yield path
        elif is_dir and not (path.resolve() in left_out or is_an_environment(path)):
            yield from _walk(path, wanted, left_out)


def _add(tar: tarfile.TarFile, workspace: Path, path: Path) -> None:
    entry = tarfile.TarInfo(str(path.relative_to(workspace)))
    if path.is_dir():
        entry.type, entry.linkname = tarfile.SYMTYPE, str(target := path.resolve())
        if target.is_relative_to(workspace.resolve()):
            entry.linkname = os.path.relpath(target, path.parent.resolve())
        tar.addfile(entry)
    else:
        content = path.read_bytes()
        entry.size, entry.mode = len(content), path.stat().st_mode & 0o755
        tar.addfile(entry, io.BytesIO(content))
