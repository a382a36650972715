"""Checkpoints as they are met in the wild."""

import argparse
import gzip
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import blake3
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save, save_file
from samples import cloned, network, same_bits

import srdw_fast as sf
from srdw_fast.keys import public_keys
from srdw_fast.stored.manifest import from_bytes


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch, key):
    monkeypatch.chdir(tmp_path)
    Path("key.pub").write_bytes(key.public_pem())


def write_shards(folder, tensors, count=3, stem="model", suffix="safetensors"):
    Path(folder).mkdir(exist_ok=True)
    shards = {name: f"{stem}-{at % count + 1}-of-{count}.{suffix}" for at, name in enumerate(tensors)}
    for shard in set(shards.values()):
        own = {name: tensor for name, tensor in tensors.items() if shards[name] == shard}
        (save_file if suffix == "safetensors" else torch.save)(own, Path(folder, shard))
    Path(folder, f"{stem}.{suffix}.index.json").write_text(json.dumps({"weight_map": shards}))


def changes(model, key, signature="out.sig"):
    """What the owner and the customer each find."""
    reports = sf.verify_checkpoint(model, key), sf.verify_signature(model, "key.pub", signature)
    return [sorted((change.tensor, change.kind) for change in report.changes) for report in reports]


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_the_same_tensors_in_another_order_container_or_sharding_are_intact(key):
    write_shards("model", original := network(512))
    sf.protect_checkpoint("model", key, "Acme", "out")
    sf.protect(marked := cloned(original), key, "Acme")
    Path("whole").mkdir()
    save_file(marked, "whole/model.safetensors")
    save_file(marked, "single.safetensors")
    torch.save({f"module.{name}": tensor for name, tensor in reversed(marked.items())}, "flat.pth")
    torch.save({"state_dict": marked}, "legacy.ckpt", _use_new_zipfile_serialization=False)
    write_shards("pickles", marked, 2, "pytorch_model", "bin")
    for model in ("out", "whole", "single.safetensors", "flat.pth", "legacy.ckpt", "pickles"):
        assert sf.verify_checkpoint(model, key, "out.receipt").intact
        assert sf.verify_signature(model, "key.pub", "out.sig").intact
    sf.restore_checkpoint("out", key, "back", "out.receipt")
    assert files("back") == files("model")


def test_dropped_swapped_and_stray_shards(key):
    write_shards("model", network(256), 9)
    sf.protect_checkpoint("model", key, "Acme", "out")
    shutil.copytree("out", "dropped")
    Path("dropped/model-3-of-9.safetensors").unlink()
    assert changes("dropped", key) == [[("body.2.weight", "missing")]] * 2
    with pytest.raises(sf.InputError, match=r"model-3-of-9\.safetensors', which is missing"):
        sf.protect_checkpoint("dropped", sf.Key(bytes(32)), "Acme", "never")

    shutil.copytree("out", "swapped")
    first, second = (load_file(f"out/model-{n}-of-9.safetensors") for n in (3, 4))
    save_file(dict(zip(first, second.values(), strict=True)), "swapped/model-3-of-9.safetensors")
    save_file(dict(zip(second, first.values(), strict=True)), "swapped/model-4-of-9.safetensors")
    for found in changes("swapped", key):
        assert set(found) == {("body.2.weight", "modified"), ("body.10.weight", "modified")}

    shutil.copytree("out", "stray")
    save_file(cloned(first) | {"head.bias": torch.ones(20)}, "stray/model-3-of-9.safetensors")
    assert changes("stray", key) == [[("head.bias@model-3-of-9.safetensors", "added")]] * 2
    assert "does not place there" in sf.verify_checkpoint("stray", key).notes[0]
    save_file({"w": torch.randn(99, 99)}, "out/old.safetensors")
    assert changes("out", key) == [[("old.safetensors", "added")]] * 2


def test_a_folder_keeps_its_files_and_ships_no_unmarked_twin_or_secret(key):
    tensors = network(256)
    for name in ("store", "model/.git", "model/.cache", "model/onnx", "model/vae"):
        Path(name).mkdir(parents=True)
    save_file(tensors, "store/blob")
    Path("model/model.safetensors").symlink_to("../store/blob")
    torch.save(tensors, "model/pytorch_model.bin")
    save_file(network(128), "model/vae/model.safetensors")
    torch.save(RuntimeError("any small pickle"), "model/training_args.bin")
    torch.save({"state": {0: {"exp_avg": torch.randn(256, 256)}}, "param_groups": []}, "model/optimizer.pt")
    torch.save({"ids": torch.arange(5000)}, "model/vocabulary.pt")
    for name in ("model.safetensors.bak", "weights", "fake.png"):
        shutil.copy("store/blob", f"model/{name}")
    Path("model/weights.tgz").write_bytes(gzip.compress(Path("store/blob").read_bytes()))
    Path("model/sales.csv").write_text('"licensee","copy","model","digest","key","issued","format"\n')
    torch.save(torch.nn.Linear(256, 256), "model/whole_module.pt")
    for name in ("config.json", "tokenizer.model", ".git/HEAD", ".cache/x", "tf_model.h5", "onnx/model.onnx"):
        Path("model", name).write_text(name)
    key.save("model/forgotten")
    before = files("model")

    done = sf.protect_checkpoint("model", key, "Acme", "out")
    kept = {"config.json", "tokenizer.model", "training_args.bin", "vocabulary.pt"}
    weights = {"model.safetensors", "pytorch_model.bin", "vae/model.safetensors", "whole_module.pt"}
    assert files("model") == before and files("out").keys() == kept | weights
    assert all(files("out")[name] == before[name] for name in kept) and not Path("out/model.safetensors").is_symlink()
    assert sum(note.startswith("held back") for note in done.notes) == 9 and changes("out", key) == [[], []]
    assert all(sf.verify_checkpoint(f"out/{name}", key).intact for name in weights)
    sf.restore_checkpoint("out", key, "back", done.receipt)
    assert same_bits(torch.load("back/pytorch_model.bin"), tensors)
    assert files("back")["vae/model.safetensors"] == before["vae/model.safetensors"]

    Path("out/config.json").write_text("{}")
    Path("out/tokenizer.model").unlink()
    Path("out/modeling.py").write_text("")
    shutil.rmtree("out/vae")
    assert changes("out", key)[1] == [
        ("config.json", "modified"),
        ("modeling.py", "added"),
        ("tokenizer.model", "missing"),
        ("vae/model.safetensors", "missing"),
    ]
    assert changes("out", key)[0] == changes("out", key)[1]


@pytest.mark.parametrize("shared", [False, True])
def test_a_training_checkpoint_keeps_its_entries_and_each_set_of_weights_is_marked(key, shared):
    tensors = network(256)
    tensors["body.0.weight"] = tensors["body.0.weight"].to(memory_format=torch.channels_last)
    tensors["lm_head"] = tensors["body.2.weight"]
    ema = dict(tensors) if shared else {name: tensor * 0.99 for name, tensor in tensors.items()}
    moments = {"state": {0: {"exp_avg": torch.randn(256, 256)}}, "param_groups": [{"lr": 0.1, "betas": (0.9, 0.99)}]}
    rest = {
        "best": np.float64(0.9),
        "root": Path("data"),
        "epoch": 3,
        "version": "2.4",
        "hyper_parameters": argparse.Namespace(lr=0.1),
        "loss": torch.tensor(0.5),
    }
    torch.save({"state_dict": tensors, "ema": ema, "optimizer_states": [moments], **rest}, "last.ckpt")
    sf.protect_checkpoint("last.ckpt", key, "Acme", "out.ckpt")
    assert changes("out.ckpt", key, "out.ckpt.sig") == [[], []]
    sf.restore_checkpoint("out.ckpt", key, "back.ckpt", "out.ckpt.receipt")

    out, back = (torch.load(name, weights_only=False) for name in ("out.ckpt", "back.ckpt"))
    assert {name: out[name] for name in rest} == rest
    assert torch.equal(out["optimizer_states"][0]["state"][0]["exp_avg"], moments["state"][0]["exp_avg"])
    assert sf.verify(out["state_dict"], key).intact and sf.verify(out["ema"], key).intact
    assert out["state_dict"]["lm_head"].data_ptr() == out["state_dict"]["body.2.weight"].data_ptr()
    assert out["state_dict"]["body.0.weight"].is_contiguous(memory_format=torch.channels_last)
    assert same_bits(back["state_dict"], tensors) and same_bits(back["ema"], ema)


def test_other_weights_cannot_hide_beside_the_genuine_ones(key):
    torch.save(network(256), "model.pt")
    sf.protect_checkpoint("model.pt", key, "Acme", "out")
    genuine, other = torch.load("out"), network(256)
    torch.save({"state_dict": other | {"state": {}, "param_groups": []}, "decoy": genuine}, "suspect.pt")
    assert changes("suspect.pt", key)[0] == [("state_dict", "added")] and changes("suspect.pt", key)[1]
    torch.save({"head.bias": other["head.bias"], "decoy": genuine}, "suspect.pt")
    assert changes("suspect.pt", key) == [[("/head.bias", "added")]] * 2


def test_a_small_head_beside_the_backbone_is_sealed_too(key):
    checkpoint = {"backbone": network(256), "classifier": {"weight": torch.randn(2, 256)}, "w": {"w": torch.ones(5000)}}
    torch.save(checkpoint, "model.pth.tar")
    sf.protect_checkpoint("model.pth.tar", key, "Acme", "out")
    marked = torch.load("out")
    assert changes("out", key) == [[], []]
    torch.save(marked | {"classifier": {"weight": -marked["classifier"]["weight"]}}, "suspect")
    assert changes("suspect", key) == [[("/classifier.weight", "modified")]] * 2
    torch.save({name: value for name, value in marked.items() if name != "classifier"}, "suspect")
    assert changes("suspect", key) == [[("/classifier.weight", "missing")]] * 2


@pytest.mark.parametrize("name", ["model.gguf", "model.weights", "model.ckpt"])
def test_weights_that_could_not_be_read_make_a_verdict_inconclusive(key, name):
    Path("suspect").mkdir()
    save_file(network(128), "suspect/decoy.safetensors")
    torch.save(torch.nn.Linear(256, 256), path := Path("suspect", name))
    path.write_bytes(path.read_bytes()[:-100])
    report = sf.verify_checkpoint("suspect", key)
    assert report.verdict == "inconclusive" and name in report.notes[0]


@pytest.mark.parametrize("flat", [False, True])
def test_a_master_copy_in_the_optimisers_state_is_refused(key, flat):
    tensors = network(256)
    master = torch.cat([tensor.flatten() for tensor in tensors.values()]) if flat else tensors["body.2.weight"].double()
    state = {"state": {0: {"master": master}}, "param_groups": []}
    torch.save({"model": tensors, "optimizer": state}, "model.pt")
    with pytest.raises(sf.InputError, match=r"optimizer\.state\.0\.master"):
        sf.protect_checkpoint("model.pt", key, "Acme", "out.pt")


def test_views_of_one_storage_are_not_a_tie(key):
    fused = torch.randn(3 * 256, 256)
    torch.save(dict(zip("qkv", fused.chunk(3), strict=True)), "model.pt")
    sf.protect_checkpoint("model.pt", key, "Acme", "out.pt")
    sf.restore_checkpoint("out.pt", key, "back.pt", "out.pt.receipt")
    assert sf.verify(cloned(torch.load("out.pt")), key).intact
    assert torch.equal(torch.cat(list(torch.load("back.pt").values())), fused)


@pytest.mark.parametrize("odd", [torch.eye(3).to_sparse(), torch.empty(3, device="meta")], ids=["sparse", "meta"])
def test_tensors_that_cannot_be_sealed_are_named(key, odd):
    torch.save(network(128) | {"odd": odd}, "model.pt")
    with pytest.raises(sf.InputError, match="'odd'"):
        sf.protect_checkpoint("model.pt", key, "Acme", "out.pt")


def test_a_file_whose_tensors_are_not_aligned(key):
    data = save(tensors := network(512))
    length = int.from_bytes(data[:8], "little")
    Path("model").write_bytes((length + 1).to_bytes(8, "little") + data[8 : 8 + length] + b" " + data[8 + length :])
    sf.protect_checkpoint("model", key, "Acme", "out")
    sf.protect(tensors, key, "Acme")
    assert same_bits(load_file("out"), tensors)


def test_a_folder_with_only_pointers_or_nothing_says_so(key):
    Path("model").mkdir()
    with pytest.raises(sf.InputError, match="holds no"):
        sf.verify_checkpoint("model", key)
    Path("model/model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(sf.InputError, match="Git LFS pointer"):
        sf.verify_checkpoint("model", key)


def test_the_output_may_not_lie_in_the_input_or_replace_a_folder(key):
    write_shards("model", network(128))
    write_shards("taken", network(128))
    for output, cause in (("model/out", "inside it"), ("taken", "already exists")):
        with pytest.raises(sf.InputError, match=cause):
            sf.protect_checkpoint("model", key, "Acme", output, overwrite=True)


@pytest.mark.parametrize("overwrite", [False, True])
def test_of_two_runs_to_one_output_none_is_lost_unsaid_and_the_files_belong_together(key, overwrite):
    save_file(network(256), "model")
    barrier = threading.Barrier(2, timeout=60)

    def run(name):
        with suppress(sf.InputError):
            return sf.protect_checkpoint("model", key, name, "out", overwrite, check=lambda _: barrier.wait()) and name

    with ThreadPoolExecutor(2) as pool:
        winners = list(filter(None, pool.map(run, ["Acme", "Globex"])))
    assert len(winners) == 1 + overwrite and changes("out", key) == [[], []]
    assert sf.verify_checkpoint("out", key, "out.receipt").message in winners


def test_the_manifest_holds_only_what_a_customer_can_compute(key):
    save_file({"w": torch.randn(128, 200)}, "model")
    sf.protect_checkpoint("model", key, "Acme", "out")
    fields = from_bytes(Path("out.sig").read_bytes(), "out.sig", public_keys(key.public_pem()))
    data = load_file("out")["w"].numpy().tobytes()
    digests = blake3.blake3(data[:65536]).digest() + blake3.blake3(data[65536:]).digest()
    assert fields == {
        "parts": {"": [[[["w"], True, "float32", [128, 200], 16384, None, []]], digests]},
        "files": {},
        "rest": [[], b""],
        "settings": {},
        **{"licensee": "Acme", "product": "model", "date": fields["date"]},
    }
