"""A stored model with a table, a mask and a running average: every later release must place and read it alike."""

import hashlib
from pathlib import Path

import srdw_fast as sf
from srdw_fast.checkpoints import Checkpoint
from srdw_fast.marks import chance, codes, names
from srdw_fast.marks.fingerprint import pattern

VECTORS = Path(__file__).parents[1] / "vectors"


def test_places_among_neighbours():
    key = sf.Key.load(VECTORS / "1" / "test.key")
    entries = names.in_order(Checkpoint(VECTORS / "4" / "neighbours.safetensors").parts[""].read())[0]
    slots = pattern.slots(entries)
    assert {entries[number].name: (slot.rank, slot.mask and slot.mask.name) for number, slot in slots.items()} == {
        "ema.0": (0, None),
        "ema.1": (1, None),
        "net.0.weight_orig": (0, "net.0.weight_mask"),
        "net.1.weight": (1, None),
    }
    sums = pattern.read(entries, key, slots).sums
    assert hashlib.sha256(sums).hexdigest() == "b7a73b58ef734e4fbe4bc40807086c4f2683696656873a5b7d29740998680592"
    assert chance.correlation(sums[pattern.PILOT], codes.pilot(key, "fingerprint"))[1] < -50
