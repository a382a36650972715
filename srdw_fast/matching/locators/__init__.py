"""The list of locators, each of which sees through one kind of disguise. A new one is a file and a row here.

A locator yields nothing unless the search holds what it needs. It is asked only for the matrices that those before it
have not found, so the cheap and exact ones come first. It yields one matrix at a time, so that few are in memory.
"""

from collections.abc import Iterator
from dataclasses import replace

from srdw_fast.matching.locators import by_basis, by_name, by_rank, by_rotation, by_sketch, by_units
from srdw_fast.matching.locators.interface import Arrangement, Located, Locator, Search

LOCATORS: tuple[Locator, ...] = (
    by_rank.locate,
    by_name.locate,
    by_units.locate,
    by_sketch.locate,
    by_rotation.locate,
    by_basis.locate,
)


def arrangements(search: Search) -> list[Arrangement]:
    """Every different guess at the slots of the suspect's matrices."""
    different: list[Arrangement] = []
    for found in _run(search):
        if isinstance(found, Arrangement) and all(found.slots != other.slots for other in different):
            different.append(found)
    return different


def matrices(search: Search) -> Iterator[Located]:
    """The wanted matrices that some locator finds."""
    return (found for found in _run(search) if isinstance(found, Located))


def _run(search: Search) -> Iterator[Arrangement | Located]:
    for locate in LOCATORS:
        missing, claimed = dict(search.wanted), set(search.claimed)
        for found in locate(search):
            if isinstance(found, Located):
                del missing[found.number]
                claimed.update(name for name, _ in found.sources)
            yield found
        search = replace(search, wanted=missing, claimed=claimed)
