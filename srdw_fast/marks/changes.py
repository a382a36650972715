"""What differs between a suspect model and the one that was marked."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from srdw_fast.marks.names import natural

Kind = Literal["modified", "missing", "added", "renamed", "unverifiable"]


@dataclass(frozen=True)
class Change:
    """A run of a tensor's elements, in logical order. A change to a file that holds no weights has no range."""

    tensor: str  # the name of the tensor, or of that file
    kind: Kind  # what happened to it; it is "unverifiable" if the seal that could tell is gone
    start: int  # the index of the first element
    stop: int  # one past the last
    was: str | None = None  # a renamed tensor's former name


def as_given(changes: Iterable[Change], given: Mapping[str, str]) -> tuple[Change, ...]:
    """In natural order, and under the suspect's own names, wrappers' prefixes included."""
    ordered = sorted(changes, key=lambda change: (natural(change.tensor), change.start))
    return tuple(c if c.kind == "missing" else replace(c, tensor=given[c.tensor]) for c in ordered)


def in_blocks(tensor: str, kind: Kind, blocks: np.ndarray, block: int, count: int) -> list[Change]:
    """One change for each block that is true in the mask."""
    return [Change(tensor, kind, at * block, min(count, (at + 1) * block)) for at in np.flatnonzero(blocks).tolist()]
