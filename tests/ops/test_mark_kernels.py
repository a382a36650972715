"""The kernels that only the marks use, each beside its twin."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from samples import cloned, misaligned, same_bits, with_specials

import srdw_fast as sf
from srdw_fast.ops import elements, fingerprint, hashing, low_bits, pressing, shifts, survey
from srdw_fast.ops.tensors.formats import FORMATS
from srdw_fast.ops.tensors.table import Span

SHAPES = [(3, 32), (9, 33), (1, 20, 95), (17, 1024), (70, 1089), (2, 3, 700, 2)]
STEPS = np.random.default_rng(0).integers(-200, 200, fingerprint.BINS)
PAIRS = [(stored.name, grid.name) for stored in FORMATS.values() for grid in stored.grids()]


@pytest.fixture(params=PAIRS, ids="-".join)
def spans(request, device):
    stored, grid = request.param
    tensors = [with_specials(shape, getattr(torch, grid), device).to(getattr(torch, stored)) for shape in SHAPES]
    tensors[3][5], tensors[3][6] = 0, tensors[3][6].abs()
    entries = sf.Weights([misaligned(tensor, by) for by, tensor in enumerate(tensors)]).entries
    return [Span(entry, FORMATS[grid], 2**64 - 1 - at, 4096 >> at) for at, entry in enumerate(entries)]


def copies(spans):
    return [replace(span, entry=span.entry.copy()) for span in spans]


def memory(spans):
    return [span.entry.memory for span in spans]


def equal(ours, twins):
    return all(np.array_equal(a, b) for a, b in zip(ours, twins, strict=True))


def test_survey(spans):
    entries = [span.entry for span in spans]
    assert survey.survey(entries) == sf.reference.survey(entries)
    assert survey.survey(entries)[4].grid == spans[0].grid


def test_read_fingerprint(spans):
    assert equal(fingerprint.read_fingerprint(spans), sf.reference.read_fingerprint(spans))


def test_shift_fingerprint_is_undone_exactly_away_from_the_edges(spans):
    twins, before, entries = copies(spans), cloned(memory(spans)), [span.entry for span in spans]
    reaches = [replace(span, setting=1 << span.entry.format.mantissa - 2) for span in spans]
    edges = elements.find_edges(reaches)
    assert len(edges) and np.array_equal(edges, sf.reference.find_edges(reaches))
    spared = elements.gather(entries, edges)
    fingerprint.shift_fingerprint(spans, STEPS)
    sf.reference.shift_fingerprint(twins, STEPS)
    assert same_bits(memory(spans), memory(twins)) and not same_bits(memory(spans), before)
    fingerprint.shift_fingerprint(spans, STEPS, undo=True)
    elements.scatter(entries, edges, spared)
    assert same_bits(memory(spans), before)


def test_find_faint(spans):
    spans = [replace(span, setting=span.entry.format.bias - 8 + at) for at, span in enumerate(spans)]
    found = elements.find_faint(spans, expected=1)
    assert equal(found, sf.reference.find_faint(spans))
    assert bool(len(found[0])) == ("float16" not in (spans[0].entry.dtype, spans[0].grid.name))


def test_gather_and_scatter(spans):
    ours, twins = [span.entry for span in spans], [span.entry for span in copies(spans)]
    total = sum(entry.count for entry in ours)
    positions = np.unique([0, 95, 96, total - 1, *np.random.default_rng(0).integers(0, total, 5000)])
    patterns = elements.gather(ours, positions)
    assert np.array_equal(patterns, sf.reference.gather(ours, positions))
    elements.scatter(ours, positions, patterns[::-1])
    sf.reference.scatter(twins, positions, patterns[::-1])
    assert same_bits([entry.memory for entry in ours], [entry.memory for entry in twins])
    for bad in ([-1], [total], [2, 2]):
        with pytest.raises(sf.InputError, match="positions"):
            elements.gather(ours, np.array(bad))


@pytest.mark.parametrize("parity", [0, 1])
def test_low_bits_are_exchanged_and_hashed_as_zero(spans, parity):
    spans = [replace(span, tile_bytes=40008, bits=64 + 90 * at) for at, span in enumerate(spans)]
    twins, key = copies(spans), bytes(32)
    old, runs = low_bits.exchange_low_bits(spans, parity)
    before = hashing.hash_tiles(spans, key, runs)
    new = np.random.default_rng(0).integers(0, 3, len(old), np.uint8)
    assert equal(low_bits.exchange_low_bits(spans, parity, new), sf.reference.exchange_low_bits(twins, parity, new))
    assert same_bits(memory(spans), memory(twins))
    assert np.array_equal(hashing.hash_tiles(spans, key, runs), before)
    assert np.array_equal(before[:2], sf.reference.hash_tiles(spans[:2], key, runs))
    assert not np.array_equal(hashing.hash_tiles(spans, key), before)


def shift_of(spans):
    """Two layers, the second of which leaves a tensor out. Weights near an edge keep their values."""
    entries = [span.entry for span in spans]
    origins, binade = shifts.origins(entries, 2), 1 << entries[0].format.mantissa
    rows = [[s.entry.matrix[1], binade // 2, 0, 0, s.seed, s.setting, at, 700 * at] for at, s in enumerate(spans)]
    origins[:, shifts.COLUMNS :] = np.array(rows, np.uint64)
    edges = elements.find_edges([replace(span, setting=binade // 2) for span in spans])
    return shifts.Shift(origins, [STEPS, np.roll(STEPS, 9)], shifts.Sparse(edges, elements.gather(entries, edges)))


def test_a_copy_is_read_and_pressed_without_touching_the_original(spans):
    spans = [spans[1], replace(spans[4], entry=sf.Weights(spans[4].entry.memory[:15]).entries[0])]
    shift, before = shift_of(spans), cloned(memory(spans))
    faint = [replace(span, setting=span.entry.format.bias - 8) for span in spans]
    positions, depths = elements.find_faint(faint, shift=shift)
    assert equal((positions, depths), sf.reference.find_faint(faint, shift=shift))
    blocks = [replace(span, tile_bytes=3010 * span.entry.itemsize, bits=64) for span in spans]
    bits, runs = low_bits.exchange_low_bits(blocks, 0, shift=shift)
    assert equal((bits, runs), sf.reference.exchange_low_bits(blocks, 0, shift=shift))

    odd = np.arange(1, 16000, 14)
    odd = odd[spans[0].entry.format.carries(elements.gather([span.entry for span in spans], odd), spans[0].grid)]
    marks = shifts.Sparse(positions, depths.view(np.int8) - 3), shifts.Sparse(odd, odd % 3 % 2)
    tagging = pressing.Tagging(bytes(range(32)), runs, np.arange(len(runs), dtype=np.uint64), 2**64 - 5)
    outcomes = []
    for press in (pressing.press, sf.reference.press):
        targets = [torch.zeros_like(before[0]), misaligned(torch.zeros_like(before[1].view(-1)[3010:][:9030]), 3)]
        pieces = [replace(own, entry=entry) for own, entry in zip(blocks, sf.Weights(targets).entries, strict=True)]
        press(pressing.Sheet(pieces, [span.entry for span in spans], [0, 3010], [0, 2]), shift, *marks, tagging)
        outcomes.append(targets)
    assert same_bits(*outcomes) and same_bits(memory(spans), before)


def test_rows_so_long_that_each_is_a_tile(device):
    tensor = misaligned(with_specials((2, 257, 263), torch.bfloat16, device))
    spans = [Span(entry := sf.Weights(tensor).entries[0], entry.format, 7, 120)]
    assert equal(fingerprint.read_fingerprint(spans), sf.reference.read_fingerprint(spans))
    assert equal(elements.find_faint(spans), sf.reference.find_faint(spans))
