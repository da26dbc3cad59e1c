"""The shared file system: real files behind a layer that fills up, stalls and caches like NFS."""

import errno
import os
from pathlib import PosixPath
from types import SimpleNamespace

from tests.simulation.processes import current

_NEGATIVE_CACHE_SECS = 60


class Disk:
    def __init__(self, loop, network, over_the_network):
        self._loop, self._network = loop, network
        self._over_the_network = over_the_network
        self.full_until = 0.0
        # By host.
        self.stalled_until = {}
        self._missing_until = {}
        # The size of the history at its last fsync, and who wrote to it last.
        self.synced_size, self.last_writer = 0, None
        self.on_history_write = lambda: None

    def path(self, directory):
        disk = self

        class DiskPath(PosixPath):
            def __fspath__(self):
                disk.wait()
                return str(self)

            def exists(self):
                key, now = (current() and current().host, str(self)), disk._loop.now
                if current() and disk._missing_until.get(key, 0) > now:
                    return False
                if not (found := super().exists()):
                    disk._missing_until[key] = now + _NEGATIVE_CACHE_SECS
                return found

            def mkdir(self, *args, **options):
                disk.take_space()
                if "/logs/group-" not in str(self):  # nobody reads them
                    super().mkdir(*args, **options)

            def write_text(self, *args, **options):
                disk.take_space()
                return super().write_text(*args, **options)

        return DiskPath(directory)

    def wait(self):
        if process := current():
            self._loop.block_until(self.stalled_until.get(process.host, 0))
            if self._over_the_network:
                self._loop.block_until(self._network.isolated[process.host])

    def take_space(self):
        self.wait()
        if self._loop.time() < self.full_until:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def open(self, descriptor, mode):
        """For a new file."""
        try:
            self.take_space()
        except OSError:
            os.close(descriptor)
            raise
        return open(descriptor, mode)

    def os_for_the_history(self):
        def write(descriptor, data):
            self.on_history_write()
            self.take_space()
            self.last_writer = current()
            return os.write(descriptor, data)

        def fsync(descriptor):
            self.wait()
            self.synced_size = os.fstat(descriptor).st_size

        return SimpleNamespace(**{**vars(os), "write": write, "fsync": fsync})

    def os_for_files(self):
        return SimpleNamespace(**{**vars(os), "fsync": lambda descriptor: self.wait()})
