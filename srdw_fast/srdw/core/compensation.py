"""The core's reversible compensation information (SRDW 4.3), and what it allows (4.4): a check and a way back.

The record holds the core's exact old values. Our note in it adds, for each tensor, Eq. 15 and a hash of the new values.
"""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import msgpack
import torch
from torch import Tensor

from srdw_fast import results
from srdw_fast.checkpoints import Checkpoint, is_stored, locate
from srdw_fast.errors import InputError, RestoreError
from srdw_fast.files import PathLike
from srdw_fast.forensics.examining import verify
from srdw_fast.keys import Key
from srdw_fast.marks.changes import Change
from srdw_fast.marks.names import plain_names
from srdw_fast.ops import Weights
from srdw_fast.protection import Edit, Receipt
from srdw_fast.protection.applying import interrupts
from srdw_fast.protection.report import Verdict
from srdw_fast.release.shipping import networks_in
from srdw_fast.stored.schema import fits, insist

NOTE, VERSION = "srdw core", 1
ALIGNMENT_MARGIN = 0.01
"""Eq. 15's margin, as a share of the layer's norm. Its balance parameter is 1."""
GRIDS = ("bfloat16", "float16", "float32", "float64")
TELLING = 16
"""Fewer 16-bit values than this can occur in another tensor by chance, so their hash does not say where they lie."""

State = Literal["intact", "modified", "missing"]


@dataclass(frozen=True)
class CoreLayer:
    """One tensor's part of the core."""

    tensor: str  # its name
    weights: int  # how many of them were edited
    is_head: bool  # whether it is the last layer, which transfer replaces
    distance: float
    """The Euclidean distance that embedding moved the layer."""
    alignment_error: float
    """Its term of Eq. 15."""
    state: State  # "intact", "modified" or "missing" in the suspect


@dataclass(frozen=True)
class CoreReport:
    """What `sf.srdw.verify_core` finds."""

    layers: tuple[CoreLayer, ...]  # those that hold the core
    model_verdict: Verdict
    """What `sf.verify` says of the whole model, with the key alone."""

    @property
    def model_intact(self) -> bool:
        """Whether the whole model is as it was shipped."""
        return self.model_verdict == "intact"

    @property
    def verdict(self) -> Verdict:
        """Of the core. Where that is not intact and the model shows no mark either, it is the model's."""
        return "intact" if self.intact else "changed" if self.model_intact else self.model_verdict

    @property
    def changes(self) -> tuple[Change, ...]:
        """The layers that are not intact, the head among them."""
        return tuple(Change(layer.tensor, layer.state, 0, 0) for layer in self.layers if layer.state != "intact")

    @property
    def intact(self) -> bool:
        """Whether the core is as it was shipped. Transfer replaces the head, so that is judged apart."""
        return all(layer.state == "intact" for layer in self.layers if not layer.is_head)

    @property
    def head_intact(self) -> bool:
        """Whether the edits in the last layer are as they were shipped."""
        return all(layer.state == "intact" for layer in self.layers if layer.is_head)

    @property
    def weights(self) -> int:
        """How many were edited, the tilt's among them."""
        return sum(layer.weights for layer in self.layers)

    @property
    def alignment_error(self) -> float:
        """The contrastive alignment error. Layers outside the core add nothing to it."""
        return sum(layer.alignment_error for layer in self.layers)

    def to_dict(self) -> dict[str, Any]:
        derived = ("verdict", "intact", "head_intact", "model_intact", "changes", "weights", "alignment_error")
        return results.plain({name: getattr(self, name) for name in derived}) | results.plain(self)


def alignment_error(distance: float, norm: float) -> float:
    """Eq. 15 for one layer, which counts as aligned while it stays within the margin."""
    margin = ALIGNMENT_MARGIN * norm
    return distance if distance <= margin else distance - margin


def compensate(
    state: Mapping[str, Tensor], core: Mapping[str, tuple[Tensor, Tensor]], head: str, key: Key
) -> tuple[list[Edit], bytes]:
    """The edits that make the core, and the note that describes them."""
    edits, rows, plain = [], [], plain_names(list(state))
    for name, (indices, values) in core.items():
        weight, indices = state[name].cpu(), indices.cpu()
        # Values finer than their neighbours would give the core's positions away.
        grid = next(grid for grid in GRIDS if torch.equal(weight.to(getattr(torch, grid)).to(weight.dtype), weight))
        old, new = weight.take(indices), values.cpu().to(getattr(torch, grid)).to(weight.dtype)
        if not (moved := old != new).any():
            continue
        edits.append(Edit(name, indices[moved], new[moved]))
        distance = float((new.double() - old.double()).norm())
        error = alignment_error(distance, float(weight.double().norm()))
        rows.append([plain[name], weight.shape, name == head, distance, error, grid, _hash(new[moved], grid, key)])
    if len(rows) == 1:
        rows[0][2] = False  # A head that is the whole core is judged as the core.
    return edits, msgpack.packb([VERSION, rows])


def _hash(values: Tensor, grid: str, key: Key) -> bytes:
    """Covers all but each value's lowest bit on its grid. The seal, written later, may use that bit and covers it."""
    coarse = values.to(getattr(torch, grid))
    patterns = coarse.view(getattr(torch, f"int{8 * coarse.itemsize}")) >> 1
    on_grid = torch.equal(coarse.to(values.dtype), values)
    return key.derive("srdw core", bytes([on_grid]) + patterns.numpy().tobytes())


@dataclass(frozen=True)
class _Found:
    layer: CoreLayer
    old: Edit
    name: str | None
    """In the suspect, where the layer is intact."""


def _rows(note: bytes) -> list[list[Any]]:
    try:
        fields = msgpack.unpackb(note)
    except ValueError:
        fields = None
    insist(isinstance(fields, list) and fields and isinstance(fields[0], int), "the receipt's core")
    if fields[0] != VERSION:
        raise InputError(f"the receipt's core has format {fields[0]}, and this srdw-fast reads {VERSION}")
    insist(fits(fields, (int, [(str, [int], bool, float, float, str, bytes)])), "the receipt's core")
    return fields[1]


def _find(weights: Weights, key: Key, receipt: Receipt | PathLike) -> list[_Found]:
    """Each layer of the core, by its name or, since a backbone is often wrapped and renamed, by its hash."""
    contents = Receipt.of(receipt).open(key)
    if NOTE not in contents.notes:
        raise InputError("the receipt describes no core: it comes from plain protect, not from srdw's")
    rows = _rows(contents.notes[NOTE])
    tensors = _by_name(weights)
    plain = plain_names(list(tensors))
    named = {plain[name]: tensor for name, tensor in tensors.items()}
    given = {short: name for name, short in plain.items()}
    listings = contents.directory.listings
    old_values = {
        name: old for n, old in zip(contents.record.edits, contents.edits, strict=True) for name in listings[n].names
    }
    matches, moves = {}, {}
    for name, shape, _, _, _, grid, digest in rows:
        insist(name in old_values and grid in GRIDS, "the receipt's core")
        old = old_values[name]
        fitting = [n for n, tensor in named.items() if list(tensor.shape) == shape and tensor.dtype == old.values.dtype]
        same = [n for n in fitting if _hash(named[n].take(old.indices.to(named[n].device)).cpu(), grid, key) == digest]
        matches[name] = same
        if same and (len(old.indices) >= TELLING or not grid.endswith("16")):
            moves[name] = name if name in same else same[0]
    found = []
    for name, _, is_head, distance, error, _, _ in rows:
        place = moves.get(name) or next((n for n in (*_renamed(name, moves), name) if n in matches[name]), None)
        state: State = "intact" if place else "modified" if name in named else "missing"
        layer = CoreLayer(name, len(old_values[name].indices), is_head, distance, error, state)
        found.append(_Found(layer, old_values[name], place and given[place]))
    return found


def _renamed(name: str, moves: Mapping[str, str]) -> Iterator[str]:
    """What a tensor is called if it has moved together with one of these, from its old name to its new."""
    for old, new in moves.items():
        ending = os.path.commonprefix([old[::-1], new[::-1]])[::-1]  # noqa: RUF071 - these are no paths
        if name.startswith(start := old.removesuffix(ending)):
            yield new.removesuffix(ending) + name.removeprefix(start)


def verify_core(model: Any, key: Key, receipt: Receipt | PathLike) -> CoreReport:
    """The core's integrity, apart from the whole model's. `model` is a module, a mapping, a path or a hub id."""
    weights = Weights.of(networks_in(Checkpoint(locate(model))).tensors() if is_stored(model) else model)
    return CoreReport(tuple(found.layer for found in _find(weights, key, receipt)), verify(weights, key).verdict)


def restore_core(model: Any, key: Key, receipt: Receipt | PathLike) -> list[str]:
    """`sf.srdw.restore_core` for a model in memory."""
    weights = Weights.of(model)
    layers = _find(weights, key, receipt)
    for found in layers:
        if found.name is None and not found.layer.is_head:
            raise RestoreError(f"cannot restore the core: {found.layer.tensor!r} is {found.layer.state}")
    tensors, intact = _by_name(weights), {found.name: found.old for found in layers if found.name is not None}
    with interrupts.deferred(), torch.inference_mode():
        for name, old in intact.items():
            tensors[name].put_(old.indices.to(tensors[name].device), old.values.to(tensors[name].device))
    return list(intact)


def _by_name(weights: Weights) -> dict[str, Tensor]:
    return {
        name: tensor for entry, tensor in zip(weights.entries, weights.tensors, strict=True) for name in entry.names
    }
