"""Heals between two transports of this process, with clients of our own in the way."""

import contextlib
import os
import socket
import ssl
import threading
from datetime import timedelta

import pytest
import torch

from ftjobs.model.background import in_thread
from ftjobs.model.urls import LOOPBACK, split_host_port
from ftjobs.network import identity, tls
from ftjobs.worker.state import transport
from ftjobs.worker.state.traffic import Traffic
from tests.harness import wait_for

TIMEOUT = timedelta(seconds=60)
SECRET = b"the weights themselves"


class Loud:
    """Unpickling it leaves a trace."""

    def __reduce__(self):
        return os.environ.setdefault, ("UNPICKLED", "1")


@pytest.fixture
def make(monkeypatch):
    monkeypatch.setattr(transport, "_BYTES_FOR_A_STREAM", 1 << 20)
    with contextlib.ExitStack() as stack:

        def make(token="ours", traffic=None):
            made = transport.PrivateTransport(
                LOOPBACK, identity.derive(token), traffic or Traffic()
            )
            stack.callback(made.shutdown)
            return made

        yield make


def offer(source, **state):
    state = state or {"model": torch.frombuffer(bytearray(SECRET * 200_000), dtype=torch.uint8)}
    source.send_checkpoint([1], 7, {"torchft": {"step": 7}, "user": state}, TIMEOUT)
    return state


def fetch(healer, address, step=7):
    return healer.recv_checkpoint(0, address, step, TIMEOUT)["user"]


@contextlib.contextmanager
def wire(source, change=lambda piece, position: piece):
    """Yields the address of a go-between, and all that has passed it."""
    seen = []

    def pass_on(one, other, change):
        position = 0
        with contextlib.suppress(OSError):
            while piece := one.recv(1 << 16):
                seen.append(piece)
                other.sendall(change(piece, position))
                position += len(piece)
        tls.cut(other)

    def serve():
        while True:
            near = stack.enter_context(listener.accept()[0])
            far = stack.enter_context(socket.create_connection(split_host_port(source.metadata())))
            for way in ((near, far, lambda piece, _: piece), (far, near, change)):
                threading.Thread(target=pass_on, args=way, daemon=True).start()

    with contextlib.ExitStack() as stack, socket.create_server((LOOPBACK, 0)) as listener:
        in_thread(serve)
        yield f"{LOOPBACK}:{listener.getsockname()[1]}", seen
        tls.cut(listener)


def test_every_kind_of_tensor_arrives_whole_over_several_streams(make):
    tied, source, traffic = torch.randn(700, 700), make(), Traffic()
    state = offer(
        source,
        tied=[tied, tied],
        odd=[tied.t(), tied[::3, 5], torch.empty(0, 3), torch.tensor(True), tied.bfloat16()],
        complex=[torch.randn(5, dtype=torch.cfloat).conj()],
        many=[torch.full([number % 7], number) for number in range(2000)],
    )
    for healer in (make(traffic=traffic), make()):
        got = fetch(healer, source.metadata())
        torch.testing.assert_close(got, state, rtol=0, atol=0)
        assert got["tied"][0] is got["tied"][1] and got["tied"][0] is not tied
    assert 2.5 * tied.nbytes < traffic.bytes_received < 2.6 * tied.nbytes


def test_nothing_readable_travels(make):
    state = offer(source := make(), model=torch.ones(10**6), note=SECRET)
    with wire(source) as (address, seen):
        assert fetch(make(), address)["note"] == SECRET
    travelled = b"".join(seen)
    assert len(travelled) > state["model"].nbytes
    assert SECRET not in travelled and bytes(torch.ones(8).numpy()) not in travelled


@pytest.mark.parametrize("at", [300, 1100, 100_000, 1_000_000])
def test_a_changed_byte_is_noticed(make, at):
    def flip(piece, position):
        changed = bytearray(piece)
        if position <= at < position + len(piece):
            changed[at - position] ^= 1
        return changed

    offer(source := make())
    with wire(source, flip) as (address, _), pytest.raises(OSError):
        fetch(make(), address)


def test_a_caller_without_the_secret_gets_nothing(make):
    offer(source := make())
    address = split_host_port(source.metadata())
    with socket.create_connection(address, 60) as plain, contextlib.suppress(ConnectionError):
        plain.sendall(b"GET /checkpoint/7/full HTTP/1.0\r\n\r\n")
        assert len(plain.makefile("rb").read()) < 10  # an alert at most
    # They do not mind who the source is. One has no certificate, and one has another run's.
    nameless = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    for context in (nameless, tls.context(identity.derive("theirs"), ssl.PROTOCOL_TLS_CLIENT)):
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        with tls.connect(context, address, 60) as caller, pytest.raises(OSError):
            caller.sendall(transport._REQUEST.pack(7, 0))
            assert not caller.recv(1), "it was answered"
            raise ConnectionError


def test_a_healer_unpickles_nothing_from_a_source_without_the_secret(make, monkeypatch):
    def trusting(pem, side, context=tls.context):
        made = context(pem, side)
        made.verify_mode = ssl.CERT_NONE
        return made

    monkeypatch.setattr(os, "environ", {})
    with monkeypatch.context() as patch:
        patch.setattr(tls, "context", trusting)
        offer(impostor := make("theirs"), model=Loud())
    with pytest.raises(ssl.SSLCertVerificationError):
        fetch(make(), impostor.metadata())
    assert not os.environ


def test_junk_and_half_open_connections_do_not_stop_a_heal(make):
    source = make()
    with contextlib.ExitStack() as stack:

        def flood():
            for words in [b"", b"\x16", b"\x16\x03\x01\x02\x00", b"junk" * 9] * 80:
                caller = socket.create_connection(split_host_port(source.metadata()))
                stack.enter_context(caller).sendall(words)

        flood()
        state = offer(source)
        flood()
        torch.testing.assert_close(fetch(make(), source.metadata()), state)


def test_a_healer_waits_for_its_step_to_be_offered_unless_it_is_cut(make):
    source, healer = make(), make(traffic=(traffic := Traffic()))
    early = in_thread(lambda: fetch(healer, source.metadata()))
    wait_for(lambda: traffic._connections, "its call")
    traffic.cut()
    assert isinstance(early.exception(60), OSError)

    early = in_thread(lambda: fetch(healer, source.metadata()))
    wait_for(lambda: traffic._connections, "its call")
    state = offer(source)
    torch.testing.assert_close(early.result(60), state)
    with pytest.raises(OSError):
        fetch(healer, source.metadata(), step=8)
