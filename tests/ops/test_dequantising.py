import gguf
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from srdw_fast.checkpoints.quantised.arranging import Floats
from srdw_fast.checkpoints.quantised.grouped import Codes
from srdw_fast.ops import dequantising
from srdw_fast.ops.elements import gather
from srdw_fast.ops.fingerprint import read_fingerprint
from srdw_fast.ops.survey import survey
from srdw_fast.ops.tensors import views
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.table import Span, Table
from srdw_fast.ops.tensors.transfers import to_matrix
from srdw_fast.reference.dequantising import dequantise_groups


@given(st.integers(1, 70), st.sampled_from([1, 2, 4]), st.integers(1, 40), st.booleans())
def test_groups_match_their_twin(device, columns, per_byte, run, shuffled):
    groups = -(-columns // run)
    codes = torch.randint(256, (3, -(-columns // per_byte)), dtype=torch.uint8)
    tensors = codes, torch.randn(256, per_byte), torch.randn(3, groups), torch.randn(3, groups)
    owners = torch.randint(groups, (columns,))
    found = dequantising.dequantise_groups(*(t.numpy() for t in tensors), columns, owners.numpy() if shuffled else run)
    assert np.array_equal(found, dequantise_groups(*tensors, columns, owners if shuffled else run))


@pytest.mark.parametrize("high_first", [False, True])
def test_four_bit_codes_match_their_twin(device, high_first):
    levels = torch.from_numpy(Codes(None, 4, torch.randn(16).numpy(), high_first).table())
    tensors = torch.randint(256, (5, 36), dtype=torch.uint8), levels, torch.randn(5, 3), torch.randn(5, 3)
    found = dequantising.dequantise_groups(*(tensor.numpy() for tensor in tensors), 72, 24)
    assert np.array_equal(found, dequantise_groups(*tensors, 72, 24))


@pytest.mark.parametrize(("columns", "run"), [(17, 8), (16, 4), (16, 0), (16, np.full(16, 2)), (16, np.full(16, -1))])
def test_what_would_read_out_of_bounds_is_refused(columns, run):
    with pytest.raises(ValueError, match="do not fit"):
        dequantising.dequantise_groups(np.zeros((3, 8)), np.zeros((256, 2)), *np.ones((2, 3, 2)), columns, run)


@pytest.mark.parametrize("kind", dequantising.BLOCK_TYPES.values(), ids=lambda kind: kind.name)
def test_blocks_match_the_gguf_package(device, kind):
    theirs = gguf.GGMLQuantizationType[kind.name]
    assert (theirs.value, *gguf.GGML_QUANT_SIZES[theirs]) == (kind.number, kind.weights, kind.size)
    blocks = np.random.default_rng(0).integers(256, size=(40, kind.size), dtype=np.uint8)
    for at in kind.scales:
        blocks[:, at + 1] = blocks[:, at + 1] & 0xB3 | 4  # finite, normal, and with room to double
    weights = gguf.dequantize(blocks, theirs) if kind.scales else None
    if kind.native:
        assert np.array_equal(dequantising.dequantise_blocks(kind, blocks), weights)
    if kind.scales:
        blocks[:, np.add(kind.scales, 1)] += 4
        assert np.array_equal(gguf.dequantize(blocks, theirs), 2 * weights)


@pytest.mark.parametrize("slab", [1, 200, 1 << 20])
def test_a_view_reads_as_its_weights_do_in_slabs_of_any_size(monkeypatch, slab):
    monkeypatch.setattr(views, "SLAB", slab)
    weights = np.random.default_rng(0).normal(size=(21, 50)).astype(np.float32)
    plain = Entry.of_array("w", "float32", weights.shape, 4, weights)
    view = Floats("w", weights.shape, plain).entry()
    found, expected = (
        read_fingerprint([Span(entry, seed=2**64 - 5, setting=1024), Span(plain, seed=3, setting=99)])
        for entry in (view, plain)
    )
    assert all(map(np.array_equal, found, expected)) and found[1].all()
    assert survey([plain, view]) == survey([plain, plain])
    positions = np.arange(3, 3 * weights.size, 13)
    assert np.array_equal(gather([view, plain, view], positions), gather([plain] * 3, positions))
    rows, columns = np.array([20, 3, 3, 7]), slice(5, 90, 2)
    assert np.array_equal(to_matrix(view, rows, columns), weights[rows, columns])
    with pytest.raises(TypeError, match="slabs"):
        Table([Span(view)])
