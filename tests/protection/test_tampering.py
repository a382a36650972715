import hashlib
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import cloned, flip, lenet, network, same_bits

import srdw_fast as sf

BLOCK = 16384


@pytest.fixture
def marked(key):
    model = network(512)
    model["body.2.weight"][64:96] = 0  # a block with no carriers
    return model, sf.protect(model, key, "Acme")


def found(model, key, receipt=None, **settings):
    report = sf.verify(model, key, receipt, **settings)
    assert report.owned and not report.intact
    return [(change.tensor, change.kind, change.start, change.stop) for change in report.changes]


def block_of(model, name, element):
    size = 65536 // model[name].element_size()
    return name, "modified", element // size * size, min(element // size * size + size, model[name].numel())


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
def test_any_flipped_bit_is_placed_in_its_own_block(key, precision):
    original, chooser = network(256, precision), random.Random(0)
    sf.protect(model := cloned(original), key, "Acme")
    places = [(name, chooser.randrange(t.numel())) for name, t in model.items() if t.numel() for _ in range(8)]
    for name, tensor in model.items():  # whatever the marks changed: tags, frames, digits and the record
        changed = (tensor != original[name]).flatten().nonzero().flatten().tolist()
        places += [(name, element) for element in chooser.sample(changed, min(len(changed), 15))]
    for name, element in places:
        for bit in (0, chooser.randrange(8 * model[name].element_size())):
            flip(model[name], element, bit)
            assert found(model, key) == [block_of(model, name, element)]
            flip(model[name], element, bit)
    assert sf.verify(model, key).intact


def test_every_low_bit_of_a_block_is_covered(key):
    model = {"small": torch.randn(64, 64), "large": torch.randn(128, 128)}
    sf.protect(model, key, "Acme")
    for element in range(0, 1200):  # the tag's carriers lie in the first quarter
        flip(model["small"], element)
        assert not sf.verify(model, key).intact
        flip(model["small"], element)


def test_a_change_in_a_block_of_zeros(key, marked):
    marked[0]["body.2.weight"][70, 3] = 1
    assert found(marked[0], key) == [block_of(marked[0], "body.2.weight", 70 * 512)]


def test_swapped_blocks_and_swapped_tensors(key, marked):
    model = cloned(marked[0])
    blocks = model["body.10.weight"].view(-1, BLOCK)
    blocks[[1, 5]] = blocks[[5, 1]]
    assert found(model, key) == [block_of(model, "body.10.weight", at * BLOCK) for at in (1, 5)]
    model = marked[0] | {"body.2.weight": marked[0]["body.10.weight"], "body.10.weight": marked[0]["body.2.weight"]}
    assert len(found(model, key)) == 32


@pytest.mark.parametrize("message", ["Other", "Acme"])
def test_a_block_from_another_copy_or_version(key, message):
    ours = network(512)
    theirs = cloned(ours)
    theirs["head.bias"] += message == "Acme"
    sf.protect(ours, key, "Acme")
    sf.protect(theirs, key, message)
    ours["head.weight"] = theirs["head.weight"]
    assert found(ours, key) == [block_of(ours, "head.weight", 0)]


def test_dropped_added_reshaped_and_renamed_tensors(key, marked):
    model = cloned(marked[0])
    del model["norm.steps"], model["empty"]
    model["extra"], model["head.bias"] = torch.zeros(3), model["head.bias"].view(4, 5)
    model["gamma"], model["z"] = model.pop("norm.running_var"), model.pop("body.0.weight")
    assert {(change.tensor, change.kind, change.was) for change in sf.verify(model, key).changes} == {
        ("norm.steps", "missing", None),
        ("empty", "missing", None),
        ("extra", "added", None),
        ("head.bias", "modified", None),
        ("gamma", "renamed", "norm.running_var"),
        ("z", "renamed", "body.0.weight"),
    }


def test_changes_bear_the_suspects_own_names(key, marked):
    model = {f"module.{name}": tensor for name, tensor in marked[0].items()}
    assert sf.verify(model, key).intact
    model["module.head.bias"][0] += 1
    assert found(model, key) == [("module.head.bias", "modified", 0, 20)]


def test_blocks_are_located_when_every_replica_of_the_directory_is_gone(key):
    model, chunks = lenet().state_dict(), sf.SealSettings(chunks={"7.weight": 12, "9.weight": 4})
    receipt = sf.protect(model, key, "Acme", seal=chunks)
    model["7.weight"].view(-1)[:16000] *= 1.01
    model["9.weight"].view(-1)[:5040] *= 1.01
    damaged = [("7.weight", "modified", at, at + 4000) for at in range(0, 16000, 4000)]
    damaged += [("9.weight", "modified", at, at + 2520) for at in (0, 2520)]
    assert found(model, key, receipt) == damaged
    blind = found(model, key, seal=chunks)
    assert [change for change in blind if change[1] == "modified"] == damaged
    assert {change[0] for change in blind if change[1] == "unverifiable"} == model.keys() - {"7.weight", "9.weight"}


def test_restoring_a_changed_or_unmarked_model_fails_and_changes_nothing(key, marked):
    model, receipt = marked
    with pytest.raises(sf.RestoreError, match="no mark"):
        sf.restore(model, sf.Key(bytes(32)))
    flip(model["norm.running_var"], 3)
    before = cloned(model)
    for given_receipt in (None, receipt):
        with pytest.raises(sf.RestoreError, match=r"changed.*norm\.running_var"):
            sf.restore(model, key, given_receipt)
    assert same_bits(model, before)


def test_restoring_checks_the_digest_before_it_changes_anything(key, marked, monkeypatch):
    monkeypatch.setattr("srdw_fast.marks.fingerprint.pattern.shift_fingerprint", lambda *_: None)
    before = cloned(marked[0])
    with pytest.raises(sf.RestoreError, match="digest"):
        sf.restore(marked[0], key, marked[1])
    assert same_bits(marked[0], before)


def test_a_model_that_was_only_renamed_is_restored(key):
    original = network()
    sf.protect(model := cloned(original), key, "Acme")
    sf.restore({f"backbone.{name}": tensor for name, tensor in model.items()}, key)
    assert same_bits(model, original)


def test_another_models_receipt_or_another_keys(key, marked):
    other = sf.protect(network(512), key, "Acme")
    for action in (sf.verify, sf.restore):
        with pytest.raises(sf.InputError, match="another model"):
            action(marked[0], key, other)
        with pytest.raises(sf.InputError, match="not with this key"):
            action(marked[0], sf.Key(bytes(32)), marked[1])


@given(st.floats(0, 1, exclude_max=True), st.integers(1, 255), st.booleans())
def test_a_damaged_receipt_is_refused(key, marked, place, change, repair_checksum):
    data = bytearray(marked[1].data)
    at = 10 + int(place * (len(data) - 26))
    data[at] ^= change
    if repair_checksum:
        data[-16:] = hashlib.sha256(data[:-16]).digest()[:16]
    for damaged in (bytes(data), marked[1].data[:at]):
        with pytest.raises(sf.InputError, match="receipt"):
            sf.Receipt(damaged).open(key)
