"""What differs between a suspect model and the one that was marked."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from srdw_fast.marks.names import natural

Kind = Literal["modified", "missing", "added", "renamed", "unverifiable"]


@dataclass(frozen=True)
class Change:
    """Elements `start` to `stop` of a tensor, in logical order. `was` is a renamed tensor's former name.

    A change to a file that holds no weights names that file, and has no range.
    """

    tensor: str
    kind: Kind
    start: int
    stop: int
    was: str | None = None


def as_given(changes: Iterable[Change], given: Mapping[str, str]) -> tuple[Change, ...]:
    """In natural order, and under the suspect's own names, wrappers' prefixes included."""
    ordered = sorted(changes, key=lambda change: (natural(change.tensor), change.start))
    return tuple(c if c.kind == "missing" else replace(c, tensor=given[c.tensor]) for c in ordered)


def in_blocks(tensor: str, kind: Kind, blocks: np.ndarray, block: int, count: int) -> list[Change]:
    """One change for each block that is true in the mask."""
    return [Change(tensor, kind, at * block, min(count, (at + 1) * block)) for at in np.flatnonzero(blocks).tolist()]
