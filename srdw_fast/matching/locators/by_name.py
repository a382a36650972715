"""Gives matrices the ranks that their names had when marked, which differ once matrices are dropped or added."""

from collections.abc import Iterator
from dataclasses import replace

from srdw_fast.matching.locators.interface import Arrangement, Search


def locate(search: Search) -> Iterator[Arrangement]:
    if (ranks := search.ranks) is not None:
        slots = search.renamable.items()
        named = {n: replace(slot, rank=ranks.get(search.entries[n].name, slot.rank)) for n, slot in slots}
        yield Arrangement(", found by name", named)
