import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from samples import cloned, network, same_bits

import srdw_fast as sf
from srdw_fast.attacks import Cast, Noise, Prune, Quantise, apply
from srdw_fast.checkpoints import Checkpoint
from srdw_fast.vision.pixels import to_picture

NETWORK = """
from torch import nn

def build():
    return nn.Sequential(nn.Conv2d(3, 16, 4, 4), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(256, 64),
                         nn.ReLU(), nn.Linear(64, 10))
"""
RUNNABLE = "--architecture network.py:build --shape 3x16x16"


def write_images():
    patterns = torch.rand(4, 3, 4, 4).repeat_interleave(4, 2).repeat_interleave(4, 3)
    for number in range(48):
        Path(f"data/{number % 4}").mkdir(parents=True, exist_ok=True)
        to_picture((200 * patterns[number % 4] + 50 * torch.rand(3, 16, 16)).byte()).save(
            f"data/{number % 4}/{number}.png"
        )


def test_each_step_is_reported_as_verify_would(command):
    save_file(network(384), "model.safetensors", {"format": "pt"})
    command("protect model.safetensors --key owner.key --message Acme -o marked.safetensors")
    line = "attack marked.safetensors cast:float16 noise:50 --key owner.key"
    steps = command(f"{line} -o out.safetensors --json").json["steps"]
    assert [(step["attack"], step["report"]["verdict"], step["report"]["message"]) for step in steps] == [
        (None, "intact", "Acme"),
        ("cast:float16", "changed", "Acme"),
        ("noise:50", "unmarked", None),
    ]
    assert steps[-1]["report"] == command("verify out.safetensors --key owner.key --json", code=3).json
    assert same_bits(load_file("out.safetensors"), apply(load_file("marked.safetensors"), Cast("float16"), Noise(50)))
    assert safe_open("out.safetensors", "pt").metadata() == {"format": "pt"}
    assert Path("out.safetensors").stat().st_mode == Path("owner.key.pub").stat().st_mode
    lines = command(line).out.splitlines()
    assert lines[1].startswith("cast:float16  owned, changed (p < 1e-") and lines[1].endswith('message "Acme"')


def test_shards_are_one_model_and_equal_matrices_stay_equal(command):
    state = network(256)
    state["tied.weight"] = state["body.2.weight"].clone()
    Path("model").mkdir()
    shards = {name: f"part{number % 2}.safetensors" for number, name in enumerate(state)}
    for shard in set(shards.values()):
        save_file({name: state[name] for name in state if shards[name] == shard}, f"model/{shard}")
    Path("model/model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    Path("model/notes.txt").write_text("kept")
    Path("model/owner.key").write_bytes(Path("owner.key").read_bytes())
    assert "held back owner.key" in command("attack model noise:0.1 prune:0.5 -o out").err
    after = Checkpoint(Path("out")).tensors()
    assert torch.equal(after["tied.weight"], after["body.2.weight"])
    assert (after["body.2.weight"] == 0).float().mean() > 0.6 > 0.4 > (after["body.10.weight"] == 0).float().mean()
    assert {path.name for path in Path("model").iterdir()} - {path.name for path in Path("out").iterdir()} == {
        "owner.key"
    }


def test_a_training_checkpoint_keeps_its_form_and_every_set_is_attacked(command):
    state = network(128)
    state["tied.weight"] = state["body.2.weight"]
    torch.save({"epoch": 3, "state_dict": state, "ema": network(128)}, "model.pt")
    before = Path("model.pt").read_bytes()
    command("attack model.pt quantise:4 cast:bfloat16 -o out.pt")
    old, new = torch.load("model.pt"), torch.load("out.pt")
    assert new["epoch"] == 3 and Path("model.pt").read_bytes() == before
    assert new["state_dict"]["tied.weight"].data_ptr() == new["state_dict"]["body.2.weight"].data_ptr()
    assert all(same_bits(new[name], apply(old[name], Quantise(4), Cast("bfloat16"))) for name in ("state_dict", "ema"))


def test_onnx_weights_are_attacked_in_their_graph(command):
    onnx, weight = pytest.importorskip("onnx"), torch.randn(128, 128)
    graph = onnx.helper.make_graph([], "net", [], [], [onnx.numpy_helper.from_array(weight.numpy(), "w")])
    onnx.save(onnx.helper.make_model(graph), "model.onnx")
    command("attack model.onnx prune:0.5 cast:bfloat16 -o out.onnx")
    assert same_bits(
        Checkpoint(Path("out.onnx")).tensors(), apply({"w": weight}, Prune(0.5), Cast("bfloat16"), Cast("float32"))
    )
    assert "ONNX" in command("attack model.onnx permute -o more.onnx", code=2).err


def test_a_stack_on_a_network_reports_key_samples_and_accuracy(command, key):
    write_images()
    Path("network.py").write_text(NETWORK)
    exec(NETWORK, scope := {})
    data, form = sf.srdw.open_dataset("data"), sf.srdw.InputFormat(3, 16, 16)
    model = sf.transfer.train(scope["build"](), data, sf.transfer.Schedule(steps=30, rate=3e-3), input_format=form)
    settings = sf.srdw.Settings(vae_steps=10, steps=100, core_weights=3000)
    sf.srdw.protect(model, key, "Acme", data, None, 12, input_format=form, settings=settings).save("receipt")
    save_file(cloned(model), "model.safetensors")
    stack = "permute fold preprocess:jpeg=95 new-head:4,steps=30 fine-tune:steps=2 recalibrate"
    options = "--key owner.key --receipt receipt --data data --json"
    steps = command(f"attack model.safetensors {stack} {options} {RUNNABLE} -o out.safetensors").json["steps"]
    assert [step["key_samples"]["owned"] for step in steps[:3] + steps[4:]] == [True] * 3 + [False] * 3
    assert min(step["accuracy"] for step in steps) > 0.9
    assert load_file("out.safetensors")["6.weight"].shape == (4, 64)


def test_accuracy_is_refused_where_a_missing_folder_would_shift_the_labels(command):
    write_images()
    Path("data/1").rename("data/7")
    Path("network.py").write_text(NETWORK)
    exec(NETWORK, scope := {})
    save_file(scope["build"]().state_dict(), "model.safetensors")
    result = command(f"attack model.safetensors prune:0.1 --test-data data {RUNNABLE}", code=2)
    assert "has 10 classes and the labelled images 4" in result.err


def test_library_folders_load_again_in_their_library(command):
    timm, transformers = pytest.importorskip("timm"), pytest.importorskip("transformers")
    timm.models._hub.save_for_hf(timm.create_model("test_resnet"), "timm", safe_serialization=True)
    command("attack timm fold new-head:5 permute -o timm-out")
    assert timm.create_model("local-dir:timm-out", pretrained=True).fc.out_features == 5
    config = transformers.GPT2Config(n_layer=1, n_embd=64, n_head=2, vocab_size=99, bos_token_id=0, eos_token_id=0)
    (model := transformers.GPT2LMHeadModel(config).eval()).save_pretrained("gpt2")
    command("attack gpt2 permute -o gpt2-out")
    permuted, tokens = transformers.GPT2LMHeadModel.from_pretrained("gpt2-out"), torch.arange(9)[None]
    assert not torch.equal(permuted.lm_head.weight, model.lm_head.weight)
    assert torch.allclose(permuted(tokens).logits, model(tokens).logits, atol=1e-5)


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        ("prune:0.1", "give an output"),
        ("prune:0.1 -o model.safetensors --force", "is the input"),
        ("average:other.safetensors -o other.safetensors --force", "is the input"),
        ("prune:0.1 -o other.safetensors", "already exists"),
        ("prune:0.1 -o owner.key --force", "never replaced"),
        ("prune:0.1 -o out.pt", "cannot be called"),
        ("prune:0.1 -o out --receipt other.safetensors", "only with the key"),
        ("prune:0.1 permute -o out", "architecture"),
        ("prune:0.1 average:other.safetensors -o out", "cannot average"),
    ],
)
def test_a_refusal_leaves_every_file_as_it_was(command, rest, message):
    save_file(network(64), "model.safetensors")
    save_file(network(32), "other.safetensors")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert message in command(f"attack model.safetensors {rest}", code=2).err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
