import contextlib
import runpy
import sys
import textwrap
import threading

import pytest
import torch

from ftjobs.worker.step.counted_loops import find_counted_loop, scripts_frames


class Resumable(torch.utils.data.Sampler):
    def __iter__(self):
        return iter(range(6))

    def __len__(self):
        return 6


stop = sys.exit  # under its own name, it would count as a way out of the loop


def found_in(tmp_path, source, **names):
    """In a thread, because pytest's own loops are around the test."""
    script = tmp_path / f"train{len(list(tmp_path.iterdir()))}.py"
    script.write_text(textwrap.dedent(source))
    found, made_at = [], []

    def manager():
        made_at.extend((frame.f_code, line) for frame, line in scripts_frames())

    def step():
        found.append(find_counted_loop(made_at))
        stop()

    loader = torch.utils.data.DataLoader(range(6), shuffle=True)
    resumable = torch.utils.data.DataLoader(range(6), sampler=Resumable())
    names = {"step": step, "loader": loader, "resumable": resumable, "n": 3, "done": 0} | names
    names["manager"] = manager

    def run():
        with contextlib.suppress(SystemExit):
            runpy.run_path(str(script), names)

    (thread := threading.Thread(target=run)).start()
    thread.join()
    return found[0]


COUNTED = [
    "for _ in range(n): step()",
    "for epoch in range(1, n + 1):\n  for batch in loader:\n    step()\n    if n: continue",
    "for i, batch in enumerate(loader): step()",
    "for i in range(n):\n  if i % 2 == 0:\n    step()\n  if done: raise ValueError",
    "for seed in range(1):\n  manager()\n  for _ in range(n): step()",
    "def train():\n  step()\n  return 1\nif n:\n  for _ in range(n): train()",
    "def epoch():\n  for b in resumable: step()\ndef main():\n  for e in range(n): epoch()\nmain()",
    "with open(__file__):\n  while done < n:\n    step()\n    done += 1",
]
NOT_COUNTED = [
    "while len([]) < n: step()",
    "while done < n:\n  step()\n  done = 7",
    "for epoch in range(done, n): step()",
    "for _ in range(n):\n  step()\n  if done: break",
    "for _ in range(n):\n  step()\n  if done: exit(0)",
    "for epoch in range(n):\n  if epoch < done: continue\n  step()",
    "for epoch in range(n):\n  if epoch >= done:\n    step()",
    "for _ in range(1):\n  for batch in resumable: step()",
    "for batch in resumable: step()",
    "for batch in iter(loader): step()",
    "for _ in range(10**9): step()",
    "for seed in range(n):\n  manager()\n  while len([]) < n: step()",
    "def phase():\n  while len([]) < n: step()\nfor _ in range(n): phase()",
    "def epoch():\n  for b in loader:\n    step()\n    if done: break\nfor _ in range(n): epoch()",
    "def epoch():\n  if done: return\n  step()\nfor _ in range(n): epoch()",
    "def batches(): yield\nfor _ in range(n):\n  for batch in batches(): step()",
    "for _ in range(n):\n  def later(): step()\nlater()",
]


@pytest.mark.parametrize("source", COUNTED + NOT_COUNTED)
def test_only_a_loop_that_surely_counts_is_found(tmp_path, source):
    assert bool(found_in(tmp_path, source)) == (source in COUNTED)


def test_what_is_left_of_a_loop_is_another_loop(tmp_path):
    source = "for _ in range(n - done): step()"
    first, again, rest = (found_in(tmp_path, source, done=done) for done in (0, 0, 1))
    assert first.signature == again.signature != rest.signature and first.where == "train0.py:1"
