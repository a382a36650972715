"""Finds matrices whose units were permuted, rescaled, removed, added or copied to experts. It needs the original."""

from collections.abc import Iterator

from srdw_fast.matching import alignment
from srdw_fast.matching.locators.interface import Located, Search
from srdw_fast.matching.rebuilding import rebuilt
from srdw_fast.matching.sheets import sheets_of


def locate(search: Search) -> Iterator[Located]:
    if not (original := search.original):
        return
    in_place = alignment.unmoved(search.entries, {number: original[number] for number in search.wanted})
    found = {number: [one] for number, one in in_place.items()}
    if missing := [number for number in search.wanted if number not in found]:
        taken = {one.source.entry for one in in_place.values()}
        rest = {number: entry for number, entry in enumerate(original) if number not in found}
        found |= alignment.align(sheets_of(entry for entry in search.entries if entry not in taken), rest, missing)
    for number, alignments in found.items():
        yield Located(number, *rebuilt(original[number], alignments))
