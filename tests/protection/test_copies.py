import pytest
import torch
from samples import cloned, network, same_bits, with_matrices

import srdw_fast as sf

NAMES = [f"Licensee {number}" for number in range(2000)]


@pytest.mark.parametrize("spare", [True, False], ids=["from a spare", "without room for one"])
def test_each_copy_is_what_protect_writes_and_the_original_returns(key, monkeypatch, spare):
    if not spare:
        monkeypatch.setattr("srdw_fast.protection.applying.copies._MOST_SPARE", 0)
    model = network(1024 if spare else 512)
    model["twin"] = model["body.2.weight"].clone()
    model["body.0.weight"] = model["body.0.weight"].to(memory_format=torch.channels_last)
    original = cloned(model)
    for name, receipt in sf.marked_copies(model, key, NAMES[:3]):
        assert sf.protect(alone := cloned(original), key, name) == receipt
        assert same_bits(model, alone)
    assert same_bits(model, original)
    for _ in sf.marked_copies(model, key, NAMES):
        break
    assert same_bits(model, original)


def copies(key, names, width=1024):
    model = network(width)
    return model, [cloned(model) for _ in sf.marked_copies(model, key, names)]


def named(model, key, ledger=NAMES):
    return sorted(suspect.name for suspect in sf.trace(model, key, ledger).licensees)


@pytest.mark.parametrize("count", [1, 2, 4])
def test_all_who_averaged_their_copies_are_named(key, count):
    original, own = copies(key, NAMES[100 : 100 + count])
    mean = {name: sum(copy[name] for copy in own) / count for name in original}
    assert named(sf.attacks.Quantise(8)(mean), key) == NAMES[100 : 100 + count]


def test_a_leaker_is_named_when_the_message_no_longer_decodes(key):
    _, (copy,) = copies(key, [NAMES[7]])
    noisy = with_matrices(copy, lambda tensor: tensor + 1.1 * tensor.std() * torch.randn_like(tensor))
    assert sf.verify(noisy, key).message is None
    assert named(noisy, key) == [NAMES[7]]


@pytest.mark.parametrize("width", [128, 512])
def test_smaller_models_and_long_names_are_traced(key, width):
    name = "A licensee whose name does not fit in 24 bytes"
    _, (copy,) = copies(key, [name], width)
    assert named(with_matrices(copy, torch.Tensor.half), key, [*NAMES, name]) == [name]


def test_nobody_is_named_for_the_original_or_for_a_stranger_to_the_ledger(key):
    original, (copy,) = copies(key, ["Not listed"])
    found, unmarked = sf.trace(copy, key, NAMES), sf.trace(original, key, NAMES)
    assert (found.licensees, found.report.owned, found.report.message) == ((), True, "Not listed")
    assert (unmarked.licensees, unmarked.report.owned) == ((), False)


def test_p_values_grow_with_the_ledger(key):
    _, (copy,) = copies(key, [NAMES[0]])
    few, many = (sf.trace(copy, key, NAMES[:count]).licensees[0].log10_p for count in (20, 2000))
    assert many == pytest.approx(few + 2, abs=0.01)
