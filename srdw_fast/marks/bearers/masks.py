"""Pruning masks that stand beside their weights. The network computes with the product, so that must hold the marks."""

import re
from collections.abc import Sequence

import numpy as np

from srdw_fast.marks.bearers import samples
from srdw_fast.marks.bearers.choosing import MIN_ELEMENTS, is_large
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.transfers import to_matrix

_SAMPLE = 64
# As torch.nn.utils.prune, torch.ao.pruning and hand-written layers name a mask, and the weights that it applies to.
_CONVENTIONS = (
    (re.compile(r"(.*)_mask"), (r"\1_orig", r"\1")),
    (re.compile(r"(.*parametrizations\.\w+)\.\d+\.mask"), (r"\1.original",)),
    (re.compile(r"(.*\.|)mask"), (r"\1weight",)),
)


def find_masks(entries: Sequence[Entry]) -> dict[int, Entry]:
    """The mask of each tensor that has one, by the tensor's number."""
    named = [entry for entry in entries if entry.count >= MIN_ELEMENTS and entry.name.endswith("mask")]
    floats = [entry for entry in named if entry.is_float]
    binary = np.flatnonzero(np.isin(samples.spread(floats, _SAMPLE), (0, 1)).all(1))
    masks = [floats[at] for at in binary]
    masks += [entry for entry in named if entry.dtype in ("bool", "uint8")]
    wanted = {
        (found.expand(weights), mask.shape): mask
        for mask in masks
        for pattern, candidates in _CONVENTIONS
        if (found := pattern.fullmatch(mask.name))
        for weights in candidates
    }
    return {
        n: mask
        for n, e in enumerate(entries if wanted else ())
        if is_large(e) and (mask := wanted.get((e.name, e.shape)))
    }


def applied(entry: Entry, mask: Entry) -> Entry:
    """A float32 copy on the host, with zeros where the mask has them."""
    values = np.ascontiguousarray(np.where(to_matrix(mask) != 0, to_matrix(entry), np.float32(0)))
    return Entry.of_array(entry.name, "float32", entry.shape, 4, values)
