"""One tensor of more than 2^31 elements. It runs on a GPU, and on the CPU (7 GB) if SRDW_FAST_HUGE is set."""

import os
from dataclasses import replace

import blake3
import numpy as np
import pytest
import torch
from samples import raw, same_bits

import srdw_fast as sf
from srdw_fast.ops import elements, fingerprint, survey
from srdw_fast.ops.tensors.table import Span

ROWS, COLUMNS = 2**15 + 8, 2**16
COUNT = ROWS * COLUMNS
DEVICES = [
    pytest.param("cpu", marks=pytest.mark.skipif(not os.environ.get("SRDW_FAST_HUGE"), reason="needs SRDW_FAST_HUGE")),
    pytest.param("cuda", marks=pytest.mark.gpu),
]


@pytest.fixture(params=DEVICES)
def huge(request):
    """Every row is the same, but for the last eight, which lie past 2^31."""
    if request.param == "cuda" and torch.cuda.mem_get_info()[1] <= 2**35:
        pytest.skip("needs a GPU of over 32 GiB")
    tensor = (torch.randn(COLUMNS) * 0.03).to(request.param, torch.bfloat16).repeat(ROWS, 1)
    tensor[-8:] = torch.randn(8, COLUMNS) * 0.03
    yield tensor
    tensor.untyped_storage().resize_(0)  # pytest keeps the fixture's value for a while


def zeros(dtype, device):
    """On the CPU, pages that are never written take no memory."""
    if device.type == "cuda":
        return torch.zeros(ROWS, COLUMNS, dtype=dtype, device=device)
    return torch.from_numpy(np.zeros((ROWS, COLUMNS), f"i{dtype.itemsize}")).view(dtype)


def test_digits(huge):
    bits, twin = [0, 1, 1], huge[-1].clone()
    rotated = np.roll(bits, -(COUNT - COLUMNS)).tolist()
    sf.ops.embed_digits(huge, bits, 2, repeat=True)
    sf.reference.embed_digits(twin, rotated, 2, repeat=True)
    assert same_bits([huge[-1]], [twin])
    assert sf.ops.extract_digits(huge, None, 2)[-COLUMNS:][:300].tolist() == rotated * 100
    huge[-1, -1] = torch.inf
    with pytest.raises(sf.InputError, match=f"element {COUNT - 1} "):
        sf.ops.embed_digits(huge, bits, 2, repeat=True)


def test_hash_blocks(huge):
    digests = sf.ops.hash_blocks(huge, None, 2 * COLUMNS).cpu().numpy()
    assert [row.tobytes() for row in digests[-9:]] == [blake3.blake3(raw(row).numpy()).digest() for row in huge[-9:]]


def test_prune_cuts_a_tie_past_the_boundary(huge):
    huge.fill_(1)[-1] = 0.5
    sf.ops.prune(huge, (2**31 + 5 + COLUMNS) / COUNT)
    flat = huge.view(-1)
    assert not any(piece.view(torch.int16).max() for piece in (flat[: 2**31 + 5], huge[-1]))
    assert flat[2**31 + 5 : -COLUMNS].all()


def test_prune_finds_the_threshold(huge):
    first, last = huge[0].clone(), huge[-8:].clone()
    sf.ops.prune(huge, 0.9999)
    assert sum(int(rows.count_nonzero()) for rows in huge.split(1024)) == COUNT - round(0.9999 * COUNT)
    least_kept = min(float(rows[rows != 0].abs().min()) for rows in (huge[-9], huge[-8:]))
    assert max(float((first - huge[0]).abs().max()), float((last - huge[-8:]).abs().max())) <= least_kept


def test_masked_step(huge):
    mask, huge.grad, before = zeros(torch.bool, huge.device), zeros(huge.dtype, huge.device), huge[-8:].clone()
    mask[-1, 5], huge.grad[-1, :9] = True, 1
    sf.MaskedSGD([huge], [mask], lr=1.0).step()
    before[-1, 5] -= 1
    assert same_bits([huge[-8:]], [before])


def test_mark_kernels(huge):
    (entry,), before = sf.Weights(huge).entries, huge[-1].clone()
    span, steps = Span(entry, entry.format, 1, 4096), np.full(fingerprint.BINS, 100)
    assert survey.survey([entry])[0].count == COUNT
    assert elements.gather([entry], np.array([COUNT - 1])).tolist() == [int(before.view(torch.int16)[-1]) % 2**16]
    pieces = [replace(span, entry=own) for own in sf.Weights([huge[:2], huge[-8:]]).entries]
    pair, rest = fingerprint.read_fingerprint(pieces)[1].tolist()
    assert fingerprint.read_fingerprint([span])[1].tolist() == [pair * (ROWS - 8) // 2 + rest]
    fingerprint.shift_fingerprint([span], steps)
    assert (huge[-1] != before).all()
    fingerprint.shift_fingerprint([span], steps, undo=True)
    assert same_bits([huge[-1]], [before])
    huge[-1, -1] = torch.finfo(huge.dtype).max
    assert elements.find_edges([replace(span, setting=1)]).tolist() == [COUNT - 1]
