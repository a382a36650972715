"""Takes the matrices as they lie, ranked among those of their shape. Renaming that keeps their order is no disguise."""

from collections.abc import Iterable

from srdw_fast.matching.locators.interface import Arrangement, Search


def locate(search: Search) -> Iterable[Arrangement]:
    return search.ranked
