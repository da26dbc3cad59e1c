"""What the hooks do on a GPU, with stand-ins for CUDA's streams and events."""

import socket
import threading
from types import SimpleNamespace

import pytest
import torch

from ftjobs.model import worker_messages as messages
from ftjobs.worker.adapter import baby
from ftjobs.worker.adapter.stages import Span
from ftjobs.worker.agent_link import AgentLink
from ftjobs.worker.step import nccl, stopwatch
from ftjobs.worker.step.activity import Activity
from tests.unit.worker import fakes

ON_GPU = SimpleNamespace(is_cuda=True)


class Stream:
    """`reached_secs` is when the GPU gets to the end of what has been queued on it."""

    reached_secs = 0.0

    def record_event(self, event):
        event.secs = self.reached_secs
        return event


class Event:
    def __init__(self, enable_timing):
        self.secs = None

    def query(self):
        return True

    def elapsed_time(self, later):
        return 1000 * (later.secs - self.secs)


@pytest.mark.parametrize("on_a_side_stream", [False, True])
def test_only_a_wait_that_holds_the_gpu_up_is_taken_off_a_ranks_work(monkeypatch, on_a_side_stream):
    """Four layers take 1 s each, and each one's allreduce takes 0.5 s."""
    compute = current = Stream()
    reducing = Stream() if on_a_side_stream else compute
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: current)
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(stopwatch, "time", SimpleNamespace(monotonic=lambda: compute.reached_secs))
    watch = stopwatch.Stopwatch(fakes.manager())
    for _ in range(10):
        watch.note_compute_stream()
        for _ in range(4):
            reducing.reached_secs = compute.reached_secs = compute.reached_secs + 1
            watch.time_the_wait(reduction := fakes.reduction(ON_GPU))
            current = reducing
            with Span(*reduction.while_awaited)():
                reducing.reached_secs += 0.5
            current = compute
        compute.reached_secs = reducing.reached_secs
        watch.end_round(committed=True)
    assert watch.busy_secs == 4


def test_a_rank_says_how_many_allreduces_it_has_queued_on_the_gpu():
    activity = Activity(fakes.manager(step=7))
    for tensor in (ON_GPU, torch.zeros(1), ON_GPU):
        activity.count_on_gpu(fakes.reduction(tensor))
    assert activity.pulse().position == (7, 2)
    activity.end_round(committed=True)
    assert activity.pulse().position == (7, 0)


def test_an_allreduce_under_graph_capture_is_refused(monkeypatch):
    capturing = False
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: capturing)
    nccl.refuse_graph_capture(fakes.reduction(ON_GPU))
    capturing = True
    with pytest.raises(RuntimeError, match="turn CUDA graphs off"):
        nccl.refuse_graph_capture(fakes.reduction(ON_GPU))


@pytest.mark.parametrize("child_lives", [True, False])
def test_no_stream_waits_for_an_event_that_a_dead_child_will_never_fire(child_lives):
    event = SimpleNamespace(query=iter([False, False, True]).__next__)
    connection = SimpleNamespace(recv=lambda: (5, event))
    answers = baby._Answers(connection, SimpleNamespace(is_alive=lambda: child_lives))
    if child_lives:
        assert answers.recv() == (5, event)
    else:
        with pytest.raises(ConnectionError, match="child process has died"):
            answers.recv()


def test_pulses_go_on_while_an_order_blocks(tmp_path):
    aborting, over = threading.Event(), threading.Event()

    def pulse():
        if over.is_set():
            threading.Event().wait()
        return messages.Pulse(0, waiting=aborting.is_set())

    with socket.socket(socket.AF_UNIX) as agent:
        agent.bind(f"\0{tmp_path}")
        agent.listen()
        AgentLink(str(tmp_path), rank=0).listen(lambda _: (aborting.set(), over.wait()), pulse)
        with agent.accept()[0] as worker, worker.makefile("rb") as lines:
            worker.settimeout(60)
            worker.sendall(messages.encode(0, messages.GiveUpQuorum(1)))
            assert any(messages.decode(line)[1].waiting for line in lines)
            over.set()
