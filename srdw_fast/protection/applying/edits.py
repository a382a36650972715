"""Changes that a pipeline asks `protect` to make, and that `restore` undoes: a core subnetwork, or chosen digits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from srdw_fast.errors import InputError
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.stored.record import Patch, Patches

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Edit:
    """Values for some elements of one floating-point tensor, by flat index in logical order.

    The fingerprint and the record spare these elements. The seal may change the lowest bit of a few.
    """

    tensor: str  # its name
    indices: Any  # a tensor, an array or a sequence of distinct integers
    values: "torch.Tensor"  # one for each index


def to_patches(edits: Sequence[Edit], entries: Sequence[Entry], given: dict[str, str]) -> Patches:
    if not edits:
        return {}
    import torch

    numbers = {given[name]: number for number, entry in enumerate(entries) for name in entry.names}
    patches = {}
    for edit in edits:
        number = numbers.get(edit.tensor)
        if number is None or not entries[number].is_float:
            raise InputError(f"cannot edit {edit.tensor!r}: the model has no floating-point tensor of that name")
        entry, indices = entries[number], torch.as_tensor(edit.indices).cpu().numpy().reshape(-1)
        values = edit.values.detach().to("cpu", getattr(torch, entry.dtype)).reshape(-1).contiguous()
        if len(indices) != len(values):
            raise InputError(f"the edit of {edit.tensor!r} has {len(indices)} indices but {len(values)} values")
        if not len(indices):
            continue
        distinct, order = np.unique(indices, return_index=True)
        if indices.dtype.kind not in "iu" or distinct[0] < 0 or distinct[-1] >= entry.count:
            raise InputError(f"the indices for {edit.tensor!r} must be whole numbers from 0 to {entry.count - 1}")
        if number in patches or len(distinct) < len(indices):
            raise InputError(f"{edit.tensor!r}, or one of its elements, is edited twice")
        patterns = values.view(torch.uint8).numpy().view(f"u{entry.itemsize}")
        patches[number] = Patch(distinct.astype(np.int64), patterns[order].astype(np.uint64))
    return dict(sorted(patches.items()))


def from_patch(name: str, dtype: str, patch: Patch) -> Edit:
    import torch

    stored = getattr(torch, dtype)
    values = torch.from_numpy(patch.patterns.astype(f"u{stored.itemsize}").view(np.uint8)).view(stored)
    return Edit(name, torch.from_numpy(patch.indices), values)
