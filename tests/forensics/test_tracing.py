import shutil
import unicodedata

import pytest
import torch
from safetensors.torch import load_file, save_file
from samples import cloned

import srdw_fast as sf


def test_an_intact_copy_is_named_as_firmly_as_by_scoring_every_name(key):
    model, names = {"weight": torch.randn(2048, 1024) * 0.03, "bias": torch.ones(8)}, list(map(str, range(300)))
    sf.protect(model, key, "17")
    intact = sf.trace(model, key, names)
    assert intact.report.intact and not sf.trace(model, key, names[:17]).licensees
    model["bias"] += 1
    changed = sf.trace(model, key, names)
    assert [suspect.name for suspect in intact.licensees] == ["17"] and not changed.report.intact
    assert abs(intact.licensees[0].log10_p - changed.licensees[0].log10_p) < 0.01


NAMES = ["Acme", "Globex", "Müller"]


def weights(side=640):
    return {f"layers.{n}.weight": torch.randn(side, side) * 0.03 for n in range(4)}


def named(found):
    return [suspect.name for suspect in found.licensees]


@pytest.fixture
def issue(key, tmp_path):
    """Gives the ledger, and each licensee's weights."""

    def run(model, product="model"):
        save_file(model, tmp_path / f"{product}.safetensors")
        done = sf.issue(tmp_path / f"{product}.safetensors", key, NAMES, tmp_path / product)
        return done.ledger, {row.licensee: cloned(load_file(tmp_path / product / row.copy)) for row in done.written}

    return run


@pytest.mark.parametrize("gone", ["copies", "original", "both", "receipts"])
def test_a_faint_merge_is_traced_through_whatever_leads_to_the_original(key, tmp_path, issue, gone):
    ledger, copies = issue(model := weights())
    merged = {name: weight.lerp(copies["Globex"][name], 0.1) for name, weight in model.items()}
    noisy = {name: weight + 0.003 * torch.randn_like(weight) for name, weight in model.items()}
    assert not sf.verify(merged, key).owned
    if gone == "receipts":
        shutil.rmtree(ledger.parent / "receipts")
    if gone != "original":
        shutil.rmtree(ledger.parent / "copies")
    if gone in ("original", "both"):
        save_file(weights(), tmp_path / "model.safetensors")  # another model has taken its place
    before = sorted(ledger.parent.rglob("*"))
    found, control = sf.trace(merged, key, ledger), sf.trace(noisy, key, ledger)
    if gone == "both":
        assert (named(found), found.report.verdict) == ([], "inconclusive") and "give it" in found.report.notes[0]
    else:
        assert named(found) == ["Globex"] and found.report.owned
        assert (named(control), control.report.verdict) == ([], "unmarked")
    assert sf.trace(model, key, ledger).report.verdict == "unmarked" and sorted(ledger.parent.rglob("*")) == before


def test_one_untouched_block_names_its_licensee_under_any_name(key, issue):
    ledger, copies = issue(model := weights() | {"norm": torch.randn(5000)})
    leak = weights() | {"renamed": copies["Müller"]["norm"]}
    found = sf.trace(leak, key, ledger)
    assert named(found) == ["Müller"] and found.report.verdict == "changed"
    assert not sf.trace(leak | {"renamed": model["norm"]}, key, ledger).report.owned


@pytest.mark.parametrize("other", ["shape", "weights", "sister"])
def test_a_copy_of_another_product_is_not_traced_through_this_ledger(key, issue, other):
    ledger, copies = issue(model := weights())
    sister = {name: weight + 0.003 * torch.randn_like(weight) for name, weight in model.items()}
    wrong, _ = issue({"shape": weights(576), "weights": weights(), "sister": sister}[other], "other")
    pruned = {name: w * (w.abs() > w.abs().median()) for name, w in copies["Globex"].items()}
    cast = {name: weight.half() for name, weight in copies["Globex"].items()}
    for leak in (copies["Globex"], cast, pruned)[: 2 if other == "sister" else 3]:
        assert named(sf.trace(leak, key, ledger)) == ["Globex"]
        found = sf.trace(leak, key, wrong)
        assert not found.licensees and found.report.owned and "not the model that" in found.report.notes[-1]


@pytest.mark.parametrize("attack", ["noise:0.1", "noise:0.5", "quantise:4", "prune:0.6", "overwrite"])
def test_a_thiefs_own_changes_do_not_make_a_leak_another_product(key, issue, attack):
    ledger, copies = issue(weights())
    leak = sf.attacks.parse(attack)(copies["Globex"])
    assert named(sf.trace(leak, key, ledger)) == ["Globex"]
    del leak["layers.3.weight"]
    assert named(sf.trace(leak, key, ledger)) == ["Globex"]


def test_a_folder_of_several_suspects_gives_each_licensees_file(key, issue):
    ledger, copies = issue(weights())
    found = sf.trace(ledger.parent / "copies", key, ledger)
    assert sorted((one.name, one.parts[0][:4]) for one in found.licensees) == list(
        zip(NAMES, ("acme", "glob", "mull"), strict=True)
    )
    averaged = {name: (weight + copies["Globex"][name]) / 2 for name, weight in copies["Acme"].items()}
    assert not found.mixed and sf.trace(averaged, key, ledger).mixed


@pytest.mark.parametrize(("marked", "listed"), [("NFC", "NFD"), ("NFD", "NFC"), ("NFD", "NFD")])
def test_a_name_is_traced_however_its_accents_are_stored(key, marked, listed):
    sf.protect(model := weights(), key, unicodedata.normalize(marked, "Müller"))
    name = unicodedata.normalize(listed, "Müller")
    for leak in (model, {name: weight.bfloat16() for name, weight in model.items()}):
        assert named(sf.trace(leak, key, ["Acme", name])) == [name]
