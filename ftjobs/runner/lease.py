"""One runner at a time. A generation is claimed by mkdir, which is atomic on NFS too."""

import asyncio
import contextlib
import math
import os
import socket
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from ftjobs.history.files import write_atomically
from ftjobs.history.run_dir import RunDir, RunnerRecord
from ftjobs.model.client_messages import GetStatus
from ftjobs.model.errors import (
    DamagedFileError,
    FtjobsError,
    RunnerAliveError,
    UnreachableError,
)
from ftjobs.network.rpc import call_runner

_RENEW_SECS = 1
_EXPIRY_SECS = 5


class SupersededError(FtjobsError):
    """Another runner has taken over, and this one must touch nothing more."""


async def claim(run: RunDir, has_lost_its_job: Callable[[RunnerRecord], bool]) -> int:
    """Takes the next generation, and returns its number.

    A live runner is deposed if its job has ended, because it is about to be killed.
    """
    while True:
        latest = run.latest_generation()
        is_alive = latest > 0 and not await _is_gone(run, latest)
        if is_alive:
            record = run.runner_record(latest)
            if record is None or not await asyncio.to_thread(has_lost_its_job, record):
                where = f" on {record.host}" if record else ""
                raise RunnerAliveError(f"{run.run_id} already has a live runner{where}")
        # If another runner is quicker, it is judged in turn, since it may have lost its job too.
        with run.writing(), contextlib.suppress(FileExistsError):
            run.generation_dir(latest + 1).mkdir(parents=True)
            break
    if is_alive:
        await asyncio.sleep(2 * _RENEW_SECS)  # by then it has seen the claim, and writes no more
    return latest + 1


class Lease:
    """A claimed generation. Its record tells agents and clients where this runner is."""

    def __init__(
        self, run: RunDir, generation: int, address: str, job: tuple[str, str] | None
    ) -> None:
        self._run = run
        self.generation = generation
        self.predecessor = run.runner_record(generation - 1) if generation > 1 else None
        self._record = RunnerRecord(
            address=address,
            host=socket.gethostname(),
            pid=os.getpid(),
            machine=_machine(),
            process_started=_started(os.getpid()) or 0,
            job_name=job and job[0],
            job_id=job and job[1],
        )
        self._renewed_at = -math.inf
        with run.writing():
            try:
                run.write_runner_record(generation, self._record)
            except OSError:
                run.generation_dir(generation).rmdir()  # or the next runner would wait for a pulse
                raise
        names = (f"runners/{generation}/runner.json", "token", "config.json")
        self._files = {run.path / name: (run.path / name).read_bytes() for name in names}

    def repair_files(self) -> None:
        """Without these, nobody could reach this runner or take over from it."""
        for path, content in self._files.items():
            with contextlib.suppress(OSError):
                now = path.read_bytes()
                if b"\0" in now or (now != content and content.startswith(now)):
                    write_atomically(path, content, mode=path.stat().st_mode & 0o777)

    def renew(self) -> None:
        """Raises if another runner has taken over, as it can while this one is frozen.

        It is cheap enough to call before every write.
        """
        if time.monotonic() - self._renewed_at < _RENEW_SECS:
            return
        began_at = time.monotonic()
        with contextlib.suppress(OSError):
            _pulse_file(self._run, self.generation).write_text(str(began_at))
        # After the write, which can stall for long.
        if self._run.latest_generation() > self.generation:
            raise SupersededError(f"another runner has taken over {self._run.run_id}")
        self._renewed_at = began_at

    def release(self) -> None:
        self._record.released = True
        with contextlib.suppress(OSError):
            self._run.write_runner_record(self.generation, self._record)


async def _is_gone(run: RunDir, generation: int) -> bool:
    if record := run.runner_record(generation):
        if record.released:
            return True
        if record.machine == _machine():
            return _started(record.pid) != record.process_started
        with contextlib.suppress(UnreachableError, DamagedFileError):
            await asyncio.to_thread(call_runner, record.address, run.token(), GetStatus(), 2)
            return False
    # An unreachable runner may be alive, and then it keeps changing its pulse file. We watch for a
    # change and not for a time, because the two clocks may differ.
    pulse = _read_pulse(run, generation)
    deadline = time.monotonic() + _EXPIRY_SECS
    while time.monotonic() < deadline:
        await asyncio.sleep(_RENEW_SECS / 2)
        if _read_pulse(run, generation) != pulse:
            return False
    return True


def _pulse_file(run: RunDir, generation: int) -> Path:
    return run.generation_dir(generation) / "pulse"


def _read_pulse(run: RunDir, generation: int) -> str | None:
    try:
        return _pulse_file(run, generation).read_text()
    except FileNotFoundError:
        return None


def _machine() -> str:
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')}"


def _started(pid: int) -> float | None:
    """When the process started, in seconds after boot. That tells it from a reuse of its pid."""
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        if process.status() != psutil.STATUS_ZOMBIE:
            return round(process.create_time() - psutil.boot_time(), 2)
    return None
