"""`protect` and `verify` without the native kernels: the same planning, and the same bytes, from eager torch on a CPU.

The twins in `srdw_fast.reference` are written to be read. These are written to be quick: narrow integers, slabs that
stay in the cache, and no loop over rows or blocks where torch can do without. Torch has no hash, so they use `blake3`.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import blake3
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from srdw_fast.keys import Key
from srdw_fast.marks.seal import gauge, tags
from srdw_fast.ops import digits, elements, fingerprint, hashing, low_bits, pressing
from srdw_fast.ops import survey as surveying
from srdw_fast.ops.elements import WINDOW
from srdw_fast.ops.fingerprint import BINS, STEP_BITS
from srdw_fast.ops.pressing import Sheet, Tagging
from srdw_fast.ops.shifts import NOTHING, POSITION, Shift, Sparse
from srdw_fast.ops.survey import Survey
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.formats import FORMATS
from srdw_fast.ops.tensors.table import Segment, Span
from srdw_fast.ops.tensors.weights import Weights
from srdw_fast.reference.digits import digit_bits, with_digits
from srdw_fast.reference.fingerprint import counted, shifted
from srdw_fast.reference.pressing import patch
from srdw_fast.reference.tensors import patterns

_SLAB = 1 << 17  # elements
_GOLDEN = np.uint32(0x9E3779B9)


def _rows(span: Span) -> Iterator[tuple[int, Tensor]]:
    """Slabs of a matrix's bit patterns, each with the number of its first row."""
    rows, columns = span.entry.matrix
    matrix, step = patterns(span.entry.memory).view(rows, columns), max(_SLAB // columns, 1)
    return zip(range(0, rows, step), matrix.split(step), strict=True)


def _normal(span: Span) -> range:
    return span.entry.format.normal_range(span.grid or span.entry.format)


def _within(magnitudes: Tensor, start: int, stop: int) -> Tensor | None:
    """None stands for all, which two reductions can tell without a mask."""
    if start <= magnitudes.min() and magnitudes.max() < stop:
        return None
    return (magnitudes >= start) & (magnitudes < stop)


def _carriers(span: Span, words: Tensor) -> Tensor:
    magnitudes, normal = words & span.entry.format.sign - 1, _normal(span)
    return (magnitudes >= normal.start) & (magnitudes < normal.stop)


def survey(entries: Sequence[Entry]) -> list[Survey]:
    surveys = []
    for entry in entries:
        stored, normal = entry.format, _normal(Span(entry))
        grids, starts, count, negatives, exponents, outermost = stored.grids(), set[int](), 0, 0, 0, False
        for words in patterns(entry.memory).split(_SLAB):
            magnitudes = words & stored.sign - 1
            if (kept := _within(magnitudes, normal.start, normal.stop)) is not None:
                words, magnitudes = words[kept], magnitudes[kept]
            while len(grids) > 1 and (magnitudes & (1 << stored.mantissa - grids[0].mantissa) - 1).any():
                grids.pop(0)
            if len(starts) < 32:
                starts.update((magnitudes >> stored.mantissa - 5 & 31).bincount().nonzero().flatten().tolist())
            count, negatives = count + len(words), negatives + int((words ^ magnitudes).count_nonzero())
            exponents += int((magnitudes >> stored.mantissa).sum(dtype=torch.int32))
            inner = normal.start + (1 << stored.mantissa), normal.stop - (1 << stored.mantissa)
            outermost |= bool(len(words)) and _within(magnitudes, *inner) is not None
        surveys.append(Survey(grids[0], count, negatives, len(starts), exponents / max(count, 1), outermost))
    return surveys


def find_edges(spans: Sequence[Span]) -> np.ndarray:
    found, first = [np.empty(0, np.int64)], 0
    for span in spans:
        normal = _normal(span)
        for words in patterns(span.entry.memory).split(_SLAB):
            inner = _within(words & span.entry.format.sign - 1, normal.start + span.setting, normal.stop - span.setting)
            if inner is not None:
                found.append(first + np.flatnonzero(_carriers(span, words) & ~inner))
            first += len(words)
    return np.concatenate(found)


def find_faint(spans: Sequence[Span], expected: int = 0, shift: Shift | None = None) -> tuple[np.ndarray, np.ndarray]:
    positions, depths, first = [np.empty(0, np.int64)], [np.empty(0, np.uint8)], 0
    for span in _shifted(spans, shift):
        stored = span.entry.format
        for _, words in _rows(span):
            exponents = (words & stored.sign - 1) >> stored.mantissa
            top = (exponents.amax(1, keepdim=True) - 4).clamp_(max=span.setting)
            top *= top - WINDOW >= _normal(span).start >> stored.mantissa
            depth = (top - 1 - exponents).view(-1)
            at = ((depth & -WINDOW) == 0).nonzero().view(-1)
            positions.append(first + at.numpy())
            depths.append(depth[at].byte().numpy())
            first += len(depth)
    return counted(np.concatenate(positions), spans, shift), np.concatenate(depths)


def _by_tensor(entries: Sequence[Entry], positions: np.ndarray) -> Iterator[tuple[Tensor, Tensor, slice]]:
    starts = np.cumsum([0, *(entry.count for entry in entries)])
    cuts = np.searchsorted(positions, starts)
    for entry, start, first, stop in zip(entries, starts, cuts, cuts[1:], strict=False):
        yield (
            patterns(entry.memory),
            torch.from_numpy(positions[first:stop].astype(np.int64) - start),
            slice(first, stop),
        )


def gather(entries: Sequence[Entry], positions: np.ndarray) -> np.ndarray:
    found = np.empty(len(positions), np.uint64)
    for words, at, own in _by_tensor(entries, positions):
        found[own] = words[at].numpy().view(f"u{words.itemsize}")
    return found


def scatter(entries: Sequence[Entry], positions: np.ndarray, new: np.ndarray) -> None:
    for words, at, own in _by_tensor(entries, positions):
        words[at] = torch.from_numpy(new[own].astype(np.int64)).to(words.dtype)


def _spread(seed: int, indices: np.ndarray) -> np.ndarray:
    """Those outputs of SplitMix64."""
    z = np.uint64(seed) + (indices.astype(np.uint64) + 1) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ z >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> 27) * np.uint64(0x94D049BB133111EB)
    return z ^ z >> 31


def _pattern(span: Span) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
    """Each slab's bit patterns and signs, and its rows' first bins and first dithers."""
    rows, columns = span.entry.matrix
    seeds = _spread(span.seed, np.arange(rows))[:, None]
    high, low = (seeds >> np.uint64(32)).astype(np.uint32), seeds.astype(np.uint32)
    word = low + np.arange(-(-columns // 1024) * 32, dtype=np.uint32) * _GOLDEN ^ high
    word = (word ^ word >> 16) * np.uint32(0x7FEB352D)
    word = (word ^ word >> 15) * np.uint32(0x846CA68B)
    minus = torch.from_numpy((word ^ word >> 16).view(np.int32)).view(rows, -1, 32)
    bins, dithers = torch.from_numpy(high.astype(np.int64) * BINS >> 32), torch.from_numpy(low.view(np.int32))
    groups = torch.arange(-(-columns // 32), dtype=torch.int32)
    stretches, shifts = groups // 32, groups[:, None] % 32
    for first, words in _rows(span):
        own = slice(first, first + len(words))
        signs = (
            minus[own].index_select(1, stretches).bitwise_left_shift_(shifts).bitwise_right_shift_(31).bitwise_or_(1)
        )
        yield words, signs.flatten(1)[:, :columns], bins[own], dithers[own]


def _row_sums(values: Tensor) -> Tensor:
    """In the format's order: along each of 32 lanes, and then by halves."""
    groups = (pad(values, (0, -values.shape[1] % 32)) if values.shape[1] % 32 else values).view(len(values), -1, 32)
    lanes = values.new_zeros(len(values), 1, 32).index_add_(1, torch.zeros(groups.shape[1], dtype=torch.int64), groups)
    for half in (16, 8, 4, 2, 1):
        lanes = lanes[..., :half] + lanes[..., half:]
    return lanes[:, 0]


def read_fingerprint(spans: Sequence[Span]) -> tuple[np.ndarray, np.ndarray]:
    sums, masses = torch.zeros(BINS, dtype=torch.int64), np.zeros(len(spans), np.int64)
    for number, span in enumerate(spans):
        columns = span.entry.matrix[1]
        unwrapped, along = torch.zeros((columns // BINS + 2) * BINS, dtype=torch.int64), torch.arange(columns)
        for words, signs, bins, _ in _pattern(span):
            weights = words.view(span.entry.memory.dtype).float()
            magnitudes = weights.abs()
            if (readable := _within(magnitudes.view(torch.int32), 77 << 23, 167 << 23)) is not None:
                weights, magnitudes = weights.where(readable, 0), magnitudes.where(readable, 0)
            rms = (_row_sums(magnitudes * magnitudes) / columns).double().sqrt().float()
            scale = torch.where(weights.amin(1, keepdim=True) < 0, torch.full_like(rms, span.setting) / rms, 0)
            centre = _row_sums(magnitudes) / columns * scale
            terms = magnitudes.mul_(scale).sub_(centre).int().mul_(signs)
            unwrapped.scatter_add_(0, (bins + along).view(-1), terms.view(-1).long())
            masses[number] += int((centre * columns).long().sum())
        sums += unwrapped.view(-1, BINS).sum(0)
    return sums.numpy(), masses


def shift_fingerprint(spans: Sequence[Span], steps: np.ndarray, undo: bool = False) -> None:
    for span in spans:
        stored, columns, normal = span.entry.format, span.entry.matrix[1], _normal(span)
        dropped = max(STEP_BITS - (span.grid or stored).mantissa, 0)
        amounts = (
            (torch.tensor(steps).view(BINS) * span.setting).int().repeat(columns // BINS + 2).unfold(0, columns, 1)
        )
        along = torch.from_numpy((np.arange(columns, dtype=np.uint32) * _GOLDEN).view(np.int32))
        for words, signs, bins, dithers in _pattern(span):
            changes = amounts.index_select(0, bins.view(-1)).mul_(signs)
            if dropped:
                changes.add_((dithers + along) >> 32 - dropped & (1 << dropped) - 1).bitwise_right_shift_(dropped)
            changes = changes.to(words.dtype)
            if (moving := _within(words & stored.sign - 1, normal.start, normal.stop)) is not None:
                changes *= moving
            words.add_(changes, alpha=(-1 if undo else 1) << stored.mantissa - STEP_BITS + dropped)


def exchange_low_bits(
    spans: Sequence[Span], parity: int, incoming: np.ndarray | None = None, shift: Shift | None = None
) -> tuple[np.ndarray, np.ndarray]:
    outgoing, runs, done = [np.empty(0, np.uint8)], [np.empty((0, 3), np.int64)], 0
    for span in _shifted(spans, shift):
        stored, words, size = span.entry.format, patterns(span.entry.memory), span.tile_bytes // span.entry.itemsize
        lowest, firsts = stored.mantissa - (span.grid or stored).mantissa, np.arange(0, len(words), size)
        lengths = np.minimum(len(words) - firsts, size)
        starts = 2 * (_spread(span.seed, firsts) % (lengths // 8 + 1).astype(np.uint64)).astype(np.int64) + parity
        ends = torch.from_numpy(firsts + lengths)[:, None]
        for reach in (span.bits + 8, size // 2 + 1):  # the first nearly always has enough carriers
            at = torch.from_numpy(firsts + starts)[:, None] + 2 * torch.arange(reach)
            usable = _carriers(span, words[at.clamp(max=len(words) - 1)]) & (at < ends)
            ranks = usable.cumsum(1)
            if ((ranks[:, -1:] >= span.bits) | (at[:, -1:] >= ends)).all():
                break
        usable &= ranks <= span.bits
        counts, lasts = usable.sum(1).numpy(), (at * usable).amax(1).numpy()
        runs.append(np.stack([starts, np.where(counts, lasts + 1 - firsts, starts), counts], 1))
        at, filled = at[usable], np.arange(span.bits) < counts[:, None]
        old, read = words[at] >> lowest & 1, np.zeros(filled.shape, np.uint8)
        read[filled] = old.numpy()
        if incoming is not None:
            new = torch.from_numpy(incoming.reshape(-1)[done : done + read.size][filled.ravel()]).to(words.dtype)
            words[at] ^= torch.where(new <= 1, new ^ old, 0) << lowest
        outgoing.append(read.ravel())
        done += read.size
    return np.concatenate(outgoing), np.concatenate(runs)


def hash_tiles(spans: Sequence[Span], key: bytes, cleared: np.ndarray | None = None) -> np.ndarray:
    digests, tile = [], 0
    for span in spans:
        data, size = span.entry.memory.view(-1).view(torch.uint8), span.tile_bytes
        firsts, restore = np.arange(0, len(data), size), None
        runs = np.zeros((0, 3), np.int64) if cleared is None else cleared[tile : tile + len(firsts)]
        if span.grid and (runs[:, 0] < runs[:, 1]).any():  # clearing in place and putting back is quicker than a copy
            words, bounds = patterns(span.entry.memory), torch.from_numpy(runs + firsts[:, None] // span.entry.itemsize)
            at = _carriers_in(span, bounds)
            restore = words[at]
            words[at] = restore & ~(1 << span.entry.format.mantissa - span.grid.mantissa)
        view = data.numpy().data
        digests += [blake3.blake3(view[first : first + size], key=key).digest() for first in firsts.tolist()]
        if restore is not None:
            words[at] = restore
        tile += len(firsts)
    return np.frombuffer(bytearray().join(digests), np.uint8).reshape(-1, 32)


_copies: dict[Entry, tuple[Sequence[np.ndarray], Entry]] = {}  # each tensor under the steps that it was last given


def _shifted(spans: Sequence[Span], shift: Shift | None) -> Sequence[Span]:
    """Torch cannot shift weights as it reads them, so it shifts a copy once, which all later steps use."""
    if not shift:
        return spans
    for at, span in enumerate(spans):
        if span.entry not in _copies or _copies[span.entry][0] is not shift.steps:
            _copies[span.entry] = shift.steps, shifted([span], shift.of([at]), shift_fingerprint)[0].entry
    return [replace(span, entry=_copies[span.entry][1]) for span in spans]


def press(
    sheet: Sheet, shift: Shift, moves: Sparse = NOTHING, frames: Sparse = NOTHING, tagging: Tagging | None = None
) -> None:
    sources = [Span(source, span.grid) for span, source in zip(sheet.spans, sheet.sources, strict=True)]
    for span, whole, origin, start in zip(
        sheet.spans, _shifted(sources, shift), shift.origins, sheet.starts, strict=True
    ):
        patterns(span.entry.memory).copy_(patterns(whole.entry.memory)[start : start + span.entry.count])
        patch(span, int(origin[POSITION]) + start, moves, frames)
    if not tagging:
        return
    counts = [-(-span.entry.nbytes // span.tile_bytes) for span in sheet.spans]
    rows = np.concatenate([np.arange(first, first + count) for first, count in zip(sheet.blocks, counts, strict=True)])
    runs = tagging.runs[rows]
    b, a = hash_tiles(sheet.spans, tagging.key, runs).view(np.uint64).T[:2]
    inverse = a = a | np.uint64(1)
    for _ in range(5):
        inverse = inverse * (np.uint64(2) - a * inverse)
    solved = (tagging.pads[rows] + np.uint64(tagging.copy_id) - b) * inverse
    bits, cuts = np.unpackbits(solved.view(np.uint8)).reshape(-1, 64), np.cumsum(counts)
    for span, own, bounds in zip(sheet.spans, np.split(bits, cuts), np.split(runs, cuts), strict=False):
        words, full = patterns(span.entry.memory), bounds[:, 2] == 64
        firsts = np.arange(len(bounds))[:, None] * (span.tile_bytes // span.entry.itemsize)
        at = _carriers_in(span, torch.from_numpy((bounds + firsts)[full]))
        lowest = span.entry.format.mantissa - (span.grid or span.entry.format).mantissa
        words[at] = words[at] & ~(1 << lowest) | torch.from_numpy(own[full].ravel()).to(words.dtype) << lowest


def _carriers_in(span: Span, runs: Tensor) -> Tensor:
    """Their indices, for runs that are counted from the tensor's start."""
    at = runs[:, :1] + torch.arange(0, int((runs[:, 1] - runs[:, 0]).max()) if len(runs) else 0, 2)
    at = at[at < runs[:, 1:2]]
    return at[_carriers(span, patterns(span.entry.memory)[at])]


def _block_values(cut: Any, entries: Sequence[Entry], key: Key) -> np.ndarray:
    """In place of the method that chains two kernels over a kept table. Its columns are in csrc/core/table.h."""
    grids = dict(enumerate(FORMATS.values()))
    spans = [
        Span(entry, grids.get(grid) if bits else None, seed, 0, size * (entry.itemsize if entry.is_float else 1), bits)
        for entry, (size, grid, seed, bits) in zip(entries, cut._table._fields[:, [5, 6, 8, 9]].tolist(), strict=True)
    ]
    words, runs = np.zeros(len(cut.own), np.uint64), np.zeros((len(cut.own), 3), np.int64)
    read, runs[cut._borne] = exchange_low_bits([span for span in spans if span.bits], 0)
    words[cut._borne] = np.packbits(read).view(np.uint64)
    return tags.values_of(words * cut.own, hash_tiles(spans, key.derive("seal"), runs * cut.own[:, None]))


def _scratch(weights: Weights) -> Tensor:
    """The digit mark works on one small array of gathered weights, so the twins serve."""
    (entry,) = weights.entries
    return torch.from_numpy(entry.memory.view(np.uint8)).view(getattr(torch, entry.dtype))


def embed_digits(weights: Weights, bits: np.ndarray, decimal: int) -> None:
    _scratch(weights).copy_(with_digits(_scratch(weights), 2 + 5 * torch.tensor(bits), decimal)[0])


def read_digits(weights: Weights, decimal: int) -> np.ndarray:
    return digit_bits(_scratch(weights), decimal, (2, 7)).numpy()


REPLACEMENTS: dict[Callable[..., Any], Callable[..., Any]] = {
    digits.embed_digits: embed_digits,
    digits.read_digits: read_digits,
    surveying.survey: survey,
    elements.find_edges: find_edges,
    elements.find_faint: find_faint,
    elements.gather: gather,
    elements.scatter: scatter,
    fingerprint.read_fingerprint: read_fingerprint,
    fingerprint.shift_fingerprint: shift_fingerprint,
    low_bits.exchange_low_bits: exchange_low_bits,
    hashing.hash_tiles: hash_tiles,
    pressing.press: press,
    surveying.survey_later: lambda entries: partial(survey, entries),
}


@contextmanager
def in_place_of_kernels() -> Iterator[None]:
    """Wherever the library has imported a kernel, it finds the replacement. A native launch meanwhile is an error."""
    with ExitStack() as stack:
        stack.callback(_copies.clear)
        for name, module in list(sys.modules.items()):
            for kernel, replacement in REPLACEMENTS.items() if name.startswith("srdw_fast.") else ():
                if vars(module).get(kernel.__name__) is kernel:
                    stack.enter_context(mock.patch.object(module, kernel.__name__, replacement))
        stack.enter_context(mock.patch.object(gauge._Cut, "values", _block_values))
        stack.enter_context(mock.patch.object(Segment, "run", side_effect=NotImplementedError("a native kernel ran")))
        yield
