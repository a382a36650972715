"""Finds matrices whose units were permuted or rescaled. It needs the original."""

from collections.abc import Iterator

from srdw_fast.matching import alignment
from srdw_fast.matching.locators.interface import Located, Search


def locate(search: Search) -> Iterator[Located]:
    if not (original := search.original):
        return
    aligned = alignment.align(search.entries, original, search.wanted)
    for number in search.wanted:
        if found := aligned.get(number):
            restored = found.restored(original[number], search.trusted)
            yield Located(number, restored, original[number], 1.0, ((found.source.name, found.how()),))
