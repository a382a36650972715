import numpy as np
import pytest
import torch
from samples import cloned, lenet, network, same_bits, with_matrices

import srdw_fast as sf
from srdw_fast.attacks import Cast, Noise, Overwrite, Prune, Quantise

MESSAGE = "Acme / licensee 17"
pruned, marked_again = Prune(0.8, "tensor"), Overwrite(sf.Key(bytes(32)))

JOURNEYS = {
    "float16": Cast(torch.float16),
    "int8": Quantise(8),
    "int4": Quantise(4),
    "noise": Noise(0.3),
    "pruned": pruned,
    "rescaled rows": lambda model: with_matrices(model, lambda t: t.flatten(1) * (torch.rand(len(t), 1) + 0.5)),
    "new head": lambda model: model | {"head.weight": torch.randn(7, 1024), "head.bias": torch.zeros(7)},
    "prefix": lambda model: {f"backbone.{name}": tensor for name, tensor in model.items()},
    "dropped matrix": lambda model: {name: tensor for name, tensor in model.items() if name != "body.2.weight"},
    "marked again": marked_again,
}


@pytest.mark.parametrize("journey", JOURNEYS)
def test_the_message_survives_and_the_unmarked_model_is_not_owned(key, journey):
    model = network()
    assert not sf.verify(JOURNEYS[journey](model), key).owned
    sf.protect(model, key, MESSAGE)
    report = sf.verify(JOURNEYS[journey](model), key)
    assert (report.verdict, report.message) == ("changed", MESSAGE)
    assert report.evidence[0].log10_p < -50


@pytest.mark.parametrize("journey", ["float16", "prefix", "int8"])
@pytest.mark.parametrize("make", [lambda: lenet().state_dict(), lambda: network(512)])
def test_digits_carry_the_message_of_a_smaller_model(key, make, journey):
    sf.protect(model := make(), key, MESSAGE)
    suspect = JOURNEYS[journey](model)
    report = sf.verify(suspect, key)
    assert report.owned
    assert report.message == MESSAGE or (journey == "int8" and report.message is None)


def test_a_long_message_is_recognised_by_its_receipt(key):
    message = "A licensee whose name does not fit in 24 bytes"
    receipt = sf.protect(model := network(), key, message)
    assert sf.verify(pruned(model), key).message is None
    assert sf.verify(pruned(model), key, receipt).message == message


def test_a_receipt_never_lends_its_message_to_another_copy(key):
    model = network()
    receipt = sf.protect(cloned(model), key, "Innocent")
    sf.protect(model, key, "Leaker")
    with pytest.raises(sf.InputError, match="another model or copy"):
        sf.verify(pruned(model), key, receipt)
    report = sf.verify(with_matrices(model, lambda t: t + 1.2 * t.std() * torch.randn_like(t)), key, receipt)
    assert report.owned and report.message is None


def test_subtracting_the_original_sharpens_a_light_fingerprint(key):
    original = network(384)
    sf.protect(model := cloned(original), key, MESSAGE)
    suspect = JOURNEYS["float16"](model)
    blind, informed = (sf.verify(suspect, key, original=base).evidence[0].log10_p for base in (None, original))
    assert informed < blind - 20
    assert not sf.verify(original, key, original=original).owned


@pytest.mark.parametrize("make", [lambda: lenet().state_dict(), lambda: network(384)])
def test_p_values_under_wrong_keys_are_no_smaller_than_chance(key, make):
    sf.protect(model := make(), key, MESSAGE)
    weights = sf.Weights(model)
    reports = [sf.verify(weights, sf.Key(seed.to_bytes(32))) for seed in range(200)]
    assert not any(report.owned or report.message or report.changes for report in reports)
    assert (np.array([report.p_value for report in reports]) < 0.1).mean() <= 0.1


def test_a_second_mark_comes_off_and_leaves_the_first(key):
    sf.protect(model := network(), key, MESSAGE)
    stolen = marked_again(model)
    assert sf.verify(stolen, sf.Key(bytes(32))).intact
    receipt = sf.protect(stolen := cloned(model), sf.Key(bytes(32)), "Thief")
    sf.restore(stolen, sf.Key(bytes(32)), receipt)
    assert same_bits(stolen, model)


@pytest.mark.parametrize(
    "suspect",
    [
        {"w": torch.randint(256, (2048, 512), dtype=torch.uint8), "scales": torch.rand(2048, 8)},
        {"q.lora_A.weight": torch.randn(8, 1024), "q.lora_B.weight": torch.randn(1024, 8)},
        {"bias": torch.ones(3)},
        {},
    ],
)
def test_too_little_to_compare_is_inconclusive(key, suspect):
    assert sf.verify(suspect, key).verdict == "inconclusive"
