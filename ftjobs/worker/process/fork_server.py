"""The parent of a node's workers: imports torch once, forks them, and kills what they leave.

A child returns from `serve` and runs on the main stack, so it ends as any Python program does,
with atexit handlers and its own exit code. multiprocessing's fork server skips both. The server
stays single-threaded and runs no torch op: a fork after OpenMP has started hangs.

It talks JSON lines with the agent, and kills all its descendants when the agent's end closes.
"""

import contextlib
import json
import os
import select
import signal
import socket
import sys
import time
from pathlib import Path
from typing import Any

from ftjobs.worker.process import processes, script, services, warm_start
from ftjobs.worker.process.code import Code
from ftjobs.worker.process.log_pump import LogPump

Message = dict[str, Any]

# Schedulers send these to every process of a job. Acting on them is the agent's part.
_LEFT_TO_THE_AGENT = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_SWEEP_TIMEOUT_SECS = 60


def main() -> None:
    """argv: the agent's socket, then the settings as JSON."""
    agent = socket.socket(fileno=int(sys.argv[1]))
    settings = json.loads(sys.argv[2])
    for number in _LEFT_TO_THE_AGENT:
        signal.signal(number, signal.SIG_IGN)
    processes.adopt_orphans()
    processes.set_title(f"{settings['title']} fork server")
    preloaded = warm_start.Preloaded(
        settings["preload"], Code(**settings["code"]), settings["argv"]
    )
    task = _Server(agent, settings["log_limit_bytes"]).serve(preloaded.warnings)
    if task["run"] != "worker":
        processes.set_title(task["title"])
        services.run(task)
    for number in _LEFT_TO_THE_AGENT:
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    script.start(task, preloaded)


class _Server:
    def __init__(self, agent: socket.socket, log_limit_bytes: int | None) -> None:
        self._agent = agent
        self._agent_pid = os.getppid()
        self._log_limit_bytes = log_limit_bytes
        self._unread = b""
        self._pumps: dict[int, LogPump] = {}
        self._children: dict[int, LogPump] = {}
        self._thaw_at: float | None = None
        self._wakeup, self._waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(self._waker, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def serve(self, warnings: list[str]) -> Message:
        """Returns only in a child, with the task that it is to run."""
        self._send({"warnings": warnings})
        while True:
            timeout = None if self._thaw_at is None else max(0, self._thaw_at - time.monotonic())
            sources = [self._agent.fileno(), self._wakeup, *self._pumps]
            poller = select.poll()
            for fd in sources:
                poller.register(fd, select.POLLIN)
            ready = {fd for fd, _ in poller.poll(None if timeout is None else timeout * 1000)}
            for fd in ready & self._pumps.keys():
                self._pump(self._pumps[fd])
            if self._wakeup in ready:
                os.read(self._wakeup, 4096)
                self._reap()
            if self._thaw_at is not None and time.monotonic() >= self._thaw_at:
                self._signal_node(signal.SIGCONT)
                self._thaw_at = None
            if self._agent.fileno() in ready:
                for request in self._receive():
                    if self._handle(request):
                        return request

    def _receive(self) -> list[Message]:
        data = b""
        with contextlib.suppress(ConnectionError):
            data = self._agent.recv(1 << 16)
        if not data:
            self._sweep(spare=[])
            os._exit(0)
        *lines, self._unread = (self._unread + data).split(b"\n")
        return [json.loads(line) for line in lines]

    def _handle(self, request: Message) -> bool:
        """Carries out a request. Returns True in a newly forked child."""
        reply: Message = {"reply_to": request["id"]}
        if "run" in request:
            reply["pid"] = self._fork(Path(request["log"]))
            if reply["pid"] == 0:
                return True
        elif "sweep" in request:
            reply["pids"] = self._sweep(spare=request["sweep"])
        else:
            self._signal_node(signal.SIGSTOP)
            self._thaw_at = time.monotonic() + request["freeze"]
        self._send(reply)
        return False

    def _fork(self, log: Path) -> int:
        output, child_output = os.pipe()
        pid = os.fork()
        if pid:
            os.close(child_output)
            pump = LogPump(output, log, self._log_limit_bytes)
            self._pumps[output] = self._children[pid] = pump
            return pid
        processes.die_with_parent()
        os.setsid()
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.dup2(child_output, 1)
        os.dup2(child_output, 2)
        self._agent.close()
        for fd in (output, child_output, self._wakeup, self._waker):
            os.close(fd)
        for pump in self._pumps.values():
            pump.close()
        return 0

    def _pump(self, pump: LogPump) -> None:
        if not pump.finished:
            pump.pump()
            if pump.finished:
                self._pumps.pop(pump.pipe).close()

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (result := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = result
                if pump := self._children.pop(pid, None):
                    self._pump(pump)
                    code = os.waitstatus_to_exitcode(status)
                    self._send({"exited": pid, "code": code, "tail": pump.tail})

    def _sweep(self, spare: list[int]) -> list[int]:
        """Gives up on a process that even SIGKILL cannot end, such as one stuck in a driver."""
        killed: set[int] = set()
        deadline = time.monotonic() + _SWEEP_TIMEOUT_SECS
        while time.monotonic() < deadline:
            found = processes.signal_descendants(signal.SIGKILL, spare)
            if not found:
                break
            killed.update(found)
            time.sleep(0.002)
            self._reap()
        return sorted(killed)

    def _signal_node(self, number: int) -> None:
        if os.getppid() == self._agent_pid:
            os.kill(self._agent_pid, number)
        processes.signal_descendants(number)

    def _send(self, message: Message) -> None:
        with contextlib.suppress(ConnectionError):  # the next read sees that the agent is gone
            self._agent.sendall(json.dumps(message).encode() + b"\n")
