import pytest

from ftjobs.history.rank_logs import ALL_LOGS, LogReader
from ftjobs.history.run_dir import RunDir
from ftjobs.platforms.kubernetes import mirroring

LOG = "logs/group-0/attempt-0/rank-0.log"
PATTERNS = [mirroring.HISTORY, ALL_LOGS]


@pytest.fixture
def claim(tmp_path):
    (tmp_path / "claim" / LOG).parent.mkdir(parents=True)
    return tmp_path / "claim"


@pytest.fixture
def mirror(tmp_path):
    return tmp_path / "mirror"


def sync(claim, mirror):
    """Returns each batch."""
    batches, more = [], True
    while more:
        changes, more = mirroring.changes(claim, PATTERNS, mirroring.marks(mirror, PATTERNS))
        for change in changes:
            mirroring.apply(mirror, change)
        batches.append(changes)
    return batches


def test_only_new_whole_records_travel(claim, mirror):
    history = claim / mirroring.HISTORY
    history.write_text("one\ntw")
    sync(claim, mirror)
    assert (mirror / mirroring.HISTORY).read_text() == "one\n"
    assert sync(claim, mirror) == [[]]
    history.write_text("one\nthree\n")  # as the next runner would
    assert [change.offset for change in sync(claim, mirror)[0]] == [4]
    assert (mirror / mirroring.HISTORY).read_text() == "one\nthree\n"


def test_a_large_log_comes_in_batches(claim, mirror):
    content = b"".join(b"line %d\n" % number for number in range(900_000))
    (claim / LOG).write_bytes(content)
    assert len(sync(claim, mirror)) == 3
    assert (mirror / LOG).read_bytes() == content


def test_a_follower_sees_each_line_once_across_rotations(claim, mirror):
    reader, seen, log = LogReader(RunDir(mirror)), [], claim / LOG
    log.touch()
    for number in range(0, 9, 3):
        for line in range(number, number + 3):
            with log.open("a") as file:
                print(line, file=file)
            if line % 3 < 2:  # the third is written just before the rotation
                sync(claim, mirror)
                seen += [int(line.text) for line in reader.read()]
        log.replace(f"{log}.1")
        log.touch()
    sync(claim, mirror)
    assert seen + [int(line.text) for line in reader.read()] == list(range(9))


@pytest.mark.parametrize("path", ["token", "logs/../token", "/tmp/x", "kubernetes.json"])
def test_a_pod_can_write_only_the_history_and_logs(mirror, path):
    with pytest.raises(ValueError, match="not a file of a run"):
        mirroring.apply(mirror, mirroring.Change(path=path, offset=0, packed=""))
