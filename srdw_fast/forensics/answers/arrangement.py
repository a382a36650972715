"""Where the fingerprint's matrices lie in the owner's module, which loading may have renamed, dropped or fused."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError
from torch import Tensor, nn

from srdw_fast.errors import SrdwError
from srdw_fast.forensics.examining import parts_of
from srdw_fast.marks import names
from srdw_fast.marks.bearers.choosing import MIN_ELEMENTS, is_large
from srdw_fast.marks.bearers.neighbours import sort_out
from srdw_fast.marks.fingerprint import pattern
from srdw_fast.matching import locators
from srdw_fast.matching.locators.interface import Search
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.weights import Weights
from srdw_fast.protection.recognition import sketched
from srdw_fast.stored.plan import Slot
from srdw_fast.stored.sketch import Known

_ROW_START = 8  # values by which a row is recognised


@dataclass(frozen=True, order=True)
class Place:
    """A run of one of the module's tensors that was marked as a matrix."""

    tensor: str
    start: int
    shape: tuple[int, int]

    def within(self, tensor: Tensor) -> Tensor:
        return tensor.reshape(-1)[self.start : self.start + math.prod(self.shape)].view(self.shape)


Arrangement = dict[Place, Slot]


def arrangements(
    module: nn.Module, tensors: Mapping[str, Tensor], issued: Sequence[Mapping[int, Known]]
) -> list[Arrangement]:
    """Each way in which the copies may have been marked. An ordinary model has one. None depends on a key.

    Receipts say which matrices were `issued`. Without them, the module may have been marked as it is, or as its file.
    """
    entries, given = names.in_order(Weights(dict(tensors)).read())
    whole = {entry: Place(given[entry.name], 0, entry.matrix) for entry in entries}
    found = [way for known in issued if (way := _by_content(known, whole, tensors))]
    if not found:
        found = [{whole[entries[number]]: slot.unmasked for number, slot in way.items()} for way in _ways(entries)]
        for stored in _files_of(module):
            found += [_by_content(sketched(stored, way), whole, tensors) for way in _ways(stored)]
    copies = [(whole[entries[copy]], whole[entries[first]]) for copy, first in sort_out(entries).copies.items()]
    different: list[Arrangement] = []
    for way in sorted(found, key=len, reverse=True):
        for pair in copies:
            if slot := next((way[place] for place in pair if place in way), None):
                way |= dict.fromkeys(pair, slot)
        if way and not any(_ranks(way) <= _ranks(other) for other in different):
            different.append(way)
    return different


def _ways(entries: Sequence[Entry]) -> Iterable[dict[int, Slot]]:
    return pattern.placements(entries).values()


def _ranks(way: Arrangement) -> set[tuple[Place, int]]:
    return {(place, slot.rank) for place, slot in way.items()}


def _files_of(module: nn.Module) -> Iterator[list[Entry]]:
    """The weights from which `from_pretrained` loaded the module or its parts, if they are on this disk."""
    for source in dict.fromkeys(filter(None, (getattr(part, "name_or_path", None) for part in module.modules()))):
        with suppress(SrdwError, OSError, HFValidationError):
            settings = (
                Path(source, "config.json") if Path(source).is_dir() else try_to_load_from_cache(source, "config.json")
            )
            if isinstance(settings, str | Path):
                yield from (names.in_order(part.read())[0] for part in parts_of(Path(settings).parent).values())


def _by_content(known: Mapping[int, Known], whole: dict[Entry, Place], tensors: Mapping[str, Tensor]) -> Arrangement:
    places = dict(whole)
    for entry, place in whole.items():
        if (
            len(entry.shape) == 3
            and min(entry.shape[1:]) >= 32
            and (count := math.prod(entry.shape[1:])) >= MIN_ELEMENTS
        ):
            stacked = Weights({f"{entry.name}.{at}": one for at, one in enumerate(tensors[place.tensor])}).read()
            places |= {one: Place(place.tensor, at * count, one.matrix) for at, one in enumerate(stacked)}
    named, found = {entry.name: place for entry, place in places.items()}, {}
    for located in locators.matrices(Search(list(places), list(filter(is_large, places)), wanted=known)):
        outer, (rows, columns) = named[located.sources[0][0]], known[located.number].sketch.shape
        if isinstance(located.values, Entry):
            found[outer] = known[located.number].slot
        elif len(located.sources) == 1 and outer.shape[1] == columns:
            starts = outer.within(tensors[outer.tensor])[:, :_ROW_START].float().cpu()
            row = (starts == torch.from_numpy(located.values[0, :_ROW_START])).all(1).nonzero().flatten().tolist()
            if row and row[0] + rows <= outer.shape[0]:
                inner = replace(outer, start=outer.start + row[0] * columns, shape=(rows, columns))
                found[inner] = known[located.number].slot
    return found
