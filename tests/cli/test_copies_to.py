"""`issue --copies-to`: on fsspec's own file systems, and on a real S3 server that the test starts on loopback."""

import itertools
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
import traceback
from contextlib import ExitStack, suppress
from pathlib import Path

import fsspec
import psutil
import pytest
import torch
from fsspec.implementations.local import LocalFileOpener
from fsspec.implementations.memory import MemoryFileSystem
from safetensors.torch import save_file
from samples import network

import srdw_fast as sf
from srdw_fast.release.copies import destinations
from srdw_fast.release.copies.ledger import read_ledger

NAMES = ["Acme", "../../x", "名前"]
ISSUE = "issue model --key owner.key --licensees list.txt -o"


@pytest.fixture(autouse=True)
def inputs(command):
    Path("model/tokenizer").mkdir(parents=True)
    Path("model/config.json").write_text("{}")
    Path("model/tokenizer/merges.txt").touch()
    save_file(network(256), "model/model.safetensors")
    Path("list.txt").write_text("\n".join(NAMES), "utf-8")


def contents(url):
    files, root = fsspec.url_to_fs(str(url))
    files.invalidate_cache()
    return {path.removeprefix(root): files.cat_file(path) for path in files.find(root)}


@pytest.mark.parametrize(
    ("model", "scheme"), [("model", "file"), ("model/model.safetensors", "memory"), ("model.pt", "file")]
)
def test_the_url_gets_what_the_folder_would_and_the_rest_stays_here(key, tmp_path, model, scheme):
    torch.save(network(256), "model.pt")
    url = f"{scheme}://{tmp_path}/bucket/v1"
    sent, local = sf.issue(model, key, NAMES, "out", copies_to=url), sf.issue(model, key, NAMES, "local")
    assert contents(url) == contents("local/copies") and contents("out/receipts") == contents("local/receipts")
    assert {path.suffix for path in Path("out/copies").iterdir()} == {".sig"}
    assert [one.name for one in sf.trace(f"local/{local.written[1].copy}", key, sent.ledger).licensees] == [NAMES[1]]


@pytest.fixture(params=["file", "memory"])
def url(request, tmp_path):
    return f"{request.param}://{tmp_path}/bucket"


def remove(url, name):
    files, root = fsspec.url_to_fs(url)
    files.rm(root + name.removeprefix("copies"), recursive=True)


def test_a_rerun_sends_only_what_is_missing(command, url):
    line = f"{ISSUE} out --copies-to {url} --json"
    rows = command(line).json["written"]
    before, ledger = contents(url), Path("out/ledger.csv").read_bytes()
    assert command(line).json["written"] == []
    remove(url, rows[0]["copy"])
    remove(url, rows[2]["copy"] + ".sig")
    assert command(line).json["written"] == [rows[0], rows[2]]
    shutil.rmtree("out/copies")
    assert command(line).json["written"] == rows
    assert contents(url) == before and Path("out/ledger.csv").read_bytes() == ledger


def test_another_release_at_the_url_is_neither_replaced_nor_taken_for_this_one(key, url):
    (row,) = sf.issue("model", key, ["Acme"], "first", copies_to=url).written
    before, size = contents(url), Path(f"first/{row.copy}.sig").stat().st_size
    Path("model/config.json").write_text("[]")
    sf.issue("model", key, ["Acme"], "second")
    os.truncate(f"second/{row.copy}.sig", size)  # two signatures often have one size
    for output in ("second", "third"):
        with pytest.raises(sf.InputError, match="a URL of its own"):
            sf.issue("model", key, ["Acme"], output, copies_to=url)
    assert contents(url) == before
    remove(url, f"{row.copy}.sig")
    with pytest.raises(sf.InputError, match="a URL of its own"):
        sf.issue("model", key, ["Acme"], "third", copies_to=url)


@pytest.mark.parametrize(("step", "after"), [("sync_all", 0), ("publish", 1), ("publish", 2)])
def test_a_folder_gets_whole_copies_by_renaming(command, key, monkeypatch, step, after):
    command(f"{ISSUE} local")
    real, calls = getattr(destinations, step), itertools.count()

    def failing(path, *arguments, **options):
        assert path.is_relative_to(Path("bucket").resolve())  # so it is renamed, and needs no room on another disk
        if next(calls) == after:
            raise OSError("the line is down")
        real(path, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(destinations, step, failing)
        assert "the line is down" in command(f"{ISSUE} out --copies-to bucket", code=2).err
    check_whole(contents("bucket"), contents("local/copies"), key)
    command(f"{ISSUE} out --copies-to bucket")
    assert contents("bucket") == contents("local/copies")


@pytest.mark.parametrize(
    ("step", "after"), [("__exit__", 4), ("__exit__", 8), ("commit", 0), ("commit", 2), ("commit", 7)]
)
def test_a_failed_upload_shows_no_copy_that_the_ledger_lacks(command, key, monkeypatch, step, after):
    command(f"{ISSUE} local")
    Path("temporary").mkdir()
    fsspec.filesystem("file")  # from now on it is taken for a remote one, whose files also wait to be committed
    monkeypatch.setattr("fsspec.implementations.local.LocalFileSystem", MemoryFileSystem)
    real, calls = getattr(LocalFileOpener, step), []

    def failing(*arguments):
        calls.append(real(*arguments) if len(calls) != after else None)
        if len(calls) == after + 1:
            raise ConnectionError("the line is down")

    with monkeypatch.context() as patch:
        patch.setattr(LocalFileOpener, step, failing)
        patch.setattr("tempfile.tempdir", str(Path("temporary").resolve()))
        assert "the line is down" in command(f"{ISSUE} out --copies-to bucket", code=2).err
    assert not list(Path("temporary").iterdir())
    check_whole(contents("bucket"), contents("local/copies"), key)
    command(f"{ISSUE} out --copies-to bucket")
    assert contents("bucket") == contents("local/copies")


@pytest.mark.parametrize("secret", ["me:hunter2/swordfish@host/v1", "host/v1?user=hunter2&token=swordfish"])
def test_no_error_shows_a_secret_of_the_url(key, monkeypatch, secret):
    def refusing(self, path, **options):
        raise PermissionError(f"no access to {path}, or to {path.split('/')[1]}")

    monkeypatch.setattr(MemoryFileSystem, "ls", refusing)
    with pytest.raises(sf.InputError, match="no access") as caught:
        sf.issue("model", key, NAMES, "out", copies_to=f"memory://{secret}")
    assert not re.search("hunter2|swordfish", "".join(traceback.format_exception(caught.value)))


def check_whole(found, expected, key):
    """Each file is whole and has its row, and a copy that has its signature has all its files."""
    recorded = tuple(row.copy.removeprefix("copies") for row in read_ledger(Path("out/ledger.csv"), key))
    assert found.items() <= expected.items() and all(name.startswith(recorded) for name in found)
    signed = tuple(name.removesuffix(".sig") for name in found if name.endswith(".sig"))
    assert {name for name in expected if name.startswith(signed)} <= found.keys()


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("gopher://me:hunter2@127.0.0.1/x", "gopher"),
        ("memory:/bucket", "://"),
        ("model/in", "inside"),
        ("out/copies", "inside"),
        (".", "holds"),
        ("", "empty"),
    ],
)
def test_a_bad_url_is_refused_before_anything_is_written(command, url, cause):
    error = command(f"{ISSUE} out --copies-to", url, code=2).err
    assert cause in error and "hunter2" not in error and not Path("out").exists()


@pytest.fixture
def s3(tmp_path, monkeypatch):
    """SeaweedFS, which conda-forge has as `seaweedfs`."""
    pytest.importorskip("s3fs")
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS's weed program")
    with ExitStack() as sockets:
        names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
        ports = {name: sockets.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for name in names}
    settings = {"ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test", "EC2_METADATA_DISABLED": "true"}
    for name, value in (settings | {"ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "weed").mkdir()
    line = "weed server -s3 -ip=127.0.0.1 -dir=weed -s3.port.iceberg=0 -master.telemetry=false -volume.minFreeSpace=0"
    with subprocess.Popen([*line.split(), *(f"-{name}={port}" for name, port in ports.items())]) as server:
        try:
            wait_until(lambda: socket.create_connection(("127.0.0.1", ports["s3.port"])).close() is None)
            (files := fsspec.filesystem("s3", skip_instance_cache=True, use_listings_cache=False)).mkdir("models")
            yield files
        finally:
            server.kill()


def wait_until(condition):
    for _ in range(12_000):
        with suppress(OSError):
            if condition():
                return
        time.sleep(0.01)
    pytest.fail("it never happened")


@pytest.mark.slow
def test_two_ranks_write_to_s3_and_go_on_after_a_kill(command, key, s3, monkeypatch):
    save_file(network(512), "model/model.safetensors")
    Path("list.txt").write_text("\n".join(f"Licensee {number}" for number in range(16)))
    command(f"{ISSUE} local")
    expected, url = contents("local/copies"), "s3://models/v1"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    line = [*torchrun, "--local-addr=127.0.0.1", "-m", "srdw_fast", *ISSUE.split(), "out", "--copies-to", url]
    with subprocess.Popen(line) as run:
        try:
            wait_until(lambda: len(list(Path("out/receipts").iterdir())) >= 8)
        finally:
            for process in [*psutil.Process(run.pid).children(recursive=True), run]:
                os.kill(process.pid, signal.SIGKILL)
    check_whole(found := contents(url), expected, key)
    assert 0 < len(found) < len(expected)
    subprocess.run(line, check=True, timeout=200)
    assert contents(url) == expected and len(read_ledger(Path("out/ledger.csv"), key)) == 16
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    s3.clear_instance_cache()
    assert "cannot write to s3://models/v2" in command(f"{ISSUE} other --copies-to s3://models/v2", code=2).err
