"""What differs between a suspect model and the one that was marked."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

Kind = Literal["modified", "missing", "added", "renamed", "unverifiable"]


@dataclass(frozen=True)
class Change:
    """Elements `start` to `stop` of a tensor, in logical order. `was` is a renamed tensor's former name."""

    tensor: str
    kind: Kind
    start: int
    stop: int
    was: str | None = None


def in_blocks(tensor: str, kind: Kind, blocks: np.ndarray, block: int, count: int) -> list[Change]:
    """One change for each block that is true in the mask."""
    return [Change(tensor, kind, at * block, min(count, (at + 1) * block)) for at in np.flatnonzero(blocks).tolist()]
