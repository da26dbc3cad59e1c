import os
import subprocess

import pytest

from ftjobs.history import snapshots
from ftjobs.history.rank_logs import LogReader
from ftjobs.history.run_dir import RunDir, home
from ftjobs.model.config import RunConfig
from ftjobs.model.errors import UsageError
from ftjobs.worker.process import log_pump


def make(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode())


def frozen(workspace, script=None):
    run = RunDir(home() / "run")
    number = snapshots.next_number(run)
    snapshots.keep(run, number, snapshots.pack(workspace, script))
    snapshots.unpack(run, number)
    return run.snapshot(number)


def files_in(root):
    return sorted(str(path.relative_to(root)) for path in root.rglob("*") if path.is_file())


def test_a_snapshot_has_the_files_that_git_would(tmp_path):
    rules = {
        ".gitignore": "\ufeff*.pt\r\n# a comment\r\n/project/top.txt\r\nwandb/\r\n",
        "project/.gitignore": "data/*\n!data/keep.py\n*.log",
        "project/a/.gitignore": "!wanted.pt\n",
    }
    names = "é $x.py,top.txt,a/top.txt,a/wanted.pt,b.pt,data/keep.py,data/big"
    names += ",a/wandb/x,wandb.py,a/x.log"
    make(tmp_path / "repo", rules | {f"project/{name}": name for name in names.split(",")})
    workspace = tmp_path / "repo" / "project"
    subprocess.run(["git", "init", "-q", workspace.parent], check=True)
    listed = subprocess.check_output(
        ["git", "ls-files", "-zo", "--exclude-standard"], cwd=workspace
    )
    assert files_in(frozen(workspace)) == sorted(listed.decode().split("\0")[:-1])
    assert "b.pt" in files_in(frozen(workspace, script=workspace / "b.pt"))


def git(directory, *args):
    subprocess.run(["git", "-C", directory, *args], check=True, capture_output=True)


@pytest.mark.parametrize("repository", [None, "its own", "ignores it", "broken"])
@pytest.mark.parametrize("rules", ["*\n!*/\n!*.py", ".gitignore\n[a-Z]*.txt\n*.txt"])
def test_rules_are_read_as_git_reads_them(tmp_path, repository, rules):
    workspace = tmp_path / "work"
    make(workspace, {".gitignore": rules, "a.py": "", "lib/b.py": "", "lib/c.txt": ""})
    if repository == "broken":
        make(workspace, {".git": "gitdir: /moved/away"})
    elif repository:
        make(tmp_path, {".gitignore": "work/"})
        git(workspace if repository == "its own" else tmp_path, "init")
    assert files_in(frozen(workspace)) == ["a.py", "lib/b.py"]


def test_submodules_nested_repositories_and_tracked_files(tmp_path):
    workspace = tmp_path / "work"
    make(workspace, {".gitignore": "*.pt", "forced.pt": "", "deleted.py": ""})
    git(workspace, "init")
    for name in ("module", "nested"):
        make(workspace / name, {".gitignore": "*.log\n.*", "a.py": "", "a.log": ""})
        git(workspace / name, "init")
    for name in ("module", "never-cloned"):
        (workspace / name).mkdir(exist_ok=True)
        git(workspace, "update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},{name}")
    git(workspace, "add", "-f", "forced.pt", "deleted.py")
    (workspace / "deleted.py").unlink()
    assert files_in(frozen(workspace)) == [".gitignore", "forced.pt", "module/a.py", "nested/a.py"]


def test_git_is_needed_only_where_there_are_rules(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "/nothing")
    make(tmp_path, {"lib/a.py": ""})
    assert files_in(frozen(tmp_path)) == ["lib/a.py"]
    make(tmp_path, {"lib/.gitignore": ""})
    with pytest.raises(UsageError, match="install git"):
        snapshots.pack(tmp_path, None)


def test_links_modes_and_environments(tmp_path):
    workspace = tmp_path
    make(workspace, {"run.sh": "", "lib/a.py": "old", "env/pyvenv.cfg": "", "home/x/config": ""})
    (workspace / "run.sh").chmod(0o755)
    os.mkfifo(workspace / "pipe")
    for name, target in {"b.py": "lib/a.py", "alias": "lib", "data": "/usr", "no": "where"}.items():
        (workspace / name).symlink_to(target)
    assert snapshots.pack(workspace, None) == snapshots.pack(workspace, None)
    copy = frozen(workspace)
    make(workspace, {"lib/a.py": "new"})
    assert sorted(os.listdir(copy)) == ["alias", "b.py", "data", "lib", "run.sh"]
    assert (copy / "b.py").read_text() == (copy / "alias" / "a.py").read_text() == "old"
    assert os.readlink(copy / "data") == "/usr" and os.access(copy / "run.sh", os.X_OK)


def test_a_large_workspace_is_refused_by_what_makes_it_large(tmp_path, monkeypatch):
    make(tmp_path, {"a.py": "", "data/1": "", "data/2": "", "data/3": ""})
    os.truncate(tmp_path / "data" / "2", 10**12)
    with pytest.raises(UsageError, match="more than 100 MB, above all in data; list"):
        snapshots.pack(tmp_path, None)
    os.truncate(tmp_path / "data" / "2", 0)
    monkeypatch.setattr(snapshots, "MAX_FILES", 3)
    with pytest.raises(UsageError, match="more than 3 files, above all in data"):
        snapshots.pack(tmp_path, None)


def test_removing_a_run_follows_no_link(tmp_path):
    run = RunDir(home() / "run")
    run.create(RunConfig())
    make(tmp_path, {"outside/weights": ""})
    for link in (run.checkpoints, run.logs / "link"):
        link.symlink_to(tmp_path / "outside")
    assert not run.remove(checkpoints=True)
    assert not run.path.exists() and (tmp_path / "outside" / "weights").exists()


def test_a_tail_spans_attempts_and_rotations_and_each_line_has_its_time(tmp_path, monkeypatch):
    run, second = RunDir(tmp_path), 0
    monkeypatch.setattr(log_pump.time, "time", lambda: second)
    for attempt, seconds in enumerate((range(10, 30), range(30, 33))):
        output, source = os.pipe()
        pump = log_pump.LogPump(output, run.attempt_logs(0, attempt) / "rank-0.log", 45)
        for second in seconds:
            os.write(source, b"%d\n" % second)
            pump.pump()
        pump.close()
        os.close(source)
    for count in (0, 2, 3, 12, 100):
        reader = LogReader(run, timestamps=True)
        reader.skip_to_tail(count)
        expected = [(str(each), each) for each in range(max(10, 33 - count), 33)]
        assert [(line.text, line.at) for line in reader.read()] == expected

    reader.skip_to_tail(1)
    with (run.attempt_logs(0, 1) / "rank-0.log").open("a") as log:
        log.write("later\n")
    assert [[line.text for line in reader.read()] for _ in range(2)] == [["32"], ["later"]]
