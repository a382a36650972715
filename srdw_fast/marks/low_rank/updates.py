"""Finds a model's updates to its base: an adapter's pairs of factors, and the matrices that a fine-tune changed."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from srdw_fast.marks.bearers.choosing import is_matrix
from srdw_fast.marks.low_rank.exact import MAX_SIDE
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.transfers import ALL, to_matrix

_SECOND_FACTOR = re.compile(r"(.*?)[._]?lora([._])(B|up)((?:\.[^.]+){0,2})")  # as PEFT, diffusers and kohya name it
_FIRST = {"B": "A", "up": "down"}
_SIDE = 32  # of the corner by whose signs a matrix is found in the base
_AGREEMENT = 0.4  # of those signs; by chance it is about 0.03
_ASPECT = 12  # a longer matrix is an embedding or a head, which extraction leaves out


@dataclass(frozen=True)
class View:
    """A matrix, either way round."""

    entry: Entry
    turned: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        return self.entry.matrix[::-1] if self.turned else self.entry.matrix

    def values(self, rows: slice = ALL, columns: slice = ALL) -> np.ndarray:
        return to_matrix(self.entry, columns, rows).T if self.turned else to_matrix(self.entry, rows, columns)


@dataclass(frozen=True)
class Pair:
    """An adapter's two factors. Its update is `second` times `first`, and some scale that a config gives."""

    module: str
    second: Entry
    first: Entry
    is_turned: bool = False  # as for GPT-2, whose matrices are stored transposed

    @property
    def turned(self) -> "Pair":
        return replace(self, is_turned=True)

    @property
    def shape(self) -> tuple[int, int]:
        shape = self.second.shape[0], self.first.count // self.first.shape[0]
        return shape[::-1] if self.is_turned else shape

    def factors(self) -> list[np.ndarray]:
        second, first = (to_matrix(entry).reshape(entry.shape[0], -1) for entry in (self.second, self.first))
        return [first.T, second.T] if self.is_turned else [second, first]


def pairs(entries: Sequence[Entry]) -> list[Pair]:
    named = {name: entry for entry in entries if entry.is_float and len(entry.shape) > 1 for name in entry.names}
    found = []
    for name, second in named.items():
        if name == second.name and second.count and (parts := _SECOND_FACTOR.fullmatch(name)):
            first = named.get(name[: parts.start(3)] + _FIRST[parts[3]] + parts[4])
            if first and first.count and first.shape[0] * second.shape[0] == second.count:
                found.append(Pair(parts[1], second, first))
    return [pair for pair in found if min(pair.shape) >= _SIDE and max(pair.shape) <= MAX_SIDE]


def views(entries: Sequence[Entry]) -> dict[tuple[int, int], list[View]]:
    """Each matrix both ways round, by shape."""
    found = defaultdict(list)
    for view in (View(entry, turned) for turned in (False, True) for entry in entries if is_matrix(entry)):
        if min(view.shape) >= _SIDE and max(view.shape) <= MAX_SIDE:
            found[view.shape].append(view)
    return dict(found)


def bases_of_pairs(adapter: Sequence[Pair], base: Sequence[Entry]) -> list[list[View]]:
    """For each pair, the base's matrix whose name ends as its module's does. A square one may lie either way round."""
    by_shape, found = views(base), []
    for pair in adapter:
        module = _words(pair.module)
        fits = [
            (len(own), view)
            for view in by_shape.get(pair.shape, ())
            for own in map(_words, view.entry.names)
            if module.endswith(own) or own.endswith(module.removeprefix("_base_model_model"))
        ]
        best = [view for length, view in fits if length == max(length for length, _ in fits)]
        found.append(list(dict.fromkeys(best)) if len({view.entry for view in best}) == 1 else [])
    return found


def fine_tuned(entries: Sequence[Entry], base: Sequence[Entry]) -> list[tuple[Entry, View]]:
    """Each matrix with the base's that it came from. Signs tell which, so names and transposing do not matter."""
    factors = {entry for pair in pairs(entries) for entry in (pair.second, pair.first)}
    by_shape, corners, found = views(base), {}, []
    for entry in entries:
        if is_matrix(entry) and entry not in factors and max(entry.matrix) <= _ASPECT * min(entry.matrix):
            if not (candidates := by_shape.get(entry.matrix)):
                continue
            if entry.matrix not in corners:
                corners[entry.matrix] = np.stack([_corner(view) for view in candidates])
            own = _corner(View(entry))
            agreements = corners[entry.matrix] @ own
            if agreements.max() > _AGREEMENT * max(own @ own, own.size / 4):
                found.append((entry, candidates[int(agreements.argmax())]))
    return found


def _corner(view: View) -> np.ndarray:
    values = view.values(slice(_SIDE), slice(_SIDE))
    return ((values > 0).astype(np.int64) - (values < 0)).ravel()


def _words(name: str) -> str:
    return "_" + name.removesuffix(".weight").removesuffix(".base_layer").replace(".", "_")
