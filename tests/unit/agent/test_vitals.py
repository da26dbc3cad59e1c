import os
import threading

import pytest

from ftjobs.agent.attempts.vitals import RankVitals
from ftjobs.model.worker_messages import Pulse


@pytest.mark.parametrize("is_ours", [True, False])
def test_another_threads_writing_is_progress_unless_it_is_our_own_save(tmp_path, is_ours):
    pulse = Pulse(idle_secs=0, waiting=False, saves_in_background=is_ours)
    rank = RankVitals(os.getpid(), active_at=0, pulse=pulse)
    rank.note_writes(now=100)
    writer = threading.Thread(target=(tmp_path / "file").write_bytes, args=[bytes(8 << 20)])
    writer.start()
    writer.join()
    rank.note_writes(now=110)
    assert rank.active_at == (0 if is_ours else 110)
