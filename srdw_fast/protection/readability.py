"""Whether a suspect's weights could be read at all."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from srdw_fast.marks.bearers import samples
from srdw_fast.marks.bearers.choosing import MIN_ELEMENTS, is_large, is_matrix
from srdw_fast.ops.tensors.entry import Entry

_ADAPTER_RANK, _ADAPTER_ASPECT = 256, 4
_EMBEDDINGS, _EMBEDDING_ASPECT = 2, 8  # packing leaves out the largest matrices, and long tables of rows
_NEGLIGIBLE = 50  # times fewer than the readable weights
_SAMPLE, _WILD, _WILD_SHARE = 256, 1024, 0.05  # bytes that pose as floats often have magnitudes that no weight has


def is_readable(entries: Sequence[Entry]) -> bool:
    """Whether finding no mark means that there is none: not for packed weights, an adapter alone, or a tiny model."""
    large = [entry for entry in entries if is_large(entry)]
    packed = [entry for entry in entries if not entry.is_float and entry.dtype != "bool"]
    thin = [entry for entry in large if not is_matrix(entry) or entry.matrix[0] == 1]
    wild = (~(np.abs(samples.spread(thin, _SAMPLE)) < _WILD)).mean(1) > _WILD_SHARE
    disguised = {entry for entry, is_wild in zip(thin, wild, strict=True) if is_wild}
    readable = [entry for entry in large if entry not in disguised]
    if not readable or _is_adapter(readable):
        return False
    unread = sum(2 * entry.nbytes for entry in disguised) + sum(map(_weights_in, _without_masks(packed)))
    if _NEGLIGIBLE * unread < sum(entry.count for entry in readable):
        return True
    body = [entry for entry in _without_largest(readable) if not _is_table_of_rows(entry)]
    signed = np.flatnonzero((samples.spread(body, _SAMPLE) < 0).any(1))
    return sum(body[at].count for at in signed) > unread


def _weights_in(entry: Entry) -> int:
    """Four bits to a weight, but for the dtypes that hold one number each."""
    return entry.count if entry.dtype in ("int8", "int64") or entry.dtype.startswith("float8") else 2 * entry.nbytes


def _without_masks(entries: Sequence[Entry]) -> list[Entry]:
    """Leaves out the tensors whose bytes are all 0 or 1. They are sampled in pairs, as float16 patterns."""
    tested = [entry for entry in entries if entry.nbytes >= MIN_ELEMENTS and entry.address % 2 == 0]
    pairs = [replace(e, dtype="float16", shape=(e.nbytes // 2,), count=e.nbytes // 2, itemsize=2) for e in tested]
    with np.errstate(invalid="ignore"):
        patterns = samples.spread(pairs, _SAMPLE).astype(np.float16).view(np.uint16)
    masks = {entry for entry, own in zip(tested, patterns, strict=True) if not (own & 0xFEFE).any()}
    return [entry for entry in entries if entry not in masks]


def _without_largest(entries: Sequence[Entry]) -> list[Entry]:
    return sorted(entries, key=lambda entry: -entry.count)[_EMBEDDINGS:]


def _is_table_of_rows(entry: Entry) -> bool:
    return entry.matrix[0] > _EMBEDDING_ASPECT * entry.matrix[1]


def _is_adapter(entries: Sequence[Entry]) -> bool:
    """Whether there are pairs of thin factors, and beside them at most a head or an embedding that none adapts."""
    factors = {
        entry: shape
        for entry in entries
        if 1 < (rank := min(shape := entry.matrix)) <= _ADAPTER_RANK
        and (entry.count > _ADAPTER_ASPECT * rank * rank or "lora" in entry.name.lower())
    }
    if not factors:
        return False
    wide, tall = ({min(shape) for shape in factors.values() if shape[side] == min(shape)} for side in (0, 1))
    factors = {e: shape for e, shape in factors.items() if min(shape) in wide & tall or "lora" in e.name.lower()}
    rest = [entry for entry in entries if entry not in factors and min(entry.matrix) > 1]
    sides = {max(shape) for shape in factors.values()}
    return bool(factors) and len(rest) <= _EMBEDDINGS and not any(sides.issuperset(entry.matrix) for entry in rest)
