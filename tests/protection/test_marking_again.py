"""A marked model that has since changed cannot be restored, so `protect` takes it as it is."""

import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from samples import cloned, same_bits

import srdw_fast as sf


def tuned(key, side, noise=0.02):
    model = {f"layers.{n}.weight": torch.randn(side, side) * 0.03 for n in range(4)}
    sf.protect(model, key, "Acme")
    return {name: weight + torch.randn_like(weight) * 0.03 * noise for name, weight in model.items()}


@pytest.mark.parametrize("noise", [1e-6, 0.3])
def test_the_old_licensee_leaves_no_trace_and_the_changed_model_comes_back(key, noise):
    before = cloned(model := tuned(key, 640, noise))
    with pytest.raises(sf.RestoreError, match="protect takes it"):
        sf.restore(model, key)
    receipt = sf.protect(model, key, "Globex")
    assert (sf.verify(model, key).intact, sf.verify(model, key).message) == (True, "Globex")
    leak = {name: weight.bfloat16() for name, weight in model.items()}
    for original in (None, before):
        assert [found.name for found in sf.trace(leak, key, ["Acme", "Globex"], receipt, original).licensees] == [
            "Globex"
        ]
    sf.restore(model, key, receipt)
    assert same_bits(model, before)


def test_a_small_model_is_told_the_allowance_that_it_needs(key):
    model = tuned(key, 288)
    with pytest.raises(sf.InputError, match="it needs") as refusal:
        sf.protect(model, key, "Globex")
    sf.protect(model, key, "Globex", max_change=float(re.findall(r"[\d.]+", str(refusal.value))[-1]))
    leak = {name: weight.bfloat16() for name, weight in model.items()}
    assert [found.name for found in sf.trace(leak, key, ["Acme", "Globex"]).licensees] == ["Globex"]


def test_a_folder_of_which_one_network_was_tuned_is_protected_and_issued(key, tmp_path):
    for name, side in (("big", 640), ("small", 576)):
        (tmp_path / "model" / name).mkdir(parents=True)
        weights = {f"{n}.weight": torch.randn(side, side) * 0.03 for n in range(4)}
        save_file(weights, tmp_path / "model" / name / "model.safetensors")
    sf.protect_checkpoint(tmp_path / "model", key, "Acme", tmp_path / "v1")
    with pytest.raises(sf.InputError, match="restore it first"):
        sf.protect_checkpoint(tmp_path / "v1", key, "Globex", tmp_path / "v2")
    path = tmp_path / "v1/big/model.safetensors"
    save_file({name: weight * 1.01 for name, weight in load_file(path).items()}, path)
    done = sf.protect_checkpoint(tmp_path / "v1", key, "Globex", tmp_path / "v2")
    issued = sf.issue(tmp_path / "v1", key, ["Globex"], tmp_path / "release")
    for copy, notes in ((done.output, done.notes), (tmp_path / "release" / issued.written[0].copy, issued.notes)):
        report = sf.verify_checkpoint(copy, key)
        assert (report.intact, report.message) == (True, "Globex") and "earlier mark" in notes[0]


def test_python_is_warned_of_any_part_without_a_fingerprint(key, tmp_path):
    small, large = {"w": torch.randn(128, 128)}, {"w": torch.randn(700, 700)}
    with pytest.warns(sf.NoFingerprintWarning):
        sf.protect(cloned(small), key, "Acme")
    with pytest.warns(sf.NoFingerprintWarning):
        list(sf.marked_copies(small, key, ["Acme"]))
    torch.save({"model": large, "critic": small}, tmp_path / "m.pt")
    with pytest.warns(sf.NoFingerprintWarning, match="critic"):
        assert "critic is too small" in " ".join(
            sf.protect_checkpoint(tmp_path / "m.pt", key, "A", tmp_path / "o").notes
        )
    with pytest.warns(sf.NoFingerprintWarning, match="critic"):
        sf.issue(tmp_path / "m.pt", key, ["Acme"], tmp_path / "release")
