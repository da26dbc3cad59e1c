"""Whether a copy of the state fits. Linux grants memory that it lacks, and kills for it later."""

import contextlib
import gc
import os
import resource
from collections.abc import Iterator
from pathlib import Path

import psutil

_SHARE = 0.8
_CGROUPS = Path("/sys/fs/cgroup")
# By the controllers' names in /proc/self/cgroup: the files with the limit and with what is in use,
# and the prefix of the counters for cached files, which the kernel can take back.
_VERSIONS = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def has_room(size_bytes: int, ranks: int, granted_mb: int | None) -> bool:
    """For each of the node's `ranks`, which are taken to be like this one.

    Between two steps a rank uses less than inside one, so its peak so far is kept free.
    """
    now = psutil.Process().memory_info().rss
    peak = max(now, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10)
    free = [psutil.virtual_memory().available, *_free_in_cgroups()]
    if granted_mb := _granted_by_slurm() or granted_mb:  # it may be enforced without a cgroup
        free.append((granted_mb << 20) - ranks * now)
    return bool(ranks * (size_bytes + peak - now) <= _SHARE * min(free))


def _granted_by_slurm() -> int:
    def number(name: str) -> int:
        return int(text) if (text := os.environ.get(f"SLURM_{name}", "")).isdecimal() else 0

    return number("MEM_PER_NODE") or number("MEM_PER_CPU") * number("CPUS_ON_NODE")


def _free_in_cgroups(membership: Path = Path("/proc/self/cgroup")) -> Iterator[int]:
    """Under each limit, from this process's own up. A container sees its own at the top."""
    for line in membership.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers not in _VERSIONS:
            continue
        limit_file, usage_file, prefix = _VERSIONS[controllers]
        own = Path(path.lstrip("/"))
        for folder in (_CGROUPS / controllers / each for each in (own, *own.parents)):
            with contextlib.suppress(OSError, ValueError, KeyError):  # no limit reads as "max"
                limit, used = (int((folder / n).read_text()) for n in (limit_file, usage_file))
                counters = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                cached = (int(counters[prefix + k]) for k in ("active_file", "inactive_file"))
                yield limit - used + sum(cached)


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """With many tensors, the garbage collector would add a third to the time, and find nothing."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
