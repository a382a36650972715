"""Chosen elements of numbered tensors, with their bit patterns."""

from collections.abc import Iterable, Mapping

import numpy as np

from srdw_fast.ops.elements import gather, scatter
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.stored.plan import Places
from srdw_fast.stored.record import Patch, Patches

Tensors = Mapping[int, Entry]


def split(tensors: Tensors, numbers: Iterable[int], positions: np.ndarray) -> Places:
    """Turns increasing positions, counted across the numbered tensors, into indices within each."""
    places, first, start = {}, 0, 0
    for number in numbers:
        stop = int(positions.searchsorted(first + tensors[number].count))
        if stop > start:
            places[number] = positions[start:stop] - first
        first, start = first + tensors[number].count, stop
    return places


def places_of(patches: Patches) -> Places:
    return {number: patch.indices for number, patch in patches.items()}


def union(first: Places, second: Places) -> Places:
    both = {number: np.union1d(first[number], second[number]) for number in first.keys() & second.keys()}
    return dict(sorted((first | second | both).items()))


def joined(first: Patches, second: Patches) -> Patches:
    """Where both have a value, the first one's counts."""
    both = {}
    for number in first.keys() & second.keys():
        indices, patterns = map(np.concatenate, zip(first[number], second[number], strict=True))
        indices, at = np.unique(indices, return_index=True)
        both[number] = Patch(indices, patterns[at])
    return dict(sorted((first | second | both).items()))


def read(tensors: Tensors, places: Places) -> Patches:
    if not (numbers := [number for number in places if number in tensors]):
        return {}
    patterns = gather(*_joined(tensors, {number: places[number] for number in numbers}))
    stops = np.cumsum([len(places[number]) for number in numbers], dtype=np.int64)
    return {n: Patch(places[n], own) for n, own in zip(numbers, np.split(patterns, stops), strict=False)}


def write(tensors: Tensors, patches: Patches) -> None:
    if present := {number: patch for number, patch in patches.items() if number in tensors}:
        scatter(*_joined(tensors, places_of(present)), np.concatenate([patch.patterns for patch in present.values()]))


def _joined(tensors: Tensors, places: Places) -> tuple[list[Entry], np.ndarray]:
    entries = [tensors[number] for number in places]
    firsts = np.cumsum([0] + [entry.count for entry in entries])
    positions = [indices + first for indices, first in zip(places.values(), firsts, strict=False)]
    return entries, np.concatenate([np.empty(0, np.int64), *positions])
