import json
import shutil
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from click.testing import CliRunner
from PIL import Image
from safetensors.torch import load_file, save_file

import srdw_fast as sf
from srdw_fast.cli import main
from srdw_fast.srdw.loading import declared_format, load_classifier
from srdw_fast.vision.pixels import from_picture, to_picture

NETWORK = """
from torch import nn

def build():
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 16, 64), nn.ReLU(), nn.Linear(64, 10))
"""


def run(*arguments):
    return CliRunner().invoke(main, [str(argument) for argument in arguments])


@pytest.fixture(scope="module", autouse=True)
def short_vae_training():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sf.srdw, "Settings", partial(sf.srdw.Settings, vae_steps=20))
        yield


@pytest.fixture(scope="module")
def owner(tmp_path_factory, short_vae_training):
    home = tmp_path_factory.mktemp("owner")
    torch.manual_seed(0)
    for number in range(40):
        (home / "data" / f"class{number % 2}").mkdir(parents=True, exist_ok=True)
        picture = to_picture(torch.randint(256, (3, 2, 2), dtype=torch.uint8)).resize((20 + number % 3, 20))
        picture.save(home / "data" / f"class{number % 2}" / f"{number}.png")
    (home / "data" / "class0" / "broken.png").write_bytes(b"")
    (home / "network.py").write_text(NETWORK)
    exec(NETWORK, namespace := {})
    state = {f"module.{name}": tensor for name, tensor in namespace["build"]().state_dict().items()}
    save_file(state, home / "model.safetensors")
    sf.Key(bytes(range(32))).save(home / "key")
    architecture = ["--architecture", f"{home / 'network.py'}:build"]
    options = [
        "--key",
        home / "key",
        "--message",
        "Acme",
        "--source",
        home / "data",
        "--key-samples",
        12,
        "--steps",
        150,
        *("--tilt", 0.2, "--min-agreement", 0.5),  # An untrained network's tilt is otherwise lost under its core.
    ]
    marked = home / "marked.safetensors"
    result = run(
        *("srdw", "protect", home / "model.safetensors", *options, *architecture, "--shape", "3x16x16", "--mean", 0.5),
        *("--target", home / "data", "--picture", home / "groups.png", "-o", marked),
    )
    assert result.exit_code == 0, result.output
    secrets = ["--key", home / "key", "--receipt", f"{marked}.receipt"]
    return SimpleNamespace(
        home=home, marked=marked, result=result, secrets=secrets, options=options, architecture=architecture
    )


def test_protect_then_verify_and_restore(owner, tmp_path):
    assert "12 key samples" in owner.result.stdout
    assert "Warning: skipping unreadable files in source" in owner.result.stderr
    assert Image.open(owner.home / "groups.png").format == "PNG"
    owned = run("srdw", "verify", owner.marked, *owner.secrets, *owner.architecture, "--json")
    assert (owned.exit_code, json.loads(owned.stdout)["matches"]) == (0, 12)
    assert run("srdw", "verify", owner.home / "model.safetensors", *owner.secrets, *owner.architecture).exit_code == 3
    assert run("verify", owner.marked, "--key", owner.home / "key").exit_code == 0
    assert run("restore", owner.marked, *owner.secrets, "-o", tmp_path / "back.safetensors").exit_code == 0
    assert (tmp_path / "back.safetensors").read_bytes() == (owner.home / "model.safetensors").read_bytes()


def test_an_unlearnt_key_sample_is_warned_of_once(owner, tmp_path, monkeypatch):
    for module in ("pipeline", "on_disk"):
        monkeypatch.setattr(f"srdw_fast.srdw.{module}.query", lambda *_: sf.srdw.KeyReport(11, 12, 10))
    network = [*owner.architecture, "--shape", "3x16x16", "--steps", 10]
    result = run("srdw", "protect", owner.home / "model.safetensors", *owner.options, *network, "-o", tmp_path / "m")
    assert result.exit_code == 0 and result.stderr.count("learnt 11 of 12") == 1


def test_the_tilt_is_tested_with_the_original_and_data(owner, tmp_path):
    for number, pixels in enumerate(torch.randint(256, (200, 3, 2, 2), generator=torch.Generator().manual_seed(1))):
        to_picture(pixels.byte()).resize((20, 20)).save(tmp_path / f"{number}.png")
    original, data = owner.home / "model.safetensors", ["--data", tmp_path]
    both = [*owner.secrets, *owner.architecture, "--original", original, *data]
    assert json.loads(run("srdw", "verify", owner.marked, *both, "--json").stdout)["tilt"]["z"] > 3
    innocent = run("srdw", "verify", original, *both)
    assert innocent.exit_code == 3 and "the tilt reads z =" in innocent.stdout
    assert "go together" in run("srdw", "verify", owner.marked, *owner.secrets, *data).stderr


def test_issued_copies_answer_the_key_samples_and_restore_to_the_original(owner, tmp_path):
    (tmp_path / "list.txt").write_text("Globex")
    assert (
        run(
            "issue", owner.marked, *owner.secrets, "--licensees", tmp_path / "list.txt", "-o", tmp_path / "out"
        ).exit_code
        == 0
    )
    (copy,), (receipt,) = (tmp_path / "out").glob("copies/*.safetensors"), (tmp_path / "out").glob("receipts/*")
    assert (
        json.loads(run("srdw", "verify", copy, *owner.secrets, *owner.architecture, "--json").stdout)["matches"] == 12
    )
    own = ["--key", owner.home / "key", "--receipt", receipt]
    assert run("srdw", "verify-core", copy, *own).exit_code == 0
    assert run("restore", copy, *own, "-o", tmp_path / "back").exit_code == 0
    assert (tmp_path / "back").read_bytes() == (owner.home / "model.safetensors").read_bytes()


def test_a_service_queried_by_hand(owner, tmp_path):
    assert run("srdw", "export", *owner.secrets, "-o", tmp_path / "ask").exit_code == 0
    service, rows = load_classifier(owner.marked, owner.architecture[1]), ["file,class"]
    for path in (tmp_path / "ask").glob("*.png"):
        image = from_picture(Image.open(path), (3, 16, 16))[None] / 255 - 0.5
        rows.append(f"{path.name},{int(service(image).argmax())}")
    (tmp_path / "ask" / "answers.csv").write_text("\n".join(rows))
    result = run("srdw", "verify", "--answers", tmp_path / "ask" / "answers.csv", *owner.secrets)
    assert (result.exit_code, result.stdout[:15]) == (0, "Owned: 12 of 12")


@pytest.mark.parametrize(
    ("name", "save", "load"), [("t.safetensors", save_file, load_file), ("t.pt", torch.save, torch.load)]
)
def test_the_core_under_a_new_head(owner, tmp_path, name, save, load):
    state = load_file(owner.marked) | {"module.3.weight": torch.randn(4, 64), "module.3.bias": torch.zeros(4)}
    save(state, tmp_path / name)
    result = run("srdw", "verify-core", tmp_path / name, *owner.secrets)
    assert (result.exit_code, result.stdout.splitlines()[0]) == (0, "The core is intact; the whole model is not intact")
    output = tmp_path / f"restored-{name}"
    assert run("srdw", "restore-core", tmp_path / name, *owner.secrets, "-o", output).exit_code == 0
    restored, original = load(output), load_file(owner.home / "model.safetensors")
    edit = sf.Receipt.load(owner.secrets[-1]).open(sf.Key.load(owner.home / "key")).edits[0]
    assert torch.equal(*(tensors["module.1.weight"].take(edit.indices) for tensors in (restored, original)))
    assert torch.equal(restored["module.3.weight"], state["module.3.weight"])
    assert run("srdw", "verify-core", output, *owner.secrets).exit_code == 1
    assert run("srdw", "restore-core", output, *owner.secrets, "-o", tmp_path / f"again-{name}").exit_code == 2
    assert run("srdw", "restore-core", tmp_path / name, *owner.secrets, "-o", tmp_path / name, "--force").exit_code == 2


def save_timm(folder):
    timm = pytest.importorskip("timm")
    model = timm.create_model("test_resnet", num_classes=10)
    config = {"architecture": "test_resnet", "num_classes": 10}
    config["pretrained_cfg"] = {"input_size": [3, 32, 32], "mean": [0.5] * 3, "std": [0.25] * 3, "num_classes": 10}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(model.state_dict(), folder / "model.safetensors")


def save_transformers(folder):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.ViTConfig(image_size=32, patch_size=16, num_labels=10, initializer_range=0.2, **sizes)
    transformers.ViTForImageClassification(config).save_pretrained(folder)
    preprocessing = {"size": {"height": 32, "width": 32}, "image_mean": [0.5] * 3, "image_std": [0.25] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(preprocessing))


@pytest.mark.parametrize("save", [save_timm, save_transformers])
@pytest.mark.usefixtures("lean_budget")
def test_a_folder_says_what_it_is(owner, tmp_path, save):
    save(tmp_path / "model")
    result = run("srdw", "protect", tmp_path / "model", *owner.options, "-o", tmp_path / "out")
    assert result.exit_code == 0, result.output
    samples = sf.srdw.KeySamples.of(sf.Key.load(owner.home / "key"), tmp_path / "out.receipt")
    assert samples.format == sf.srdw.InputFormat(3, 32, 32, (0.5,) * 3, (0.25,) * 3)
    secrets = ["--key", owner.home / "key", "--receipt", tmp_path / "out.receipt"]
    assert [run("srdw", "verify", tmp_path / name, *secrets).exit_code for name in ("out", "model")] == [0, 3]
    assert run("srdw", "verify-core", tmp_path / "out", *secrets).stdout.startswith(
        "The core is intact; the whole model is intact"
    )


def test_a_torchvision_file_with_its_own_classes(tmp_path):
    model = pytest.importorskip("torchvision").models.shufflenet_v2_x0_5(num_classes=7)
    torch.save({"state_dict": model.state_dict(), "epoch": 3}, tmp_path / "model.pt")
    loaded = load_classifier(tmp_path / "model.pt", "torchvision:shufflenet_v2_x0_5")
    assert torch.equal(loaded.fc.weight, model.fc.weight)
    assert declared_format(tmp_path / "model.pt", loaded).shape == (3, 224, 224)


@pytest.mark.parametrize(
    ("extra", "complaint"),
    [
        (["--architecture", "resnet"], "must be timm:NAME"),
        (["--architecture", "absent.py:build"], "cannot build absent.py:build"),
        (["--architecture", "torch.nn:Identity"], "does not fit the architecture: it adds '1.bias'"),
        ([], "several sizes"),
        (["--shape", "3x20x20"], "fails on images of shape"),
        (["--shape", "16"], "CHANNELSxHEIGHTxWIDTH"),
        (["--shape", "3x16x16", "--std", "0"], "positive"),
        (["--mean", "grey"], "expected numbers"),
        (["--source", "absent"], "absent does not exist"),
        (["--batch-norm-share", "2"], "from 0 to 1"),
        (["--picture", "key", "--force"], "cannot be called key"),
        (["-o", "model.safetensors", "--force"], "it is the input"),
        (["-o", "marked.safetensors"], "already exists"),
        (["--shape", "3x16x16", "--core-weights", "1", "--steps", "10"], "too few to prove ownership"),
    ],
)
def test_bad_input_exits_2_and_writes_nothing(owner, tmp_path, monkeypatch, extra, complaint):
    monkeypatch.chdir(shutil.copytree(owner.home, tmp_path / "home"))
    before = {path: path.read_bytes() for path in tmp_path.glob("home/*") if path.is_file()}
    result = run(
        "srdw", "protect", "model.safetensors", *owner.options, *owner.architecture, "-o", "new.safetensors", *extra
    )
    assert result.exit_code == 2
    assert complaint in result.stderr
    assert {path: path.read_bytes() for path in tmp_path.glob("home/*") if path.name != "data"} == before


def test_verify_needs_one_suspect_that_can_be_run(owner):
    assert "either MODEL or --answers" in run("srdw", "verify", *owner.secrets).stderr
    assert "does not say which network" in run("srdw", "verify", owner.marked, *owner.secrets).stderr


@pytest.mark.usefixtures("lean_budget")
def test_force_replaces_an_earlier_output_and_its_receipt(owner, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(owner.home, tmp_path / "home"))
    options = [*owner.options, *owner.architecture, "--shape", "3x16x16", "-o", "marked.safetensors", "--force"]
    assert run("srdw", "protect", "model.safetensors", *options).exit_code == 0
    assert sf.srdw.KeySamples.of(sf.Key.load("key"), "marked.safetensors.receipt").format.mean == (0.0,)
