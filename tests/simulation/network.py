"""Cables that can be cut, and the part of `grpc.aio` that ftjobs uses, carried over them."""

import asyncio
import collections
from types import SimpleNamespace

import grpc

from tests.simulation.processes import current

_FIRST_RESEND_SECS, _LAST_RESEND_SECS = 0.2, 15
_CONNECT_SECS = 3
_PING_SECS = 5


def _error(code=grpc.StatusCode.UNAVAILABLE):
    return grpc.aio.AioRpcError(code, grpc.aio.Metadata(), grpc.aio.Metadata(), code.name)


class Network:
    def __init__(self, loop):
        self.loop = loop
        self.servers = {}
        # Until when a host is cut off from all others, and a direction between two hosts is.
        self.isolated = collections.defaultdict(float)
        self.cut = collections.defaultdict(float)

    def passes(self, source, target):
        now = self.loop.now
        return source == target or (
            self.isolated[source] <= now >= self.isolated[target]
            and self.cut[source, target] <= now
        )

    def connects(self, one, other):
        return self.passes(one, other) and self.passes(other, one)

    def send(self, is_open, deliver, wait=_FIRST_RESEND_SECS):
        """As TCP does, it tries less and less often, so a message can come long after a cut."""
        if is_open():
            deliver()
        else:
            self.loop.later(wait, self.send, is_open, deliver, min(2 * wait, _LAST_RESEND_SECS))

    def server(self, handlers=(), options=()):
        server = Server(self)
        server.handlers = next(iter(handlers), None)
        return server

    def channel(self, address, options=()):
        return Channel(self, address)


class Server:
    def __init__(self, network):
        self._network = network
        self.process = current()
        self.port = 1000 + next(network.loop.numbers)
        self.calls = {}
        self.process.on_exit.append(self._close)

    def add_insecure_port(self, address):
        return self.port

    def add_secure_port(self, address, credentials):
        return self.port

    def handler(self, method):
        return self.handlers.service(SimpleNamespace(method=method))

    async def start(self):
        self._network.servers[self.port] = self

    async def stop(self, grace):
        if grace:
            await asyncio.sleep(grace)
        self._close()

    def serve(self, work, finish):
        """`finish` gets the answer, or None if the call ends without one."""
        task = self.process.start(work)
        self.calls[task] = finish

        def done(_):
            answer = None if task.cancelled() else task.result()
            if self.calls.pop(task, None):
                finish(answer)

        task.add_done_callback(done, context=self.process._context)
        return task

    def _close(self):
        self._network.servers.pop(self.port, None)
        calls, self.calls = self.calls, {}
        for task, finish in calls.items():
            task.cancel()
            finish(None)


class Channel:
    def __init__(self, network, address):
        self.network, self.process = network, current()
        host, _, port = address.rpartition(":")
        self.here, self.port = self.process.host, int(port)
        self.there = self.here if host == "127.0.0.1" else host
        self._streams = []

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self.close()

    async def close(self):
        for stream in self._streams:
            stream.hang_up()

    def is_open(self):
        return self.network.connects(self.here, self.there)

    def unary_unary(self, method):
        async def call(body, timeout=None, metadata=()):
            network, reply, serving = self.network, asyncio.Future(), []

            def settle(answer, code=grpc.StatusCode.UNAVAILABLE):
                if not reply.done():
                    reply.set_result(code if answer is None else answer)

            def is_open():
                return reply.done() or self.is_open()

            def arrive():
                if reply.done():
                    return
                if not (server := network.servers.get(self.port)):
                    return settle(None)
                work = server.handler(method).unary_unary(body, _Context(metadata))
                answer = lambda body: network.send(is_open, lambda: settle(body))  # noqa: E731
                serving.append(server.serve(work, answer))

            network.send(is_open, arrive)
            late = grpc.StatusCode.DEADLINE_EXCEEDED
            timer = timeout and network.loop.later(timeout, settle, None, late)
            try:
                answer = await reply
            finally:
                for each in (timer, *serving):
                    if each:
                        each.cancel()
            if isinstance(answer, grpc.StatusCode):
                raise _error(answer)
            return answer

        return call

    def stream_stream(self, method):
        def call(metadata=()):
            self._streams.append(Stream(self, method, metadata))
            return self._streams[-1]

        return call


class _Pipe:
    """One direction of a stream. None ends it."""

    def __init__(self, network, source, target):
        self._network, self._ends = network, (source, target)
        self._in_flight = collections.deque()
        self.arrived = asyncio.Queue()

    def put(self, body):
        self._in_flight.append(body)
        if len(self._in_flight) == 1:
            self._network.send(lambda: self._network.passes(*self._ends), self._arrive)

    def _arrive(self):
        while self._in_flight:
            self.arrived.put_nowait(self._in_flight.popleft())


class _Context:
    def __init__(self, metadata, stream=None):
        self._metadata, self._stream = metadata, stream

    def invocation_metadata(self):
        return self._metadata

    async def read(self):
        return await self._stream.up.arrived.get() or grpc.aio.EOF

    async def write(self, body):
        self._stream.down.put(body)

    async def abort(self, code, details):
        raise asyncio.CancelledError


class Stream:
    def __init__(self, channel, method, metadata):
        network, self._channel = channel.network, channel
        self.up = _Pipe(network, channel.here, channel.there)
        self.down = _Pipe(network, channel.there, channel.here)
        self._server, self._closed, self._missed_pings = None, False, 0
        channel.process.on_exit.append(self.hang_up)
        if not channel.is_open():
            network.loop.later(_CONNECT_SECS, self.down.arrived.put_nowait, None)
        elif server := network.servers.get(channel.port):
            self._server = server
            work = server.handler(method).stream_stream(None, _Context(metadata, self))
            server.serve(work, lambda _: self.down.put(None))
            network.loop.later(_PING_SECS, self._ping)
        else:
            self.down.arrived.put_nowait(None)

    async def write(self, body):
        self.up.put(body)

    def __aiter__(self):
        return self

    async def __anext__(self):
        if (body := await self.down.arrived.get()) is None:
            raise _error()
        return body

    def hang_up(self):
        if not self._closed:
            self._closed = True
            self._channel.process.on_exit.remove(self.hang_up)
            if self._server:
                self.up.put(None)

    def _ping(self):
        answered = self._channel.is_open() and self._server.process.responsive
        self._missed_pings = 0 if answered else self._missed_pings + 1
        if self._missed_pings == 2:
            self.down.arrived.put_nowait(None)
        elif not self._closed:
            self._channel.network.loop.later(_PING_SECS, self._ping)
