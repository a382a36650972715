"""Turns a fingerprint's plan into the shift under which kernels read and make a copy."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from srdw_fast.keys import Key
from srdw_fast.marks import patches
from srdw_fast.marks.fingerprint import pattern
from srdw_fast.ops import shifts
from srdw_fast.ops.elements import find_edges
from srdw_fast.ops.fingerprint import STEP_BITS
from srdw_fast.ops.shifts import Shift, Sparse
from srdw_fast.ops.survey import Survey
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.formats import FORMATS
from srdw_fast.ops.tensors.table import Span
from srdw_fast.stored.plan import Plan
from srdw_fast.stored.record import Patches


class Shifter:
    """For the copies of one model, whose plans differ only in their steps."""

    def __init__(self, entries: Sequence[Entry], bearers: dict[int, Survey], key: Key) -> None:
        self._entries, self._tensors, self._bearers, self._key = entries, dict(enumerate(entries)), bearers, key
        self._known: dict[tuple[int, ...], tuple[np.ndarray, Patches]] = {(): (shifts.origins(entries), {})}

    def shift(self, plan: Plan | None, fixed: Patches, old: Patches) -> tuple[Plan | None, Shift]:
        """The plan, sparing the weights that its steps could carry out of the normal range, and its shift.

        Some weights are to have the `fixed` values instead, and now have the `old` ones.
        """
        layers = plan.layers if plan else ()
        # Steps are rounded up to a power of two, so that most copies find the same answer.
        longest = tuple(min(1 << int(np.abs(layer.steps).max()).bit_length(), pattern.MAX_STEP) for layer in layers)
        if plan and longest not in self._known:
            self._known[longest] = self._tables(plan, longest)
        origins, edges = self._known[longest]
        spared = patches.places_of(edges)
        origins = origins.copy() if fixed else origins
        for number, (indices, patterns) in fixed.items():
            if plan and number in plan.grids:
                near = self._are_near(patterns, number, int(origins[number, shifts.REACH]))
                spared[number] = np.union1d(np.setdiff1d(spared.get(number, indices), indices), indices[near])
            moved = np.maximum(patterns, old[number].patterns) - np.minimum(patterns, old[number].patterns)
            origins[number, shifts.REACH] = max(origins[number, shifts.REACH], moved.max())
        kept = patches.joined(fixed, edges)
        positions = [patch.indices + int(origins[number, shifts.POSITION]) for number, patch in kept.items()]
        values = (patch.patterns for patch in kept.values())
        sparse = Sparse(np.concatenate(positions), np.concatenate([*values])) if kept else shifts.NOTHING
        if plan and spared:
            plan = replace(plan, spared={n: spared[n] for n in plan.grids if len(spared.get(n, ()))})
        return plan, Shift(origins, [layer.steps for layer in layers], sparse)

    def _tables(self, plan: Plan, longest: tuple[int, ...]) -> tuple[np.ndarray, Patches]:
        """The tensors' origins, and the weights near an edge."""
        origins, reaches, rows = shifts.origins(self._entries, len(longest)), {}, []
        for number, name in plan.grids.items():
            entry, grid, slots, grid_steps = self._entries[number], FORMATS[name], [], 0
            for index, (step, layer) in enumerate(zip(longest, plan.layers, strict=True)):
                slot = layer.slots.get(number)
                slots += [pattern.seed(entry.matrix, self._key, slot, index), slot.weight] if slot else [0, 0]
                grid_steps += (step * slot.weight << grid.mantissa >> STEP_BITS) + 1 if slot else 0
            stored = entry.format
            reach = grid_steps << stored.mantissa - grid.mantissa
            rows.append([entry.matrix[1], reach, 0, 0, *slots])
            is_clear = (
                grid.bias == stored.bias and reach <= 1 << stored.mantissa and not self._bearers[number].outermost
            )
            if not is_clear:
                reaches[number] = Span(entry, grid, setting=reach)
        origins[list(plan.grids), shifts.COLUMNS :] = np.array(rows, np.uint64)
        places = patches.split(self._tensors, reaches, find_edges(list(reaches.values())))
        return origins, patches.read(self._tensors, places)

    def _are_near(self, patterns: np.ndarray, number: int, reach: int) -> np.ndarray:
        """What `find_edges` would say of these values."""
        stored, grid = self._entries[number].format, self._bearers[number].grid
        normal, magnitudes = stored.normal_range(grid), patterns & np.uint64(stored.sign - 1)
        return stored.carries(patterns, grid) & (
            (magnitudes < normal.start + reach) | (magnitudes >= normal.stop - reach)
        )
