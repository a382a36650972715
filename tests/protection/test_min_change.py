"""`min_change`, with which an owner buys a stronger fingerprint than a model needs."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from samples import cloned, same_bits

import srdw_fast as sf


@pytest.fixture(scope="module")
def original():
    return {"weight": torch.randn(2048, 1024, generator=torch.Generator().manual_seed(0)) / 32}


def change(model, original):
    return float((model["weight"] - original["weight"]).norm() / original["weight"].norm())


def test_only_min_change_buys_more_than_full_strength(original, key):
    full = sf.fingerprint_cost(original, key).full
    for options, cost in (({}, full), ({"min_change": full / 4}, full), ({"min_change": 0.15}, 0.15)):
        sf.protect(model := cloned(original), key, "Acme", max_change=0.2, **options)
        assert change(model, original) == pytest.approx(cost, rel=0.1) and sf.verify(model, key).intact
        sf.restore(model, key)
        assert same_bits(model, original)


def test_max_change_still_holds(original, key):
    sf.protect(model := cloned(original), key, "Acme", min_change=0.04)
    assert 0.036 < change(model, original) < 0.042
    for wrong, words in ((0.05, "above max_change=0.04"), (-1, "min_change is a relative change")):
        with pytest.raises(sf.InputError, match=words):
            sf.protect(cloned(original), key, "Acme", min_change=wrong)


def test_issued_copies_keep_it(original, key, tmp_path):
    save_file(model := cloned(original), tmp_path / "original.safetensors")
    options = {"max_change": 0.1, "min_change": 0.08}
    done = sf.protect_checkpoint(tmp_path / "original.safetensors", key, "Acme", tmp_path / "m.safetensors", **options)
    (row,) = sf.issue(done.output, key, ["Ann"], tmp_path / "out").written
    sf.protect(model, key, "Ann", **options)
    assert same_bits(load_file(tmp_path / "out" / row.copy), model) and change(model, original) > 0.07


def test_the_frozen_receipt_keeps_it():
    receipt = sf.Receipt.load(Path(__file__).parents[1] / "vectors" / "min-change" / "marked.receipt")
    record = receipt.open(sf.Key(bytes(range(32)))).record
    assert (record.min_change, record.max_change) == (0.15, 0.2)
