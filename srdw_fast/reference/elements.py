"""Twins of the kernels that survey tensors and that find, read and write single elements or their low bits."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from srdw_fast.ops.elements import WINDOW
from srdw_fast.ops.shifts import Shift
from srdw_fast.ops.survey import Survey
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.table import Span
from srdw_fast.reference.fingerprint import counted, shifted
from srdw_fast.reference.tensors import carriers, magnitudes, patterns, spread


def survey(entries: Sequence[Entry]) -> list[Survey]:
    surveys = []
    for entry in entries:
        normal, stored = carriers(Span(entry)), entry.format
        kept = magnitudes(Span(entry))[normal]
        grid = next(grid for grid in stored.grids() if not (kept % 2 ** (stored.mantissa - grid.mantissa)).any())
        negatives = int((entry.memory.flatten()[normal] < 0).sum())
        variety = len((kept >> stored.mantissa - 5 & 31).unique())
        mean_exponent = int((kept >> stored.mantissa).sum()) / max(len(kept), 1)
        outermost = bool(((kept >> stored.mantissa == 1) | (kept >> stored.mantissa == 2 * stored.bias)).any())
        surveys.append(Survey(grid, len(kept), negatives, variety, mean_exponent, outermost))
    return surveys


def find_edges(spans: Sequence[Span]) -> np.ndarray:
    found = []
    for span in spans:
        normal, own = span.entry.format.normal_range(span.grid or span.entry.format), magnitudes(span)
        found.append(carriers(span) & ((own < normal.start + span.setting) | (own >= normal.stop - span.setting)))
    return np.flatnonzero(torch.cat(found).cpu().numpy())


def find_faint(spans: Sequence[Span], expected: int = 0, shift: Shift | None = None) -> tuple[np.ndarray, np.ndarray]:
    found = []
    for span in shifted(spans, shift):
        stored = span.entry.format
        exponents = (magnitudes(span) >> stored.mantissa).view(span.entry.matrix)
        top = (exponents.amax(1, keepdim=True) - 4).clamp(max=span.setting)
        fits = top - WINDOW >= stored.normal_range(span.grid or stored).start >> stored.mantissa
        found.append(torch.where(fits, top - 1 - exponents, -1).flatten())
    depths = torch.cat(found).cpu().numpy()
    positions = np.flatnonzero((depths >= 0) & (depths < WINDOW))
    return counted(positions, spans, shift), depths[positions].astype(np.uint8)


def gather(entries: Sequence[Entry], positions: np.ndarray) -> np.ndarray:
    pieces = [weights[at].cpu().numpy() for weights, at, _ in _by_tensor(entries, positions)]
    return np.concatenate([piece.view(f"u{piece.itemsize}").astype(np.uint64) for piece in pieces])


def scatter(entries: Sequence[Entry], positions: np.ndarray, new: np.ndarray) -> None:
    for weights, at, own in _by_tensor(entries, positions):
        weights[at] = torch.from_numpy(new[own].view(np.int64)).to(weights)


def exchange_low_bits(
    spans: Sequence[Span], parity: int, incoming: np.ndarray | None = None, shift: Shift | None = None
) -> tuple[np.ndarray, np.ndarray]:
    outgoing: list[int] = []
    runs = []
    for span in shifted(spans, shift):
        stored, size = span.entry.format, span.tile_bytes // span.entry.itemsize
        lowest = stored.mantissa - (span.grid or stored).mantissa
        for first in range(0, span.entry.count, size):
            tile = patterns(span.entry.memory)[first : first + size]
            start = 2 * (spread(span.seed, first) % (len(tile) // 8 + 1)) + parity
            at = start + 2 * carriers(span)[first : first + size][start::2].nonzero().flatten()[: span.bits]
            old = tile[at] >> lowest & 1
            if incoming is not None:
                new = torch.from_numpy(incoming.reshape(-1)[len(outgoing) :][: len(at)]).to(tile)
                tile[at] ^= torch.where(new <= 1, new ^ old, 0) << lowest
            outgoing += old.tolist() + [0] * (span.bits - len(at))
            runs.append((start, int(at[-1]) + 1 if len(at) else start, len(at)))
    return np.array(outgoing, np.uint8), np.array(runs, np.int64)


def _by_tensor(
    entries: Sequence[Entry], positions: np.ndarray
) -> Iterator[tuple[torch.Tensor, torch.Tensor, np.ndarray]]:
    for entry in entries:
        own = (positions >= 0) & (positions < entry.count)
        yield patterns(entry.memory), torch.tensor(positions[own], device=entry.memory.device), own
        positions = positions - entry.count
