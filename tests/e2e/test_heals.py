"""A heal finishes whatever its size and its route, and one that cannot is not tried for ever."""

import socket

import pytest

from ftjobs.model import events as ev
from ftjobs.worker.state.heal_board import SILENCE_SECS
from tests.harness import NO_TIMEOUT, Orders

# The ballast then takes longer than the timeout, and never stalls for that long.
READ_SLOWLY = """
from ftjobs.worker.state.traffic import Traffic
def count_slowly(traffic, size_bytes, count=Traffic.count, one_at_a_time=threading.Lock()):
    with one_at_a_time:
        time.sleep(size_bytes / 20e6)
    count(traffic, size_bytes)
Traffic.count = count_slowly
"""


@pytest.mark.parametrize("quorum", [[], ["--sync-quorum"]], ids=["async", "sync"])
def test_a_heal_outlasts_every_timeout(local, quorum):
    orders = Orders(local)
    run = local.train(
        *("--nproc-per-node=2", "--min-replicas=2", "--set=lighthouse.join_timeout_secs=2"),
        *("--", "--timeout-secs=3", "--state-mb=80", orders.flag, *quorum),
    )
    run.wait_training()
    # One rank is slow to gather, to fetch and to load, so the other must wait for it too.
    orders.give("0-1", "args.send_delay = 4")
    orders.wait_taken("0-1")
    orders.give("1-1-start", f"{READ_SLOWLY}\nargs.heal_delay = 4")
    run.punish("kill_one", "--group=1", "--fault=sigkill")
    run.wait_rejoined(group=1, attempt=1)

    (started,) = run.heals(attempt=1)
    assert not [failure for failure in run.events(ev.StepFailed) if failure.at > started.at]
    assert run.restarts() == [0, 1]
    run.assert_equal_weights(rank=1)
    heal = run.report()["heals"][-1]
    assert (heal["group"], heal["step"]) == (1, started.step)
    assert 160e6 < heal["bytes"] < 161e6 and heal["secs"] > 3
    assert heal["bytes_per_sec"] == pytest.approx(heal["bytes"] / heal["secs"])


def test_running_workers_wait_for_a_heal_as_long_as_ftjobs_set_says(local):
    orders = Orders(local)
    flags = ["--min-replicas=2", "--set=recovery.hang_timeout_secs=2"]
    run = local.train(*flags, "--", "--timeout-secs=2", orders.flag)
    run.wait_training()
    local.cli("set", "recovery.hang_timeout_secs=600")
    # Under the old setting the source would stop its pulses, and the healer would give up.
    orders.give("0-0", f"args.send_delay = {SILENCE_SECS + 6}")
    orders.wait_taken("0-0")
    run.punish("kill_one", "--group=1", "--fault=sigkill")
    run.wait_rejoined(group=1, attempt=1)
    assert len(run.heals(attempt=1)) == 1


LOAD_SLOWLY = "args.heal_delay = 3"
FETCH_LATE = """
from ftjobs.worker.state.transport import PrivateTransport
def fetch_late(*args, fetch=PrivateTransport.recv_checkpoint, **kwargs):
    time.sleep(1)
    return fetch(*args, **kwargs)
PrivateTransport.recv_checkpoint = fetch_late
"""
FAIL_THE_ROUND = """
def hand_over(left=[1]):
    if left and left.pop():
        manager.report_error(RuntimeError("the planted failure"))
    return state_dict()
manager._user_state_dicts["default"] = hand_over
"""
FAIL_TO_GATHER = FAIL_THE_ROUND.replace("manager.report_error", "raise ")
HANG_UP_EARLY = """
from ftjobs.network import bulk
def send_all_but_the_end(connection, pieces, send=bulk.send):
    bulk.send = send
    send(connection, list(pieces)[:-1])
bulk.send = send_all_but_the_end
"""


def test_trouble_at_either_end_of_a_heal_costs_no_timeout(local):
    orders = Orders(local)
    run = local.train("--set=lighthouse.join_timeout_secs=1.5", "--", NO_TIMEOUT, orders.flag)
    run.wait_training()
    # The source's trouble, the healer's, and the transfers that begin.
    cases = [
        ("", LOAD_SLOWLY, 1),
        (FAIL_THE_ROUND, FETCH_LATE, 1),
        (FAIL_TO_GATHER, "", 2),
        (HANG_UP_EARLY, "", 2),
    ]
    for attempt, (source, healer, heals) in enumerate(cases, 1):
        orders.give("0-0", source)
        orders.wait_taken("0-0")
        orders.give("1-0-start", healer)
        run.punish("kill_one", "--group=1", "--fault=sigkill")
        run.wait_rejoined(group=1, attempt=attempt)
        assert len(run.heals(attempt=attempt)) == heals, attempt
        assert len(run.events(ev.StateFetched, attempt=attempt)) == 1, attempt
    run.assert_equal_weights()


FAIL_ONE_TRANSFER = """
from ftjobs.worker.state.transport import PrivateTransport
def fail_once(*args, left=[1], receive=PrivateTransport.recv_checkpoint, **kwargs):
    if left and left.pop():
        raise ConnectionError("the planted failure")
    return receive(*args, **kwargs)
PrivateTransport.recv_checkpoint = fail_once
"""
ASK_LAST = """
def ask_late(self, ask=torchft.Manager.start_quorum):
    time.sleep(0.05)
    ask(self)
torchft.Manager.start_quorum = ask_late
"""


def test_a_group_heals_again_if_only_some_of_its_ranks_did(local):
    orders = Orders(local)
    run = local.train("--nproc-per-node=2", "--", NO_TIMEOUT, orders.flag)
    run.wait_training()
    orders.give("1-0-start", ASK_LAST)
    orders.give("1-1-start", FAIL_ONE_TRANSFER)
    run.punish("kill_one", "--group=1", "--fault=sigkill")
    run.wait_rejoined(group=1, attempt=1)
    assert len(run.heals(attempt=1)) == 2
    run.assert_equal_weights(rank=1)
    assert run.commits(1, attempt=1, rank=1)[0].step == run.commits(1, attempt=1, rank=0)[0].step


DOWNLOAD = """
import urllib.request
url = "http://127.0.0.1:1/data"
threading.Thread(target=urllib.request.urlopen, args=[url], daemon=True).start()
"""
CONNECT_WHILE_JOINING = """
import socket
from ftjobs.worker.state.transport import PrivateTransport
own = []
def connect_during(call):
    def connect_and_call(*args, **kwargs):
        if len(own) < 2:
            own.append(socket.create_connection(("127.0.0.1", {port})))
        return call(*args, **kwargs)
    return connect_and_call
torchft.ProcessGroupGloo._create_pg = connect_during(torchft.ProcessGroupGloo._create_pg)
PrivateTransport.recv_checkpoint = connect_during(PrivateTransport.recv_checkpoint)
"""


def first_words(server):
    with server.accept()[0] as connection:
        return connection.recv(27)


def test_the_script_keeps_its_proxy_and_its_connections(local):
    orders = Orders(local)
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(60)
        port = server.getsockname()[1]
        # It never answers, so a heal or a gRPC call that went through it would wait for ever.
        local.env |= {"no_proxy": "", "NO_PROXY": ""}
        for name in ("http_proxy", "https_proxy", "grpc_proxy"):
            local.env[name] = f"http://127.0.0.1:{port}"
        run = local.train("--", NO_TIMEOUT, orders.flag)
        run.wait_training()
        orders.give("0-0", DOWNLOAD)
        assert first_words(server) == b"GET http://127.0.0.1:1/data"

        orders.give("1-0-start", CONNECT_WHILE_JOINING.format(port=port))
        run.punish("kill_one", "--group=1", "--fault=sigkill")
        run.wait_rejoined(group=1, attempt=1)
        run.punish("kill_one", "--group=0", "--fault=sigkill")  # group 1 is interrupted
        run.wait_rejoined(group=0, attempt=1)
        orders.give("1-0", "for each in own: each.send(b'uncut')")
        assert [first_words(server), first_words(server)] == [b"uncut", b"uncut"]


def test_a_script_with_no_state_ends_the_run_and_is_told_why(local):
    run = local.train("--set=recovery.hang_timeout_secs=2", "--", NO_TIMEOUT, "--no-state")
    assert run.exit_code() == 1
    assert "its rounds keep failing: the script registered no state" in run.output()
    assert "the script registered no state" in run.status().message
    assert run.restarts() == [0, 0]


NEVER_HAND_OVER = """
def refuse():
    raise ValueError("the planted failure")
manager._user_state_dicts["default"] = refuse
"""
FAIL_EVERY_ROUND = """
def fail(*args):
    raise OSError("the planted cable")
process_group.allreduce = fail
"""


def test_heals_and_rounds_that_keep_failing_end_within_their_budget(local):
    orders = Orders(local)
    budget = [
        "--set=recovery.max_restarts_without_progress=1",
        "--set=recovery.hang_timeout_secs=3",
    ]
    run = local.train(*budget, "--", NO_TIMEOUT, orders.flag)
    run.wait_training()
    orders.give("0-0", NEVER_HAND_OVER)
    orders.wait_taken("0-0")
    run.punish("kill_one", "--group=1", "--fault=sigkill")
    reason = run.wait_event(ev.GroupAbandoned, group=1).reason
    assert "3 heals in a row" in reason and "group 0: ValueError: the planted failure" in reason
    run.wait_steps()

    orders.give("0-0", FAIL_EVERY_ROUND)
    run.wait(lambda: "OSError: the planted cable" in run.status().message, "the error in status")
    assert run.exit_code() == 1
    assert "no step can be committed" in run.output() and run.restarts() == [0, 1]
