"""One interface: any model argument, one set of options, and results that read alike in Python and as JSON."""

import inspect
import json
import logging
from importlib.metadata import version
from pathlib import Path

import click
import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file, save_file
from samples import cloned, same_bits
from torch import nn

import srdw_fast as sf
from srdw_fast import progress
from srdw_fast.cli import main

OPTIONS = {"max_change": 0.1, "payload": b"hi", "seal": sf.SealSettings(4096), "exclude": ["*.codebook"]}
FLAGS = "--max-change 0.1 --payload payload --seal 4096 --exclude *.codebook"


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch, key):
    monkeypatch.chdir(tmp_path)
    key.save("key")
    Path("key.pub").write_bytes(key.public_pem())


@pytest.fixture
def model():
    model = {f"layers.{n}.weight": torch.randn(384, 384) * 0.03 for n in range(3)} | {
        "vq.codebook": torch.randn(400, 400)
    }
    save_file(model, "model.safetensors")
    return model


def run(line):
    return CliRunner().invoke(main, line.split())


def only_copy(folder):
    return next(Path(folder).glob("copies/*.safetensors"))


def test_every_way_to_mark_gives_the_same_weights_under_the_same_options(key, model):
    sf.protect(expected := cloned(model), key, "Acme", **OPTIONS)
    assert [name for name in model if torch.equal(model[name], expected[name])] == ["vq.codebook"]
    assert sf.verify(expected, key).intact and sf.read_payload(expected, key) == b"hi"
    for _ in sf.marked_copies(model, key, ["Acme"], **OPTIONS):
        assert same_bits(model, expected)
    Path("payload").write_bytes(b"hi")
    Path("names.txt").write_text("Acme")
    sf.protect("model.safetensors", key, "Acme", output="a", **OPTIONS)
    sf.protect_checkpoint(model, key, "Acme", "b", **OPTIONS)
    assert run(f"protect model.safetensors --key key --message Acme -o c {FLAGS}").exit_code == 0
    sf.issue(model, key, ["Acme"], "d", **OPTIONS)
    assert run(f"issue model.safetensors --key key --licensees names.txt -o e {FLAGS}").exit_code == 0
    sf.issue("a", key, ["Acme"], "f", receipt="a.receipt", seal=OPTIONS["seal"])  # it keeps the other three
    for path in ("a", "b", "c", only_copy("d"), only_copy("e"), next(Path("f").glob("copies/acme-????????????????"))):
        assert same_bits(load_file(path), expected)


def test_every_function_and_command_that_marks_has_the_options():
    functions = sf.protect, sf.protect_checkpoint, sf.marked_copies, sf.issue, sf.srdw.protect, sf.hidden.protect
    assert all(OPTIONS.keys() <= inspect.signature(function).parameters.keys() for function in functions)
    for words in ("protect", "issue", "srdw protect", "hidden protect"):
        command = main
        for word in words.split():
            command = command.get_command(click.Context(command), word)
        assert OPTIONS.keys() <= {parameter.name for parameter in command.params}


@pytest.mark.parametrize("exclude", ["module.layers.1", "layers.1.weight", ["*.1.*"], "tied"])
def test_an_excluded_tensor_keeps_every_bit_under_any_of_its_names_and_is_still_sealed(key, model, exclude):
    model = {f"module.{name}": tensor for name, tensor in (model | {"tied": model["layers.1.weight"].clone()}).items()}
    before = cloned(model)
    receipt = sf.protect(model, key, "Acme", exclude=exclude)
    assert {name for name in model if torch.equal(model[name], before[name])} == {
        "module.layers.1.weight",
        "module.tied",
    }
    assert sf.verify(model | {"module.tied": -model["module.tied"]}, key).verdict == "changed"
    sf.restore(model, key, receipt)
    assert same_bits(model, before)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"exclude": ["codebok"]}, "no tensor of the model"),
        ({"exclude": "*"}, "not excluded"),
        ({"exclude": [3]}, "takes names"),
        ({"seal": 4096}, "must be a SealSettings"),
        ({"exclude": "vq", "edits": [sf.Edit("vq.codebook", [0], torch.ones(1))]}, "cannot be edited"),
    ],
)
def test_a_slip_in_the_options_is_refused(key, model, options, cause):
    for target, output in ((model, None), ("model.safetensors", "out")):
        with pytest.raises(sf.InputError, match=cause):
            sf.protect(target, key, "Acme", output=output, **options)
    assert same_bits(model, load_file("model.safetensors")) and not Path("out").exists()


@pytest.mark.parametrize("output", ["out.safetensors", "out.pt"])
def test_a_module_a_mapping_and_a_path_serve_alike(key, output):
    module = nn.Sequential(nn.Linear(640, 640), nn.Linear(640, 640), nn.Linear(640, 640))
    module[2].weight = module[0].weight
    before = cloned(module)
    receipt = sf.protect(module, key, "Acme", output=output)
    marked = load_file(output) if "safe" in output else torch.load(output)
    assert same_bits(cloned(module), before) and marked.keys() == before.keys()
    for suspect in (output, Path(output), marked):
        assert sf.verify(suspect, key, receipt, original=module).intact
        sf.restore(suspect, key, receipt, output=(back := Path("back.safetensors" if "safe" in output else "back.pt")))
        assert sf.verify(marked, key, original=back).intact and sf.commit(back, key) == sf.commit(module, key)
        assert sf.fingerprint_cost(back, key).full == pytest.approx(sf.fingerprint_cost(before, key).full, rel=0.5)
        back.unlink()
    for in_place in (lambda: sf.protect(output, key, "Acme"), lambda: sf.restore(output, key)):
        with pytest.raises(sf.InputError, match="give `output`"):
            in_place()


def test_the_json_of_a_command_is_its_results_dictionary(key, model):
    done = json.loads(run("protect model.safetensors --key key --message Acme -o out --json").stdout)
    Path("out").rename("first"), Path("out.receipt").unlink(), Path("out.sig").unlink()
    assert done == sf.protect_checkpoint("model.safetensors", key, "Acme", "out").to_dict()
    owner, customer = sf.verify("out", key).to_dict(), sf.verify_signature("out", "key.pub").to_dict()
    assert owner == json.loads(run("verify out --key key --json").stdout)
    assert json.loads(json.dumps(customer)) == json.loads(run("verify out --public-key key.pub --json").stdout)
    assert all(list(owner[name]) == list(customer[name]) for name in ("verdict", "changes", "notes", "unchecked"))
    assert owner["owned"] is customer["owned"] is owner["intact"] is customer["intact"] is True


@pytest.mark.parametrize(
    ("line", "kind"),
    [
        ("verify nowhere --key key", "InputError"),
        ("verify x --key none", "FileNotFoundError"),
        ("trace", "MissingParameter"),
    ],
)
def test_with_json_an_error_is_json(line, kind):
    result = run(f"{line} --json")
    error = json.loads(result.stdout)
    assert (error["kind"], error["exit_code"], result.exit_code) == (kind, 2, 2) and error["error"] in result.stderr
    assert not run(line).stdout


def test_long_work_shows_progress_in_a_log(key, model, monkeypatch, caplog):
    assert not run("protect model.safetensors --key key --message Acme -o quick").stderr
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    result = run("protect model.safetensors --key key --message Acme -o out --json")
    assert "protect: step 1 of 7" in result.stderr and json.loads(result.stdout)
    with caplog.at_level(logging.INFO, "srdw_fast"):
        sf.issue(model, key, ["Acme", "Globex"], "release")
    assert "issue: copy 2 of 2" in caplog.text


def test_the_version_is_exported():
    assert sf.__version__ == version("srdw-fast")
