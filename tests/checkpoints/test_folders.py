"""Shards under any name, litter, and files that cannot be read."""

import json
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save, save_file

import srdw_fast as sf
from srdw_fast.checkpoints import Checkpoint, files_of, shards

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("m").mkdir()


def write_shards(pattern, index=None, encoding="utf-8"):
    tensors = {"a.weight": torch.randn(128, 128), "b.weight": torch.randn(128, 128), "b.bias": torch.randn(128)}
    places = {name: pattern.format(at + 1) for at, name in enumerate(tensors)}
    for name, shard in places.items():
        (torch.save if shard.endswith(".pt") else save_file)({name: tensors[name]}, f"m/{shard}")
    if index:
        Path("m", index).write_text(json.dumps({"metadata": {}, "weight_map": places}), encoding)
    return tensors


@pytest.mark.parametrize(
    ("pattern", "index", "encoding"),
    [
        ("net.fp16-{:05}-of-00003.safetensors", "net.safetensors.fp16.index.json", "utf-8"),
        ("NET-{}.SAFETENSORS", "NET.SAFETENSORS.INDEX.JSON", "utf-8-sig"),
        ("piece{}", "map", "utf-16"),
        ("model-{:05}-of-00003.safetensors", None, None),
        ("weights.{:02}.pt", None, None),
    ],
)
def test_shards_are_one_model(key, pattern, index, encoding):
    tensors = write_shards(pattern, index, encoding)
    sf.protect_checkpoint("m", key, "Acme", "out")
    out = Checkpoint(Path("out"))
    assert files_of(Path("out")) == files_of(Path("m")) and len(out.parts) == 1 and out.regrouped
    assert out.tensors().keys() == tensors.keys() and sf.verify(out.tensors(), key).intact


def test_a_lost_index_changes_nothing_and_a_lost_shard_stops_marking(key):
    write_shards("model-{:05}-of-00003.safetensors", "model.safetensors.index.json")
    sf.protect_checkpoint("m", key, "Acme", "out")
    for root in ("m", "out"):
        Path(root, "model.safetensors.index.json").unlink()
    assert list(Checkpoint(Path("out")).parts) == ["model.safetensors"] and sf.verify_checkpoint("out", key).intact
    assert len(Checkpoint(Path("out"), apart=True).parts) == 2
    Path("m/model-00002-of-00003.safetensors").unlink()
    with pytest.raises(sf.InputError, match="2 of its 3 shards"):
        sf.protect_checkpoint("m", key, "Acme", "never")


def test_numbered_copies_and_spare_indexes_are_no_shards():
    write_shards("model-{}.safetensors", "model.safetensors.index.json")
    Path("m/copy of index.json").write_bytes(Path("m/model.safetensors.index.json").read_bytes())
    Path("m/pytorch_model.bin.index.json").write_text('{"weight_map": {"a": "deleted.bin"}}')
    for epoch in (1, 2):
        save_file({"w": torch.randn(99, 99)}, f"m/epoch{epoch}.safetensors")
    found = Checkpoint(Path("m"))
    assert list(found.parts) == ["model.safetensors", "epoch1.safetensors", "epoch2.safetensors"] and not found.faults


@given(st.integers(2, 12), st.sampled_from(["m-{:05}-of-{:05}.bin", "v2/llama3_{}of{}.pt", "fp16.{}-OF-{}"]))
def test_a_series_is_found_among_other_numbers(count, pattern):
    names = [pattern.format(number + 1, count) for number in range(count)]
    assert shards.series([*names, "other7.bin"])[0][1:] == (names, count)


def test_litter_is_passed_over_but_hides_no_weights(key):
    write_shards("model-{}.safetensors", "model.safetensors.index.json")
    sf.protect_checkpoint("m", key, "Acme", "out")
    litter = "._model-1.safetensors", "._model.safetensors.index.json", "Icon\r", "__MACOSX/x.bin", "Thumbs.db"
    for name in (*litter, "model-1.safetensors:Zone.Identifier", ".nfs00a1", "lost+found/#12", ".DS_Store"):
        Path("out", name).parent.mkdir(exist_ok=True)
        Path("out", name).write_bytes(b"\0\5\x16\7" + bytes(20000))
    assert files_of(Path("out")) == files_of(Path("m")) and sf.verify_checkpoint("out", key).intact
    save_file({"w": torch.randn(99, 99)}, "out/._w.safetensors")
    assert "._w.safetensors" in Checkpoint(Path("out")).parts


def test_what_cannot_be_read_hides_nothing_else(key):
    sf.protect(marked := {"w": torch.randn(200, 200)}, key, "Acme")
    save_file(marked, "m/odd\tname.safetensors")
    Path("m/cut.safetensors").write_bytes(save(marked)[:-9])
    Path("m/model.safetensors.index.json").write_text("{")
    Path("m/gone.bin").symlink_to("nowhere")
    Path("m/loop").symlink_to(".")
    assert sf.verify_checkpoint("m", key).message == "Acme"
    assert Checkpoint(Path("m")).unread == ["cut.safetensors", "gone.bin"]


@pytest.mark.parametrize("encode", [bytes, lambda data: data.hex().encode()])
def test_weights_in_many_small_pieces_are_unread(key, encode):
    save_file({"w": torch.randn(300, 300)}, "m/model.safetensors")
    Path("m/rng_state.pth").write_bytes(bytes(5000))
    assert not Checkpoint(Path("m")).unread
    for number in range(40):
        Path(f"m/x{number}.txt").write_bytes(encode(torch.randn(500).numpy().tobytes()))
    assert len(Checkpoint(Path("m")).unread) >= 40 and sf.verify_checkpoint("m", key).verdict == "inconclusive"
