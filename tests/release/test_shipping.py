"""What leaves a model's folder for a customer, and what stays."""

import base64
import gzip
import io
import json
import pickle
import shutil
import tempfile
import wave
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import save, save_file

import srdw_fast as sf
from srdw_fast.checkpoints import Checkpoint, contents
from srdw_fast.release.shipping import held_back, shipment

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:.*torch.jit")

_random = torch.Generator().manual_seed(1)
WEIGHTS = {f"layers.{n}.weight": torch.randn(128, 192, generator=_random) * 0.03 for n in range(4)}
FLAT = torch.cat([tensor.flatten() for tensor in WEIGHTS.values()])
INT8 = (FLAT / FLAT.abs().max() * 127).round().to(torch.int8)
NIBBLES = (FLAT / FLAT.abs().max() * 7).round().add(8).to(torch.uint8)
NOISE = np.random.default_rng(0).integers(256, size=(300, 300, 3), dtype=np.uint8)
TOKEN = "hf_" + "aB3" * 11 + "x"


def written(write):
    write(buffer := io.BytesIO())
    return buffer.getvalue()


def pickled(value):
    return written(lambda file: torch.save(value, file))


def npy(tensor):
    return written(lambda file: np.save(file, tensor.numpy()))


def png(pixels):
    return written(lambda file: Image.fromarray(pixels).save(file, "png"))


def wav(data):
    def write(file):
        with wave.open(file, "wb") as sound:
            sound.setparams((1, 2, 16000, 0, "NONE", ""))
            sound.writeframes(data)

    return written(write)


def zipped(data):
    def write(file):
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("inside", data)

    return written(write)


def pieces(pattern, encode, count=48):
    return {pattern.format(n): encode(piece.clone()) for n, piece in enumerate(FLAT.chunk(count))}


def quantised(change):
    return {name: change(t / t.abs().max()).contiguous() for name, t in WEIGHTS.items()}


RAW = FLAT.numpy().tobytes()
TWINS = [
    pieces("dcp/__{}_0.distcp", pickled),
    pieces("arrays/{}.npy", npy),
    pieces("part{}/sample.npy", lambda piece: npy(piece.half())),
    pieces("tiny{}.pt", lambda piece: pickled({"t": piece}), 96),
    pieces("rows/{}.txt", lambda piece: "\n".join(f"{value:.4f}" for value in piece.tolist()).encode()),
    {"all.npz": written(lambda file: np.savez_compressed(file, **{n: t.T.numpy() for n, t in WEIGHTS.items()}))},
    {"test_inputs.npy": npy(FLAT.reshape(-1, 64) + torch.randn(len(FLAT) // 64, 64, generator=_random) * 1e-4)},
    {"int8.safetensors": save(quantised(lambda t: (t * 127).round().to(torch.int8)))},
    {"mixed.safetensors": save(quantised(lambda t: (t * 127).to(torch.int8)) | {"e.weight": FLAT[:9000].clone()})},
    {"fp8.safetensors": save(quantised(lambda t: t.to(torch.float8_e4m3fn)))},
    {"rounded.pt": pickled(quantised(lambda t: (t * 3).round()))},
    {"masks.pt": pickled(quantised(lambda t: t > 0))},
    {"packed.npy": npy(NIBBLES[::2] << 4 | NIBBLES[1::2])},
    {"packed.txt": (NIBBLES[::2] << 4 | NIBBLES[1::2]).numpy().tobytes()},
    {"long.csv": "".join(f"w,{value}\n" for value in INT8.tolist()).encode()},
    {"openvino/openvino_model.bin": RAW, "ct2/model.bin": RAW, "old.safetensors": b""},
    {"one_layer.pkl": pickle.dumps(FLAT[:5000].numpy())},
    {"numbers.json": json.dumps(FLAT[:5000].tolist()).encode()},
    {"vocab.json": json.dumps(INT8[:5000].tolist()).encode()},
    {"notes.md": b"See:\n" + base64.encodebytes(RAW[:9000])},
    {"dump.txt": RAW[:6000].hex().encode()},
    {"blob.py": b"DATA = " + repr(base64.b85encode(gzip.compress(RAW))).encode()},
    {"tokenizer.model": INT8.numpy().tobytes()},
    {"logo.png": RAW},
    {"plot.png": png(np.frombuffer(RAW, np.uint8).reshape(-1, 128, 3))},
    {"tail.png": png(NOISE[:8, :8]) + gzip.compress(RAW)},
    {"sound.wav": wav(INT8.numpy().tobytes())},
    {"paper.pdf": b"%PDF-1.4\n" + gzip.compress(INT8.numpy().tobytes())},
    {"model.gguf": b"GGUF" + RAW, "backup.zip": zipped(RAW), "model.safetensors.bak": save(WEIGHTS)},
    {".old/model.safetensors": save(WEIGHTS), "._model.safetensors": b"\0\5\x16\7" + bytes(9000)},
]
NEEDED = {
    "config.json": b'{"eos_token": "</s>", "use_auth_token": null, "layer_norm_eps": 1e-05}',
    "README.md": b'Call it with api_key="YOUR_API_KEY".',
    "LICENSE": b"All rights reserved.",
    "modeling.py": b"def load(hf_token=None):\n    return fetch(password=arguments.password)\n",
    "vocab.json": json.dumps({f"word{n}": n for n in range(30000)} | {"password": 123456}).encode(),
    "qwen.tiktoken": b"".join(base64.b64encode(b"t%d" % n) + b" %d\n" % n for n in range(30000)),
    "spiece.model": b"".join(b"\n\x0c\n\5%05d\x15\0\0\x80\xbf" % n for n in range(30000)),
    "assets/photo.png": png(NOISE),
    "assets/hello.wav": wav(NOISE.tobytes()[:32000]),
    "training_args.bin": pickled(RuntimeError("any small pickle")),
    "mask.pth": pickled({name: (t.abs() > 0.02).float() for name, t in WEIGHTS.items()}),
    "rotary.pt": pickled({"cos": (torch.arange(900.0)[:, None] * 100 ** (-torch.arange(64.0) / 64)).cos()}),
    "mel_filters.pt": pickled({"mel": torch.rand(80, 201, generator=_random)}),
    "golden.safetensors": save({"x": torch.randn(8, 3, 80, 80, generator=_random)}),
    "embeddings.npy": npy(torch.randn(500, 128, generator=_random)),
    "head.pt": pickled({"weight": torch.randn(2, 192, generator=_random), "bias": torch.zeros(2)}),
}


def secrets_of(key_file):
    key = key_file.read_text()
    return [
        {"owner.key": key.encode("utf-16")},
        {"settings.json": key.encode()},
        {"todo.md": b"x " * 200_000 + key.encode()},
        {".env": b"A=b", ".ssh/config": b"Host a"},
        {"sales.csv": b"Licensee;Copy;Model;Digest;Key;Issued;Format\n"},
        {"customers.csv": b"name,price\nAcme,900\n"},
        {"credentials.json": b"{}", "id_ed25519": b"-----BEGIN OPENSSH PRIVATE KEY-----\n" + b"b3Bl" * 20},
        {"push.sh": f"login --token {TOKEN}".encode(), "args.pt": pickled({"hub": TOKEN})},
        {"deploy.yaml": b"db:\n  password: s3cr3t-made-up\n"},
        {"train.log": b"loss 0.1", "prices.xlsx": zipped(b"900")},
    ]


def plant(root, files):
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    return root


def files_in(root):
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in root.rglob("*") if path.is_file()}


@pytest.fixture
def model(tmp_path, monkeypatch, key):
    monkeypatch.chdir(tmp_path)
    key.save("key")
    return plant(Path("model"), {"model.safetensors": save(WEIGHTS)})


@pytest.mark.parametrize("twin", TWINS, ids=lambda twin: next(iter(twin)))
def test_no_form_of_the_weights_ships(model, twin):
    shipped = shipment(Checkpoint(plant(model, twin)))
    assert (shipped.marked, shipped.unchanged) == (("model.safetensors",), ())
    assert shipped.notes[-1].startswith("held back")


def test_no_secret_ships(model):
    for secret in secrets_of(Path("key")):
        plant(model, secret)
    source = Checkpoint(model)
    assert shipment(source).unchanged == () and sorted(held_back(source)) == source.other_files


@settings(max_examples=8)
@given(data=st.data())
def test_no_output_holds_what_was_planted_in_a_random_folder(model, key, data):
    work = Path(tempfile.mkdtemp(dir="."))
    needed = {name: NEEDED[name] for name in data.draw(st.sets(st.sampled_from(sorted(NEEDED)), max_size=5))}
    root = plant(work / "model", {"model.safetensors": save(WEIGHTS), "buyers.txt": b"Acme\nGlobex\n"})
    for choices in (TWINS, secrets_of(Path("key"))):
        for at in data.draw(st.sets(st.integers(0, len(choices) - 1), min_size=2, max_size=4)):
            plant(root / data.draw(st.sampled_from(["old", "a b/c", "Übung"])), choices[at])
    plant(root, needed)

    sf.protect_checkpoint(root, key, "Acme", work / "out", inputs=[root / "buyers.txt"])
    issued = sf.issue(root, key, root / "buyers.txt", work / "release")
    for output in (work / "out", *(work / "release" / row.copy for row in issued.written)):
        found = files_in(output)
        assert found.pop("model.safetensors") != save(WEIGHTS) and found == needed
        assert sf.verify_checkpoint(output, key).intact


def test_what_a_model_needs_ships_unchanged_and_each_network_is_marked(model, key):
    adapter = {f"{n}.lora_A": torch.randn(32, 192) for n in range(3)}
    others = {"ema.pt": pickled({n: t * 0.99 for n, t in WEIGHTS.items()}), "data/adapter.safetensors": save(adapter)}
    sf.protect_checkpoint(plant(model, NEEDED | others), key, "Acme", "out")
    found = files_in(Path("out"))
    assert {name: found.get(name) for name in NEEDED} == NEEDED
    assert all(sf.verify_checkpoint(f"out/{name}", key).owned for name in others)
    sf.restore_checkpoint("out", key, "back", "out.receipt")
    assert files_in(Path("back"))["model.safetensors"] == save(WEIGHTS)


def test_an_export_that_cannot_be_marked_is_no_reason_to_stop(model):
    layer = torch.nn.Linear(192, 128)
    layer.weight.data = WEIGHTS["layers.0.weight"]
    torch.jit.save(torch.jit.trace(layer, torch.ones(192)), model / "traced.pt")
    assert list(shipment(Checkpoint(model)).held_back) == ["traced.pt"]


def test_a_data_set_of_many_files_is_no_reason_to_stop(model):
    plant(model, {f"data/{n}.safetensors": save({"x": torch.randn(4096)}) for n in range(270)})
    assert shipment(Checkpoint(model)).marked == ("model.safetensors",)


def test_inputs_stay_also_when_copied_or_saved_again(model):
    Path("list.txt").write_text("Acme\nGlobex\n")
    secret = json.loads(Path("key").read_text())["secret"]
    plant(model, {"names.txt": "Acme\r\nGlobex".encode("utf-16"), "id.txt": secret.encode(), "labels.txt": b"cat"})
    assert shipment(Checkpoint(model), inputs=[Path("list.txt"), Path("key")]).unchanged == ("labels.txt",)


def test_links_carry_nothing_out(model):
    plant(Path("home"), {"diary.txt": b"dear", "config.json": b"{}", "blobs/" + "ab" * 20: b"a b"})
    plant(model, {".token": b"abc"})
    links = {"notes.txt": "../home/diary.txt", "docs": "../home", "a.txt": ".token", "gone": "nowhere", "again": "."}
    for name, target in (
        links | {"config.json": "../home/config.json", "merges.txt": "../home/blobs/" + "ab" * 20}
    ).items():
        (model / name).symlink_to(target)
    assert shipment(Checkpoint(model)).unchanged == ("config.json", "docs/config.json", "merges.txt")


def test_earlier_outputs_stay(model, key):
    sf.issue(model, key, ["Acme"], "release")
    sf.protect_checkpoint(model / "model.safetensors", key, "Globex", "globex.safetensors")
    for name in ("release", "globex.safetensors", "globex.safetensors.sig", "globex.safetensors.receipt"):
        shutil.move(name, model)
    sf.protect_checkpoint(model, key, "Initech", "out")
    assert files_in(Path("out")).keys() == {"model.safetensors"}


def test_include_adds_files_but_never_a_key(model):
    plant(
        model,
        {".hidden/a": b"a", "kernel.so": b"\x7fELF\0\0", "x/b.zip": zipped(b"b"), "x/k": Path("key").read_bytes()},
    )
    source = Checkpoint(model)
    shipped = shipment(source, [".hidden", "model/kernel.so", "x/*"])
    assert shipped.unchanged == (".hidden/a", "kernel.so", "x/b.zip") and list(shipped.held_back) == ["x/k"]
    for pattern, cause in (("x/k", "a secret key"), ("*.dll", "matches"), ("../key", "matches")):
        with pytest.raises(sf.InputError, match=cause):
            shipment(source, [pattern])


def test_a_pipelines_network_is_not_dropped_because_it_cannot_be_marked(model):
    plant(model, {"text/config.json": b"{}"})
    save_file({"q.weight": torch.randint(-99, 99, (300, 300), dtype=torch.int8)}, model / "text/model.safetensors")
    with pytest.raises(sf.InputError, match="cannot be marked"):
        shipment(Checkpoint(model))
    assert "text/model.safetensors" in shipment(Checkpoint(model), ["text"]).unchanged


@given(st.lists(st.floats(-9, 9), max_size=80), st.sampled_from([",", "\n", " ", "; "]))
def test_each_number_in_a_text_counts(values, separator):
    assert contents.weights_in_text(separator.join(f"{value:.3f}" for value in values).encode()) >= len(values)


def test_no_list_of_the_licensees_ships(model, key):
    names = ["Acme Corp", "Müller & Co", "Acme"]
    lists = {
        "names.txt": "ACME  corp\nMüller & Co".encode("utf-16"),
        "run.json": json.dumps({"to": "\n".join(names)}).encode(),
        "page.html": "<li>Acme</li><li>Müller &amp; Co</li>".encode(),
        "customer_list.csv": b"Globex",
        "saved.json": json.dumps(sf.issue(model, key, ["Hooli"], "earlier").to_dict()).encode(),
    }
    kept = {"README.md": b"Made for Acme Corp.", "vocab.txt": "\n".join(names).encode()}
    sf.write_report(model, key, "report.html")
    issued = sf.issue(plant(model, lists | kept | {"a.html": Path("report.html").read_bytes()}), key, names, "release")
    assert files_in(Path("release", issued.written[0].copy)).keys() == {"model.safetensors", *kept}
    later = sf.issue(model, key, ["Initech"], "release")
    assert files_in(Path("release", later.written[0].copy)).keys() == {"model.safetensors", *kept}


def test_the_key_in_use_and_other_credentials_stay(model, key):
    secret = bytes.fromhex(json.loads(Path("key").read_text())["secret"])
    files = {
        "mark.py": f"bytes.fromhex('{secret.hex()}')".encode(),
        "raw.py": repr(secret).encode(),
        "run.sh": b"export SOME_TOKEN=madeup93jdk2",
        "cfg.yaml": b"token: 9f8e7d6c5b4a3928",
        "args.pt": pickled({"db_password": "Tr0ub4dor33"}),
    }
    sf.protect_checkpoint(plant(model, files), key, "Acme", "out")
    assert files_in(Path("out")).keys() == {"model.safetensors"}


@pytest.mark.parametrize("name", ["a.ckpt", "a.safetensors"])
def test_a_secret_inside_a_networks_file_stops_the_command(model, key, name):
    def write(said):
        whole = {"state_dict": WEIGHTS, "hyper_parameters": said}
        return plant(Path(), {name: pickled(whole) if name == "a.ckpt" else save(WEIGHTS, said)}) / name

    key_text = Path("key").read_text()
    for said in ({"a": TOKEN}, {"a": key_text}, {"a": json.loads(key_text)["secret"]}, {"api_key": "9f8e7d6c5b4a"}):
        with pytest.raises(sf.InputError, match="beside its tensors"):
            sf.protect_checkpoint(write(said), key, "Acme", "out")
    assert shipment(Checkpoint(write({"hub_token": "<HUB_TOKEN>", "mask_token": "sentinel_0"})), key=key).marked


def test_only_what_looks_like_a_credential_is_one_and_no_broken_copy_is_signed(model):
    files = {
        "config.json": b'{"password": "B-PASSWORD", "use_auth_token": "default"}',
        "README.md": b'OpenAI(api_key="token-abc123")',
        "modeling_x.py": b'dict(secret="shared")',
        "phones.lst": b"a\nb",
        "classes": b"a\nb",
    }
    assert set(shipment(Checkpoint(plant(model, files))).unchanged) == files.keys()
    source = Checkpoint(plant(model, {"config.json": json.dumps({"hub": TOKEN}).encode()}))
    with pytest.raises(sf.InputError, match=r"needs .*config\.json, but it holds a credential"):
        shipment(source)
    assert "config.json" in shipment(source, ["config.json"]).unchanged


def test_networks_and_data_are_told_by_whole_words(model):
    three = [torch.randn(64, 80) for _ in range(3)]
    data = {
        "expected_features.pt": pickled({"layer_3": three[0], "layer_6": three[1]}),
        "test_vectors.pt": pickled({"input": three[0], "attn_mask": three[1]}),
        "pca.pt": pickled({"projection": torch.randn(96, 96)}),
        "encoder_outputs.npz": written(lambda file: np.savez(file, *three)),
    }
    held = {
        "image_encoder.npz": data["encoder_outputs.npz"],
        "speaker.npz": written(lambda file: np.savez(file, **{f"{n}.weight": t for n, t in enumerate(three)})),
        "cut.npy": b"\x93NUMPY\x01\x00\x10\x00{'descr': ((((( ",
    }
    others = {"refiner.pt": pickled([torch.randn(64, 80) for _ in range(3)])}
    shipped = shipment(Checkpoint(plant(model, data | held | others)))
    assert (set(shipped.marked), shipped.held_back.keys()) == ({"model.safetensors", *others}, held.keys())
    assert all(f"left unchanged {name}: it is data, and no network" in shipped.notes for name in data)


def test_a_network_too_small_for_marks_ships_with_a_warning(model, key):
    adapter = save({f"{n}.lora_A.weight": torch.randn(4, 768) for n in range(30)})
    plant(model, {"adapter/adapter_model.safetensors": adapter, "adapter/adapter_config.json": b"{}"})
    with pytest.warns(sf.NoFingerprintWarning, match="adapter_model"):
        done = sf.protect_checkpoint(model, key, "Acme", "out")
    assert files_in(Path("out"))["adapter/adapter_model.safetensors"] == adapter and "too small" in done.notes[-1]
    assert sf.verify_checkpoint("out", key).intact
    assert sf.verify_checkpoint(model / "adapter", key).verdict == "inconclusive"
    with pytest.raises(sf.InputError, match="4,096"):
        sf.protect_checkpoint(model / "adapter", key, "Acme", "alone")


def test_a_torchscript_program_is_held_back_or_included_as_it_is(model, key):
    torch.jit.script(torch.nn.Linear(100, 100)).save(model / "vad.pt")
    assert list(shipment(Checkpoint(model)).held_back) == ["vad.pt"]
    sf.protect_checkpoint(model, key, "Acme", "out", include=["vad.pt"])
    assert files_in(Path("out"))["vad.pt"] == files_in(model)["vad.pt"] and sf.verify_checkpoint("out", key).intact
    sf.restore_checkpoint("out", key, "back", "out.receipt")
    assert files_in(Path("back")) == files_in(model)


def intact(path, key):
    Path("key.pub").write_bytes(key.public_pem())
    by_key = (sf.verify_checkpoint(path, key, receipt) for receipt in (None, "out.receipt"))
    return {report.intact for report in (*by_key, sf.verify_signature(path, "key.pub", "out.sig"))}


def test_a_file_of_optimiser_state_is_held_back_and_may_be_dropped(model, key):
    state = {"state": {}, "param_groups": [{"lr": 0.1, "params": [0]}]}
    plant(model, {"optimizer.pt": pickled(state), "config.json": b"{}"})
    assert list(shipment(Checkpoint(model)).held_back) == ["optimizer.pt"]
    sf.protect_checkpoint(model, key, "Acme", "out", include=["optimizer.pt"])
    assert intact("out", key) == {True}
    torch.save(state | {"threshold": 0.5}, "out/optimizer.pt")
    assert intact("out", key) == {False}
    Path("out/optimizer.pt").unlink()
    assert intact("out", key) == {True}


def test_an_optimiser_may_be_dropped_from_a_pickle_but_no_setting_named_like_one(model, key):
    kept = {"model": WEIGHTS, "optimal_threshold": 0.0, "use_optimizer": False}
    optimiser = {"state": {torch.ones(3): {"exp_avg": torch.ones(3)}}, "param_groups": []}
    torch.save(kept | {"optimizer": optimiser}, "a.pt")
    sf.protect_checkpoint("a.pt", key, "Acme", "out")
    for name in ("optimizer", "optimal_threshold", "use_optimizer"):
        torch.save({entry: value for entry, value in torch.load("out").items() if entry != name}, "less.pt")
        assert intact("less.pt", key) == {name == "optimizer"}


def test_marked_weights_beside_many_raw_bytes_are_intact_and_restored(model, key):
    """Version 0.2.0 marked such files."""
    sf.protect(marked := {name: tensor.clone() for name, tensor in WEIGHTS.items()}, key, "Acme").save("receipt")
    torch.save({"model": marked, "table": NOISE.tobytes() * 2}, "old.pt")
    assert sf.verify_checkpoint("old.pt", key).intact
    sf.restore_checkpoint("old.pt", key, "back.pt", "receipt")
    assert save(torch.load("back.pt")["model"]) == save(WEIGHTS)
