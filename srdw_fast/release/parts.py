"""A checkpoint's several sets of weights: each one's receipt, and its name in an error."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from srdw_fast.checkpoints import pair_parts
from srdw_fast.errors import SrdwError
from srdw_fast.protection.receipt import Contents


def receipts_for(parts: Collection[str], known: dict[str, Contents]) -> dict[str, Contents | None]:
    """Each part's own receipt, where there is one. A receipt for a single set of weights goes to the largest part."""
    pairs = pair_parts(list(parts)[: 1 if len(known) == 1 else None], known)
    return {name: known[pairs[name]] if name in pairs else None for name in parts}


@contextmanager
def naming(parts: Collection[str], part: str) -> Iterator[None]:
    """Says in an error which of several parts it is about."""
    try:
        yield
    except SrdwError as error:
        if len(parts) == 1:
            raise
        raise type(error)(f"{part}: {error}") from None
