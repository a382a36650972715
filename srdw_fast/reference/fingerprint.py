"""Twins of the fingerprint kernels. They round in the kernels' order, so the results are equal, not just close."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch

from srdw_fast.ops.fingerprint import BINS, STEP_BITS
from srdw_fast.ops.shifts import POSITION, SLOTS, Shift, Sparse
from srdw_fast.ops.tensors.table import Span
from srdw_fast.reference.tensors import carriers, patterns, spread

_WORD, _GOLDEN = 0xFFFFFFFF, 0x9E3779B9


def read_fingerprint(spans: Sequence[Span]) -> tuple[np.ndarray, np.ndarray]:
    sums, masses = torch.zeros(BINS, dtype=torch.int64), []
    for span in spans:
        signs, bins, _ = pattern(span)
        weights = span.entry.memory.view(span.entry.matrix).float()
        weights = torch.where((weights.abs() >= 2.0**-50) & (weights.abs() < 2.0**40), weights, 0)
        magnitudes, columns = weights.abs(), weights.new_full((len(weights), 1), weights.shape[1])
        squares = _row_sums(magnitudes * magnitudes)
        rms = (squares / columns).double().sqrt().float()  # torch's float32 root is not always the nearest
        scale = torch.where((weights < 0).any(1, keepdim=True), torch.full_like(rms, span.setting) / rms, 0)
        centre = _row_sums(magnitudes) / columns * scale
        sums.index_add_(0, bins.flatten().cpu(), (signs * (magnitudes * scale - centre).long()).flatten().cpu())
        masses.append(int((centre * columns).long().sum()))
    return sums.numpy(), np.array(masses, np.int64)


def shift_fingerprint(spans: Sequence[Span], steps: np.ndarray, undo: bool = False) -> None:
    for span in spans:
        signs, bins, dither = pattern(span)
        stored = span.entry.format
        dropped = max(STEP_BITS - (span.grid or stored).mantissa, 0)
        amounts = signs * torch.tensor(steps, device=bins.device)[bins] * span.setting
        changes = (amounts + (dither >> 32 - dropped)) >> dropped << stored.mantissa - STEP_BITS + dropped
        weights = patterns(span.entry.memory)
        weights += (changes.flatten() * carriers(span) * (-1 if undo else 1)).to(weights.dtype)


def shifted(spans: Sequence[Span], shift: Shift | None, move: Callable[..., None] = shift_fingerprint) -> list[Span]:
    """The same spans over copies of their tensors, as the shift leaves them."""
    if not shift:
        return list(spans)
    copies = [replace(span, entry=span.entry.copy()) for span in spans]
    for span, origin in zip(copies, shift.origins.tolist(), strict=True):
        for steps, seed, weight in zip(shift.steps, origin[SLOTS::2], origin[SLOTS + 1 :: 2], strict=True):
            if weight:
                move([Span(span.entry, span.grid, seed, weight)], steps)
        at, values = within(shift.kept, origin[POSITION], weights := patterns(span.entry.memory))
        weights[at] = values
    return copies


def within(sparse: Sparse, position: int, weights: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices and values that fall among the bit patterns of the tensor at that position."""
    own = slice(*sparse.positions.searchsorted([position, position + len(weights)]))
    at, values = (torch.from_numpy(array.astype(np.int64)) for array in (sparse.positions[own], sparse.values[own]))
    return at.to(weights.device) - position, values.to(weights)


def counted(positions: np.ndarray, spans: Sequence[Span], shift: Shift | None) -> np.ndarray:
    """Positions across the spans, as the shift counts them."""
    if not shift:
        return positions
    starts = np.cumsum([0, *(span.entry.count for span in spans)])
    owners = starts.searchsorted(positions, "right") - 1
    return positions - starts[owners] + shift.origins[owners, POSITION].astype(np.int64)


def pattern(span: Span) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Each weight's sign, bin and dither."""
    rows, columns = span.entry.matrix
    seeds = [divmod(spread(span.seed, row), 2**32) for row in range(rows)]
    high, low = torch.tensor(seeds, device=span.entry.memory.device).split(1, dim=1)
    column = torch.arange(columns, device=low.device)
    word = (low + (column // 1024 * 32 + column % 32) * _GOLDEN) & _WORD ^ high
    word = (word ^ word >> 16) * 0x7FEB352D & _WORD
    word = (word ^ word >> 15) * 0x846CA68B & _WORD
    minus = (word ^ word >> 16) >> (31 - column // 32 % 32) & 1
    return 1 - 2 * minus, ((high * BINS >> 32) + column) % BINS, (low + column * _GOLDEN) & _WORD


def _row_sums(values: torch.Tensor) -> torch.Tensor:
    lanes = values.new_zeros(len(values), 32)
    for group in values.split(32, dim=1):
        lanes[:, : group.shape[1]] += group
    for half in (16, 8, 4, 2, 1):
        lanes = lanes[:, :half] + lanes[:, half:]
    return lanes
