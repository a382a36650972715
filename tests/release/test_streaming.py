import io
import os
import re
import sys
import tempfile
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from samples import network, with_specials

import srdw_fast as sf
from srdw_fast.marks import pieces
from srdw_fast.ops.tensors import pages
from srdw_fast.release.copies import streams


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for module in (pieces, streams):
        monkeypatch.setattr(module, "LOT_BYTES", 200_000)


@pytest.fixture
def no_temporary_files(monkeypatch):
    return lambda: monkeypatch.setattr(tempfile, "mkdtemp", None)


def awkward():
    """A tie that saving undid, blocks of zeros, special values, and tensors that no longer lie aligned."""
    model = network(512, torch.bfloat16) | {"flags": torch.ones(3, dtype=torch.bool)}
    model["body.2.weight"][100:300] = 0
    return model | {"twin": model["body.10.weight"].clone(), "odd": with_specials((333, 131), torch.float16, "cpu")}


def papers(name):
    return sf.Receipt.load(f"{name}.receipt"), Path(f"{name}.sig").read_bytes()


@pytest.mark.parametrize(
    "options",
    [{}, {"payload": b"terms", "max_change": 0.2}, {"seal": sf.SealSettings(3072, {"odd": 3}), "exclude": "twin"}],
    ids=["default", "payload", "blocks"],
)
def test_it_is_what_protect_writes_and_needs_no_temporary_file(key, options, no_temporary_files):
    save_file(awkward(), "model.safetensors")
    sf.protect("model.safetensors", key, "Acme", output="acme.safetensors", **options)
    no_temporary_files()
    with sf.open_copy("model.safetensors", key, "Acme", name="acme.safetensors", **options) as stream:
        data = b"".join(iter(lambda: stream.read(77_777), b""))
    assert data == Path("acme.safetensors").read_bytes() and stream.size == len(data)
    assert (stream.receipt, stream.signature) == papers("acme.safetensors")


def test_each_file_of_a_folder(key, no_temporary_files):
    Path("model").mkdir()
    tensors = list(network(256).items())
    for number in (1, 2):
        save_file(dict(tensors[number - 1 :: 2]), f"model/model-0000{number}-of-00002.safetensors")
    Path("model/config.json").write_text("{}")
    key.save("model/owner.key")
    sf.protect("model", key, "Acme", output="acme")
    no_temporary_files()
    for path in Path("acme").iterdir():
        with sf.open_copy("model", key, "Acme", file=path.name, name="acme") as stream:
            assert stream.read() == path.read_bytes()
        assert (stream.receipt, stream.signature) == papers("acme") and "owner.key" in " ".join(stream.notes)
    for file, cause in ((None, "is a folder"), ("owner.key", "has no file 'owner.key'.*config.json")):
        with pytest.raises(sf.InputError, match=cause):
            sf.open_copy("model", key, "Acme", file=file)


@pytest.mark.parametrize("kind", ["pickle", "in memory", "on a grid"])
def test_other_models_go_through_a_temporary_copy_which_is_removed(key, kind, monkeypatch):
    model, name = network(256), "model.pt" if kind == "pickle" else "model.safetensors"
    if kind == "on a grid":
        groups = torch.randn(4, 512, 6, 128) / 30
        steps = groups.abs().amax(3, keepdim=True) / 7
        model = {f"{n}.weight": own.flatten(1).clone() for n, own in enumerate((groups / steps).round() * steps)}
    torch.save(model, name) if kind == "pickle" else save_file(model, name)
    source = model if kind == "in memory" else name
    Path("out").mkdir()
    (temporary := Path("temporary").resolve()).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    sf.protect(source, key, "Acme", output=f"out/{name}")
    with sf.open_copy(source, key, "Acme") as stream:
        assert stream.read() == Path("out", name).read_bytes() and any(temporary.iterdir())
    assert (stream.receipt, stream.signature) == papers(f"out/{name}") and not any(temporary.iterdir())
    sf.open_copy(source, key, "Acme").close()
    assert not any(temporary.iterdir())


def test_memory_does_not_grow_with_the_model(key):
    def peak(rows):
        save_file({"weight": torch.randn(rows, 1024) / 30}, name := f"{rows}.safetensors")
        tracemalloc.start()
        with sf.open_copy(name, key, "Acme") as stream:
            while stream.read(1 << 16):
                pass
            assert stream.signature
        return tracemalloc.get_traced_memory()[1], tracemalloc.stop()

    assert peak(4096)[0] - peak(2048)[0] < 2048 * 4096 // 20


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_originals_pages_are_let_go_as_it_is_read(key, monkeypatch):
    monkeypatch.setattr(pages, "BUDGET", 1 << 20)
    save_file({f"{n}.weight": torch.randn(1024, 1024) / 30 for n in range(4)}, "mapped.safetensors")
    with sf.open_copy("mapped.safetensors", key, "Acme") as stream:
        stream.read()
        maps = re.findall(r"mapped.safetensors\n(?:.*\n)*?Rss: +(\d+)", Path("/proc/self/smaps").read_text())
    assert maps and 1024 * max(map(int, maps)) < stream.size // 2


def test_refusals(key):
    save_file(network(256), "model.safetensors")
    sf.protect("model.safetensors", key, "Acme", output="acme.safetensors")
    for model, options, cause in (
        ("acme.safetensors", {}, "already bears"),
        ("model.safetensors", {"file": "weights"}, "single file"),
        ("model.safetensors", {"exclude": "nothing"}, "nothing"),
    ):
        with pytest.raises(sf.InputError, match=cause):
            sf.open_copy(model, key, "Bolt", **options)
    with sf.open_copy("model.safetensors", key, "Bolt") as stream:
        stream.read(100)
        os.truncate("model.safetensors", 5000)
        with pytest.raises(sf.InputError, match="has changed"):
            stream.read()


def test_a_copy_read_out_of_order_has_the_same_bytes_and_signature(key):
    save_file(network(256), "model.safetensors")
    with sf.open_copy("model.safetensors", key, "Acme") as one, sf.open_copy("model.safetensors", key, "Acme") as other:
        other.seek(-500_000, os.SEEK_END)
        assert other.read() == one.read()[-500_000:] and other.signature == one.signature


def test_threads_may_read_and_ask_for_the_signature_at_once(key):
    save_file(network(512), "model.safetensors")
    with sf.open_copy("model.safetensors", key, "Acme") as alone:
        chunks = sorted(iter(lambda: alone.read(50_000), b""))
    with sf.open_copy("model.safetensors", key, "Acme") as stream, ThreadPoolExecutor(4) as pool:
        signature = pool.submit(lambda: stream.signature)
        assert sorted(pool.map(stream.read, [50_000] * len(chunks))) == chunks
        assert signature.result() == alone.signature


def test_iterating_does_not_read_byte_by_byte(monkeypatch):
    data = b"one\n\ntwo, over several pieces\nthree"
    monkeypatch.setattr(streams.Stream, "read", None)
    assert list(streams.Stream(len(data), lambda at: memoryview(data)[at : at + 7])) == data.splitlines(keepends=True)


VERBS = st.sampled_from(["read", "readline", "readinto", "seek", "skip"])


@given(st.lists(st.tuples(VERBS, st.integers(0, 60)), max_size=12))
def test_a_stream_behaves_like_a_file(steps):
    data = bytes(range(50))
    files = streams.Stream(len(data), lambda at: memoryview(data)[at : at // 7 * 7 + 7]), io.BytesIO(data)

    def outcome(file, verb, count):
        if verb == "readinto":
            return file.readinto(buffer := bytearray(count)), buffer
        return getattr(file, verb)(count) if verb.startswith("read") else file.seek(count, verb == "skip")

    for step in steps:
        assert outcome(files[0], *step) == outcome(files[1], *step) and files[0].tell() == files[1].tell()
