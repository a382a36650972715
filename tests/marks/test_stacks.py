"""Stacked experts: all of such a model is marked, and what release 0.2.0 marked is still read."""

import hashlib
import json
import lzma
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load, save
from samples import cloned, same_bits, with_matrices

import srdw_fast as sf
from srdw_fast.checkpoints.quantised.arranging import Floats, Stacked
from srdw_fast.marks.fingerprint import pattern
from srdw_fast.ops.tensors import entry
from srdw_fast.ops.tensors.table import Span, Table

VECTORS = Path(__file__).parents[1] / "vectors" / "stacks"
PLANS = json.loads((VECTORS / "plans.json").read_text())
NAMES = ["Acme", "Bolt", "Cogs"]


def experts(shape):
    """A stack beside three attention matrices. Their values come from a hash, so they are the same everywhere."""
    shapes = {"experts": shape, **{f"attention.{number}": (768, 768) for number in range(3)}}
    model = {}
    for name, own in shapes.items():
        draws = np.frombuffer(hashlib.shake_128(name.encode()).digest(2 * math.prod(own)), np.int16)
        model[name] = (torch.from_numpy(draws.astype(np.float32)) * 2**-20).bfloat16().view(own)
    return model


def plan_of(receipt, key):
    plan = receipt.open(key).record.fingerprint
    slots = {str(number): [slot.rank, slot.weight] for number, slot in plan.slots.items()}
    return {"slots": slots, "steps": hashlib.sha256(plan.steps.astype("<i8")).hexdigest()}


@pytest.mark.parametrize("shape", [(32, 2880, 5760), (8, 28672, 4096)])
def test_experts_and_attention_both_get_slots_and_each_expert_gets_its_own_blocks(shape):
    shapes = [shape] * 4 + [(4096, 2880)] * 4
    entries = [entry.Entry(["w"], "bfloat16", own, math.prod(own), 2, entry.HOST, 0, None) for own in shapes]
    assert len(pattern.slots_by_shape(entries)) == len(shapes)
    assert Table([Span(entries[0])], rows=True).tile_count >= shape[0]


@pytest.mark.parametrize("turn", [False, True])
def test_a_quantised_stack_of_very_large_matrices_gives_their_rows(turn):
    values = np.zeros((2, 4100, 4096), np.float16)
    values[:, ::500] = np.random.default_rng(0).normal(size=(2, 9, 4096))
    lines = entry.Entry.of_array("w", "float16", (8200, 4096), 2, values)
    view, rows = Stacked(Floats("w", lines.shape, lines), 2, turn), np.array([0, 500, 4100, 4600])
    owners, own = np.divmod(rows, view.shape[1])
    assert np.array_equal(view.dequantise(rows), (values.swapaxes(1, 2) if turn else values)[owners, own])


def test_a_frozen_model_of_directory_version_6(key):
    """Its stack is mostly zeros, so that the file is small."""
    model = load(lzma.decompress((VECTORS / "marked.safetensors.xz").read_bytes()))
    receipt, report = sf.Receipt.load(VECTORS / "marked.safetensors.receipt"), sf.verify(model, key)
    assert (report.intact, report.message, receipt.open(key).directory.version) == (True, "Acme", 6)
    assert sf.verify({"experts": model["experts"].bfloat16()}, key).owned
    sf.restore(model, key, receipt)
    assert hashlib.sha256(save(model)).hexdigest() == "f407eff76db205b7b24238fd02775648aa76df8f8c5f96111e5bdde2dad33881"


@pytest.mark.slow
@pytest.mark.parametrize("release", ["0.2.0", "0.3.0"])
@pytest.mark.parametrize("shape", [(48, 512, 512), (2, 4100, 4096)], ids=str)
def test_each_releases_copy_is_verified_traced_and_restored(key, monkeypatch, shape, release):
    model = cloned(original := experts(shape))
    with monkeypatch.context() as patched:
        if release == "0.2.0":  # it knew no stacks
            patched.setattr(entry, "_LEAST_SIDE", math.inf)
        entry.matrix_shape.cache_clear()
        receipt = sf.protect(model, key, "Acme")
    entry.matrix_shape.cache_clear()
    assert plan_of(receipt, key) == PLANS[release][str(shape)]
    assert sf.verify(model, key).intact
    leak = with_matrices(model, torch.Tensor.half)
    assert sf.verify(leak, key).message == "Acme"
    assert [one.name for one in sf.trace(leak, key, NAMES, receipt=receipt).licensees] == ["Acme"]
    sf.restore(model, key, receipt)
    assert same_bits(model, original)
