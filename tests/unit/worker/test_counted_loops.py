import contextlib
import runpy
import sys
import textwrap
import threading

import pytest
import torch

from ftjobs.worker.step.counted_loops import find_counted_loop


class Resumable(torch.utils.data.Sampler):
    def __iter__(self):
        return iter(range(6))

    def __len__(self):
        return 6


def found_in(tmp_path, source, **names):
    """In a thread, because pytest's own loops are around the test."""
    script = tmp_path / f"train{len(list(tmp_path.iterdir()))}.py"
    script.write_text(textwrap.dedent(source))
    found = []

    def step():
        found.append(find_counted_loop())
        sys.exit()

    loader = torch.utils.data.DataLoader(range(6), shuffle=True)
    resumable = torch.utils.data.DataLoader(range(6), sampler=Resumable())
    names = {"step": step, "loader": loader, "resumable": resumable, "n": 3, "done": 0} | names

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
    "for _ in range(n):\n  def later(): step()\nlater()",
]


@pytest.mark.parametrize("source", COUNTED + NOT_COUNTED)
def test_only_a_loop_that_surely_counts_is_found(tmp_path, source):
    assert bool(found_in(tmp_path, source)) == (source in COUNTED)


def test_what_is_left_of_a_loop_is_another_loop(tmp_path):
    source = "for _ in range(n - done): step()"
    first, again, rest = (found_in(tmp_path, source, done=done) for done in (0, 0, 1))
    assert first.signature == again.signature != rest.signature and first.where == "train0.py:1"
