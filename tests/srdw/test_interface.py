"""The options and model arguments that `sf.srdw` and `sf.attacks` share with the rest of the library."""

import json
import logging
from types import SimpleNamespace

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file, save_file
from torch import nn

import srdw_fast as sf
from srdw_fast.cli import main
from srdw_fast.protection.applying.options import Options
from srdw_fast.srdw.exclusions import excluded_in

pytestmark = pytest.mark.filterwarnings(
    "ignore::srdw_fast.errors.MarkWarning", "ignore::srdw_fast.srdw.WeakMarkWarning"
)

QUICK = {"vae_steps": 10, "steps": 120, "steering": 0, "locality": 0, "core_weights": 10_000, "max_change": 0.01}
NETWORK = """
from torch import nn

def build():
    return nn.Sequential(nn.Flatten(), nn.Linear(768, 64), nn.ReLU(), nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 10))
"""


@pytest.fixture(scope="module")
def stored(tmp_path_factory, key, source):
    """A file whose names have a wrapper's prefix, marked but for its middle layer."""
    folder, scope, lines = tmp_path_factory.mktemp("interface"), {}, []
    (folder / "network.py").write_text(NETWORK)
    exec(NETWORK, scope)
    torch.manual_seed(0)
    network = sf.transfer.train(scope["build"](), source, sf.transfer.Schedule(steps=40, rate=2e-3))
    save_file({f"module.{name}": t for name, t in network.state_dict().items()}, path := folder / "model.safetensors")
    output, architecture = folder / "marked.safetensors", f"{folder / 'network.py'}:build"
    options = {"max_change": 0.05, "seal": sf.SealSettings(block_bytes=4096), "exclude": "module.3"}
    options |= {"settings": sf.srdw.Settings(**QUICK), "output": output, "architecture": architecture}
    log, handler = logging.getLogger("srdw_fast"), logging.Handler()
    level, handler.emit = log.level, lambda record: lines.append(record.getMessage())
    log.addHandler(handler)
    log.setLevel(logging.DEBUG)
    try:
        receipt = sf.srdw.protect(path, key, "Acme", source, None, 12, **options)
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
    return SimpleNamespace(path=path, output=output, architecture=architecture, receipt=receipt, lines=lines)


def test_an_excluded_layer_keeps_every_bit_and_the_argument_beats_the_setting(stored, key):
    before, after = load_file(stored.path), load_file(stored.output)
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert {"module.1.weight", "module.5.weight"} <= changed
    assert changed.isdisjoint({"module.3.weight", "module.3.bias"})
    assert stored.receipt.open(key).record.max_change == 0.05
    assert sf.verify_checkpoint(stored.output, key).intact


def test_the_log_shows_each_phase(stored):
    assert {line.partition(":")[0] for line in stored.lines} >= {"reading source", "training the VAE", "embedding"}


def test_a_path_is_verified_and_its_core_restored(stored, key, tmp_path):
    assert sf.srdw.verify(stored.output, key, stored.receipt, architecture=stored.architecture).owned
    report = sf.srdw.verify_core(stored.output, key, stored.receipt)
    assert (report.verdict, report.changes) == ("intact", ())
    assert json.loads(json.dumps(report.to_dict())) == report.to_dict()
    assert sf.srdw.verify_core(stored.path, key, stored.receipt).verdict == "unmarked"

    restored = sf.srdw.restore_core(stored.output, key, stored.receipt, output=tmp_path / "core.safetensors")
    assert restored == ["module.1.weight", "module.5.weight"]
    report = sf.srdw.verify_core(tmp_path / "core.safetensors", key, stored.receipt)
    assert report.verdict == "changed"
    assert [change.tensor for change in report.changes] == ["1.weight", "5.weight"]


def test_attacks_take_a_path(stored):
    prune = sf.attacks.Prune(0.3)
    expected, found = prune(load_file(stored.output)), prune(stored.output)
    assert found.keys() == expected.keys() and all(torch.equal(found[name], expected[name]) for name in found)
    network = sf.attacks.apply(stored.output, prune, architecture=stored.architecture)
    assert torch.equal(network[1].weight, expected["module.1.weight"])


def test_a_finding_counts_both_of_its_tests(stored, key):
    options = {"key": key, "receipt": stored.receipt, "architecture": stored.architecture}
    found = sf.attacks.attack_checkpoint(stored.output, [sf.attacks.Quantise(8)], **options)[0]
    assert found.p_value == pytest.approx(10**found.log10_p) and found.to_dict()["owned"] is True
    assert found.log10_p == pytest.approx(min(found.report.log10_p, found.key_samples.log10_p) + 0.30103, abs=1e-4)
    assert found.to_dict()["key_samples"] == found.key_samples.to_dict()


def test_a_thief_can_exclude_too(stored):
    before = load_file(stored.path)
    after = sf.attacks.parse("overwrite:max-change=0.05,exclude=3")(before)
    assert torch.equal(after["module.3.weight"], before["module.3.weight"])
    assert not torch.equal(after["module.1.weight"], before["module.1.weight"])


def test_a_tied_tensor_is_excluded_under_all_of_its_names():
    network = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(3)))
    network[2].weight = network[0].weight
    assert excluded_in(network, network, Options(exclude=("2",))) == ("0.weight", "2.weight")


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"exclude": "haed"}, "no tensor"),
        ({"exclude": "head", "settings": sf.srdw.Settings(core_layers=1)}, "raise core_layers"),
        ({"seal": 4096}, "SealSettings"),
        ({"max_change": -1}, "max_change"),
        ({"output": "marked.safetensors"}, "changed in place"),
        ({"architecture": "timm:resnet18"}, "for a path"),
    ],
)
def test_bad_options_are_refused_before_the_work(model, key, source, monkeypatch, options, complaint):
    monkeypatch.setattr("srdw_fast.srdw.pipeline.prepare", None)
    with pytest.raises(sf.InputError, match=complaint):
        sf.srdw.protect(model, key, "Acme", source, **options)


def test_a_path_needs_an_output(key, source):
    with pytest.raises(sf.InputError, match="give `output`"):
        sf.srdw.protect("model.safetensors", key, "Acme", source)
    with pytest.raises(sf.InputError, match="give `output`"):
        sf.srdw.restore_core("model.safetensors", key, "model.receipt")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--stage", "rest"], "no stage 'rest'"),
        (["--part", "rest"], "no stage 'rest'"),
        (["--paper", "hidden", "--seed", "1"], "are for --paper srdw"),
        (["--paper", "hidden"], "not an empty folder"),
    ],
)
def test_reproduce_passes_each_paper_its_own_options(tmp_path, arguments, complaint):
    (tmp_path / "taken").touch()
    result = CliRunner().invoke(main, ["reproduce", "--data", str(tmp_path), "-o", str(tmp_path), *arguments])
    assert result.exit_code == 2 and complaint in result.output


def test_carry_takes_a_path_and_marks_the_target_with_its_options(stored, key, source):
    options = {"settings": sf.srdw.Settings(**QUICK), "architecture": stored.architecture}
    options |= {"max_change": 0.06, "exclude": ["3.*"]}
    carried, receipt = sf.srdw.carry(stored.output, key, stored.receipt, lambda same: same, source, **options)
    assert torch.equal(carried[3].weight, load_file(stored.path)["module.3.weight"])
    assert receipt.open(key).record.max_change == 0.06
    assert sf.srdw.verify(carried, key, stored.receipt).owned
