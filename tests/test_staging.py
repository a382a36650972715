"""Runs that race, are killed, or meet a file system without flock or hard links."""

import errno
import fcntl
import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import srdw_fast as sf
from srdw_fast import files, staging
from srdw_fast.release.copies.ledger import read_ledger

HOLDER = """
import socket, sys
from pathlib import Path
from srdw_fast import staging
if sys.argv[2]:
    socket.gethostname = lambda: sys.argv[2]
staging.LEASE_SECONDS = float(sys.argv[3])
with staging.staging(Path(sys.argv[1])) as stage, staging.exclusive(Path(sys.argv[1], "out")):
    print(stage, flush=True)
    sys.stdin.read()
"""
APPENDER = """
import errno, fcntl, sys
from pathlib import Path
def flock(*_):
    raise OSError(errno.ENOLCK, "no locks")
fcntl.flock = flock
from srdw_fast import Key
from srdw_fast.release.copies.ledger import Ledger
from srdw_fast.stored.ledger import Row, key_label
key = Key(bytes(32))
ledger = Ledger(Path(sys.argv[1]), key)
print(flush=True)
sys.stdin.read()
for _ in range(20):
    with ledger.locked():
        ledger.append(Row(f"n{len(ledger.rows)}", "c", "m", "d", key_label(key), "2027"))
"""


def failing(number):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    return fail


def started(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def left_by_a_killed_run(folder, host=""):
    with started(HOLDER, folder, host, staging.LEASE_SECONDS) as run:
        stage = folder / run.stdout.readline().strip()
        with staging.staging(folder):
            assert stage.is_dir()
        run.kill()
    return stage


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_nothing_needs_flock_or_stays_behind(tmp_path, monkeypatch, number):
    monkeypatch.setattr(fcntl, "flock", failing(number))
    with staging.staging(tmp_path) as stage, staging.exclusive(tmp_path / "out"):
        (stage / "draft").write_text("done")
        staging.publish(stage / "draft", tmp_path / "out", overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_a_killed_run_is_cleared_away_by_its_own_machine_only(tmp_path, monkeypatch):
    folder, other_boot = tmp_path / "folder", tmp_path / "boot"
    folder.mkdir()
    other_boot.write_text("another kernel")
    stage = left_by_a_killed_run(folder)
    for change in [(socket, "gethostname", lambda: "another-node"), (staging, "_BOOT_ID", other_boot)]:
        with monkeypatch.context() as patch:
            patch.setattr(*change)
            with staging.staging(folder):
                assert stage.is_dir()
    with staging.staging(folder):
        pass
    assert not any(folder.iterdir())


def test_no_dead_holder_blocks_an_output_for_ever(tmp_path, monkeypatch):
    monkeypatch.setattr(staging, "LEASE_SECONDS", 0.2)
    left_by_a_killed_run(tmp_path, "another-node")
    (lock,) = tmp_path.glob("*.lock")
    with staging.exclusive(tmp_path / "out") as check_held:
        check_held()
    lock.touch(exist_ok=False)  # as if killed before it had written its name
    with staging.exclusive(tmp_path / "out") as check_held:
        lock.unlink()
        with pytest.raises(sf.InputError, match="took over"):
            check_held()


def test_runs_share_a_ledger_without_flock(tmp_path):
    runs = [started(APPENDER, tmp_path / "ledger.csv") for _ in range(3)]
    for run in runs:
        run.stdout.readline()
    for run in runs:
        run.stdin.close()
    assert [run.wait() for run in runs] == [0, 0, 0]
    rows = read_ledger(tmp_path / "ledger.csv", sf.Key(bytes(32)))
    assert [row.licensee for row in rows] == [f"n{number}" for number in range(60)]
    assert len(list(tmp_path.iterdir())) == 1


def winners(work, count=4):
    with ThreadPoolExecutor(count) as pool:
        errors = [future.exception() for future in [pool.submit(work, number) for number in range(count)]]
    assert all(error is None or "already exists" in str(error) for error in errors)
    return [number for number, error in enumerate(errors) if error is None]


@pytest.mark.parametrize("links", [True, False])
def test_of_writers_that_all_passed_the_last_check_one_wins(tmp_path, monkeypatch, links):
    together, check = threading.Barrier(4), files.check_new
    monkeypatch.setattr(files, "check_new", lambda *given: (check(*given), together.wait(30)))
    if not links:
        monkeypatch.setattr(os, "link", failing(errno.EPERM))
    keys = [sf.Key(bytes([number]) * 32) for number in range(4)]
    (winner,) = winners(lambda number: keys[number].save(tmp_path / "key"))
    assert sf.Key.load(tmp_path / "key") == keys[winner] and len(list(tmp_path.iterdir())) == 1
    assert (tmp_path / "key").stat().st_mode & 0o777 == 0o600


def test_one_thread_at_a_time_checks_and_publishes(tmp_path):
    def work(number):
        with staging.staging(tmp_path) as stage, staging.exclusive(tmp_path / "out"):
            files.check_new(tmp_path / "out")
            (stage / "draft").write_text(str(number))
            staging.sync_all(stage)
            staging.publish(stage / "draft", tmp_path / "out", overwrite=True)

    assert winners(work) == [int((tmp_path / "out").read_text())]


def test_publishing_replaces_no_key_and_no_full_folder(tmp_path, key):
    (tmp_path / "full").mkdir()
    (tmp_path / "empty").mkdir()
    (tmp_path / "draft").touch()
    key.save(path := tmp_path / "full" / "key")
    for staged, target in [("draft", path), ("empty", path), ("empty", path.parent), ("draft", path.parent)]:
        with pytest.raises(sf.InputError):
            staging.publish(tmp_path / staged, target, overwrite=True)
    assert sf.Key.load(path) == key
