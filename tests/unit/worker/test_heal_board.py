"""A wait for a heal must end when nobody works on it, whatever became of them."""

import threading

import pytest
from torch.distributed import HashStore

from ftjobs.worker.broken_quorums import BrokenQuorums
from ftjobs.worker.state import heal_board


@pytest.fixture
def broken():
    return BrokenQuorums()


@pytest.fixture
def board(broken):
    store = HashStore()
    return lambda: heal_board.Board(lambda: store, "heal", broken, quorum_id=7)


def test_a_wait_goes_on_while_there_are_pulses_and_ends_with_them(board, monkeypatch):
    monkeypatch.setattr(heal_board, "SILENCE_SECS", 0.3)
    healer, pulses_left = board(), list(range(100))  # they outlast the silence that is allowed
    healer.hold("fetching")
    healer.pulse()
    board().wait("fetching", on_pulse=lambda: pulses_left.pop() and healer.pulse())
    assert not pulses_left and healer.read("fetching") == 1


def test_a_wait_ends_when_its_quorum_is_broken(board, broken, monkeypatch):
    monkeypatch.setattr(heal_board, "SILENCE_SECS", 3600)
    healer, survivor = board(), board()
    healer.hold("fetching")
    healer.pulse()
    survivor.wait("fetching", on_pulse=lambda: broken.add(7))
    assert survivor.read("fetching") == 0


def test_a_store_that_never_answers_holds_nobody_up(broken, monkeypatch):
    monkeypatch.setattr(heal_board, "SILENCE_SECS", 0.05)
    connected = threading.Event()
    board = heal_board.Board(connected.wait, "heal", broken, quorum_id=7)
    board.wait("finished", 2)
    assert not board.agree("whole", True)
    connected.set()


def test_ranks_that_saw_different_things_agree_all_the_same(board):
    assert [board().agree("whole", seen) for seen in (False, True)] == [False, False]
    assert [board().agree("next", seen) for seen in (True, False)] == [True, True]
