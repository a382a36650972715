"""Magnitude pruning, in place. csrc/core/prune.h explains the selection."""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

import numpy as np

from srdw_fast import _native
from srdw_fast.errors import InputError
from srdw_fast.ops.compiling import never_compiled
from srdw_fast.ops.tensors.entry import HOST, Entry
from srdw_fast.ops.tensors.formats import FORMATS
from srdw_fast.ops.tensors.table import TILE_BYTES, Segment, Span, Table
from srdw_fast.ops.tensors.weights import Weights

if TYPE_CHECKING:
    import torch

MARGIN = 4.5  # standard deviations around a sample's estimate; a miss costs more passes, never exactness
_WORKSPACE_SHARE = 0.008  # of a selection's bytes, at most
_WORKSPACE_FLOOR = 65536  # bytes that any launch may use


@never_compiled
def prune(
    weights: Any, amount: float, scope: str = "global", *, return_masks: bool = False
) -> "dict[str, torch.Tensor] | None":
    """Zeroes the round(amount x n) weights of least magnitude, of all n or (scope="tensor") of each tensor's n.

    It covers the floating-point tensors, less a module's buffers. Of equal magnitudes the earlier goes first. NaN ranks
    above infinity, so it goes last. With `return_masks`, returns a boolean tensor by name: True where a weight stays.
    """
    check_settings(amount, scope)
    weights = Weights.in_place(weights, ("turn", "pitch") if scope == "global" else ("turn",))
    launches = weights.cached(("prune", scope), lambda: _launches([e for e in weights.trainable if e.count], scope))
    with weights.writing():
        kept = [launch.run(float(amount), return_masks) for launch in launches]
    return _masks(weights, launches, kept) if return_masks else None


def check_settings(amount: float, scope: str) -> None:
    if not isinstance(amount, Real) or not 0 <= amount <= 1:
        raise InputError(f"amount must be a number from 0 to 1, not {amount!r}")
    if isinstance(amount, bool) or (isinstance(amount, Integral) and amount == 1):
        raise InputError(
            f"amount is a share, and {amount!r} could mean a count: give a float, such as 0.01, or 1.0 for every weight"
        )
    if scope not in ("global", "tensor"):
        raise InputError(f"scope must be 'global' or 'tensor', not {scope!r}")


class _Launch:
    """The selections of one device's segment of a table."""

    def __init__(self, segment: Segment, entries: Sequence[Entry], scope: str) -> None:
        self.segment, self.entries = segment, entries
        counts = np.array([entry.count for entry in entries])
        sizes = counts * [entry.itemsize for entry in entries]
        rank_types = np.array([entry.format.code for entry in entries])
        if scope == "global":
            counts, sizes = counts.sum(keepdims=True), sizes.sum(keepdims=True)
            mixed = rank_types.min() != rank_types.max()
            rank_types = np.array([max(rank_types.max(), FORMATS["float32"].code if mixed else 0)])
        words = np.maximum(sizes * _WORKSPACE_SHARE, max(_WORKSPACE_FLOOR / len(counts), 256)).astype(np.int64) // 8
        bin_bits = np.minimum(np.log2(words // 2).astype(np.int64), _native.MOST_BIN_BITS)
        capacities = np.minimum(words // 4, np.maximum(counts // 8192, 2048))
        ends = 1 + np.cumsum(lengths := (1 << bin_bits) + 2 * capacities)
        fields = np.zeros((len(counts), _native.SELECTION_WORDS), np.int64)
        firsts = segment.elements.start + np.cumsum(counts) - counts
        fields[:, :6] = np.stack([firsts, counts, rank_types, bin_bits, capacities, ends - lengths], axis=1)
        self._selections = (segment.keep(fields), len(counts), int(counts.max()), any(e.turn[0] for e in entries))
        self._workspace_bytes = 8 * int(ends[-1])

    def run(self, amount: float, return_masks: bool) -> Any:
        elements = self.segment.elements
        kept = self.segment.empty(elements.stop - elements.start) if return_masks else 0
        self.segment.run(
            _native.prune, amount, MARGIN, *self._selections, self.segment.empty(self._workspace_bytes), kept
        )
        return kept


def _launches(entries: Sequence[Entry], scope: str) -> list[_Launch]:
    if scope == "global" and (stray := next((e for e in entries if e.device != entries[0].device), None)):
        first, other = ("the CPU" if e.device == HOST else f"cuda:{e.device}" for e in (entries[0], stray))
        raise InputError(
            f"tensor {stray.name!r} is on {other} and {entries[0].name!r} on {first}: "
            "global pruning needs one device, so move them or use scope='tensor'"
        )
    # Each tile hands in a whole histogram, so large models get large tiles.
    tile_bytes = TILE_BYTES * min(max(sum(entry.nbytes for entry in entries) >> 28, 1), 8)
    table = Table([Span(run, None, *entry.turn, tile_bytes) for entry in entries for run in entry.runs()])
    return [
        _Launch(segment, entries if scope == "global" else entries[segment.spans], scope) for segment in table.segments
    ]


def _masks(weights: Weights, launches: Sequence[_Launch], kept: Sequence[Any]) -> "dict[str, torch.Tensor]":
    import torch

    flat: dict[Entry, torch.Tensor] = {}
    for launch, own in zip(launches, kept, strict=True):
        pieces = (
            (torch.from_numpy(own) if launch.segment.device == HOST else own)
            .view(torch.bool)
            .split([entry.count for entry in launch.entries])
        )
        flat.update(zip(launch.entries, pieces, strict=True))
    masks = {}
    for entry in weights.trainable:
        if not entry.count:
            mask = torch.empty(entry.shape, dtype=torch.bool, device="cpu" if entry.device == HOST else entry.device)
        elif entry.turn[0]:
            mask = flat[entry].as_strided(entry.shape, entry.memory.stride())
        else:
            mask = flat[entry].view(entry.shape)
        masks.update(dict.fromkeys(entry.names, mask))
    return masks
