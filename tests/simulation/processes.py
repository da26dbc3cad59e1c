"""Many processes on one event loop and a virtual clock.

Every callback belongs to the process that scheduled it. A dead process's callbacks never run, and
a paused one's wait, so real code can be killed or frozen between any two of its awaits.
"""

import asyncio
import contextvars
import heapq
import itertools
import signal

_CURRENT = contextvars.ContextVar("process", default=None)
current = _CURRENT.get


class Process:
    def __init__(self, loop, name, host, parent=None):
        self.loop, self.name, self.host = loop, name, host
        self.pid = next(loop.numbers)
        self.code = None
        self.children, self.on_exit, self.handlers = [], [], {}
        # A stopped process does nothing. One that is only paused still answers gRPC's pings.
        self.paused_until = self.stopped_until = 0.0
        self._context = contextvars.Context()
        self._context.run(_CURRENT.set, self)
        if parent:
            parent.children.append(self)

    @property
    def alive(self):
        return self.code is None

    @property
    def responsive(self):
        return self.alive and self.stopped_until <= self.loop.now

    def soon(self, callback, *args):
        self.loop.call_soon(callback, *args, context=self._context)

    def start(self, work):
        return self._context.copy().run(self.loop.create_task, work)

    def run(self, main):
        """The process exits with what `main` returns."""
        self.start(main).add_done_callback(self._returned, context=self._context)
        return self

    def signal(self, number):
        if number in self.handlers:
            self.soon(*self.handlers[number])
        elif number != signal.SIGCONT:
            self.exit(-number)

    def freeze(self, secs):
        self.stopped_until = max(self.stopped_until, self.loop.now + secs)
        self.paused_until = max(self.paused_until, self.stopped_until)
        for child in self.children:
            child.freeze(secs)

    def exit(self, code):
        if self.alive:
            self.code = code
            for callback in list(self.on_exit):
                callback()
            for child in self.children:
                child.exit(-signal.SIGKILL)

    def _returned(self, task):
        if not task.cancelled():
            self.exit(task.result() or 0)


class _Task(asyncio.Task):
    """Hashed by its number, so that a set of tasks has the same order in every run of a seed."""

    def __init__(self, work, loop):
        self._number = next(loop.numbers)
        super().__init__(work, loop=loop)

    def __hash__(self):
        return self._number


class VirtualLoop(asyncio.BaseEventLoop):
    def __init__(self):
        super().__init__()
        self.now = 0.0
        # Time that the running callback has spent blocked. Its process pays for that afterwards.
        self.lag = 0.0
        self.numbers = itertools.count(1)
        self.errors = []
        self._timers, self._never, self._all_tasks = [], [], []
        self._closing = self._in_a_thread = False

    def time(self):
        return self.now + self.lag

    def block_until(self, time):
        if time > self.time() and self._in_a_thread:
            raise _Blocked(time)
        self.lag = max(self.lag, time - self.now)

    def call_at(self, when, callback, *args, context=None):
        handle = asyncio.Handle(callback, args, self, context)
        heapq.heappush(self._timers, (when, next(self.numbers), handle))
        return handle

    def later(self, secs, callback, *args):
        """For the world itself, whose callbacks belong to no process."""
        return self.call_at(self.time() + secs, callback, *args, context=contextvars.Context())

    def create_task(self, work, **_):
        task = _Task(work, self)
        self._all_tasks.append(task)
        if len(self._all_tasks) % 4096 == 0:
            self._all_tasks = [each for each in self._all_tasks if not each.done()]
        return task

    def run_in_executor(self, _, function, *args):
        """The result comes when the call's own time is up. One that blocks is made again later."""
        future = self.create_future()

        def call():
            self._in_a_thread = True
            try:
                finish, outcome = future.set_result, function(*args)
            except _Blocked as blocked:
                return self.call_at(*blocked.args, call)
            except Exception as error:
                finish, outcome = future.set_exception, error
            finally:
                self._in_a_thread = False
            self.call_at(self.time(), lambda: future.done() or finish(outcome))
            self.lag = 0.0

        self.call_soon(call)
        return future

    def add_signal_handler(self, number, *call):
        current().handlers[number] = call

    def call_exception_handler(self, context):
        # A future's message comes whenever the garbage collector runs, so it would not repeat.
        if not self._closing and "handle" in context:
            self.errors.append(context["exception"])

    def advance(self, secs):
        """Stops early at the first error."""
        end, timers = self.now + secs, self._timers
        asyncio._set_running_loop(self)
        try:
            self._run_ready()
            while timers and timers[0][0] <= end and not self.errors:
                when, _, handle = heapq.heappop(timers)
                if not handle._cancelled:
                    # Clocks tick on while code runs. Without that, a timer could be due for ever.
                    self.now = max(self.now, when) + 1e-7
                    self._ready.append(handle)
                    self._run_ready()
        finally:
            asyncio._set_running_loop(None)
        if self.errors:
            raise self.errors[0]
        self.now = max(self.now, end)

    def close(self):
        """Unwinds every task, those of dead processes too, so that none is left to complain."""
        self._closing, self.errors = True, []
        self._ready.extend(self._never)
        while tasks := [task for task in self._all_tasks if not task.done()]:
            self._ready.extend(handle for *_, handle in self._timers if _is_parked(handle))
            self._timers = []
            for task in tasks:
                task.cancel()
            self.advance(0)
        super().close()

    def _run_ready(self):
        ready = self._ready
        while ready:
            handle = ready.popleft()
            if handle._cancelled:
                continue
            process = None if self._closing else handle._context.get(_CURRENT)
            if process and process.code is not None:
                self._never.append(handle)
            elif process and process.paused_until > self.now:
                parked = _Parked(handle._callback, handle._args, self, handle._context)
                parked.original = handle
                heapq.heappush(self._timers, (process.paused_until, next(self.numbers), parked))
            else:
                handle._run()
                if self.lag and process:
                    process.paused_until = self.now + self.lag
                self.lag = 0.0


class _Blocked(BaseException):
    pass


class _Parked(asyncio.Handle):
    """A paused process's callback. Cancelling the original still cancels it."""

    def _run(self):
        if not self.original._cancelled:
            self.original._run()


def _is_parked(handle):
    return isinstance(handle, _Parked)
