"""Who can reach a run. The callers are our own, and so are the runs."""

import contextlib
import re
import socket

import psutil

from ftjobs.model import events as ev
from ftjobs.model.urls import LOOPBACK, split_host_port
from tests.harness import NO_TIMEOUT, Orders

TELL_THE_PORT = "print('heals at', manager._checkpoint_transport.metadata())"
JUNK = [b"", b"\x16\x03\x01\x02\x00", b"GET /checkpoint/9/full HTTP/1.0\r\n\r\n"]


def listeners(site):
    sockets = (each for process in site.own_processes() for each in process.net_connections("tcp"))
    return {each.laddr for each in sockets if each.status == psutil.CONN_LISTEN}


def test_a_run_on_one_machine_keeps_to_loopback_and_heals_through_junk(local):
    orders = Orders(local)
    run = local.train("--nproc-per-node=2", "--", NO_TIMEOUT, orders.flag)
    run.wait_training()
    found = listeners(local)
    # Each rank alone has three: for heals, for Gloo, and a store.
    assert len(found) > 12 and {each.ip.removeprefix("::ffff:") for each in found} == {LOOPBACK}

    orders.give("0-0", TELL_THE_PORT)
    heals = run.wait(lambda: re.search(r"heals at (\S+:\d+)", "\n".join(run.lines(0))), "its port")
    with contextlib.ExitStack() as stack:
        for address in (heals[1], run.dir.runner_record().address):
            for words in JUNK * 60:
                stack.enter_context(socket.create_connection(split_host_port(address))).send(words)
        run.punish("kill_one", "--group=1", "--fault=sigkill")
        run.wait_rejoined(group=1, attempt=1)
    assert len(run.heals(attempt=1)) == 1 and run.restarts() == [0, 1]
    run.assert_equal_weights(rank=1)
    assert "andshake" not in run.output()

    secrets = (run.dir.token().encode(), b"PRIVATE KEY")
    files = [path for path in run.dir.path.rglob("*") if path.is_file() and path.name != "token"]
    assert not [path for path in files if any(each in path.read_bytes() for each in secrets)]


OWN_TRANSPORT = """
import functools
from torchft.checkpointing import HTTPTransport
class Own(HTTPTransport):
    def recv_checkpoint(self, **request):
        print("fetching my own way")
        return super().recv_checkpoint(**request)
own = Own(timedelta(seconds=60), 0)
torchft.Manager = functools.partial(torchft.Manager, checkpoint_transport=own)
"""


def test_a_script_keeps_its_own_transport_and_is_told_what_that_means(local):
    orders = Orders(local)
    for group in (0, 1):
        orders.give(f"{group}-0-start", OWN_TRANSPORT)
    local.env |= {"http_proxy": f"http://{LOOPBACK}:1", "no_proxy": "", "NO_PROXY": ""}
    run = local.train("--", "--steps=3", orders.flag)
    assert run.exit_code() == 0 and "fetching my own way" in "".join(run.lines())
    assert "checkpoint_transport of its own" in run.events(ev.HooksInstalled)[0].losses[0]
    run.assert_equal_weights()
