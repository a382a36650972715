"""What a mark's reader is given, and what it gives back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from srdw_fast.keys import Key
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.protection.recognition import Recognition, Reference
from srdw_fast.protection.report import Evidence


@dataclass(frozen=True)
class Case:
    """One part of a suspect, and all that is known about it."""

    entries: Sequence[Entry]  # in natural order
    key: Key
    references: Sequence[Reference]  # from a receipt or the original; none for an intact copy
    seal: Evidence  # the seal is checked first, since its directory helps to find matrices
    recognition: Recognition
    base: Sequence[Entry] | None = None  # the public model of which the original is a fine-tune, in natural order
    scales: bool = True  # whether to seek the scale pattern, which costs a pass of its own


@dataclass(frozen=True)
class Found:
    log10_p: float  # corrected for all that this reader tried
    detail: str
    held: bytes | None = None  # the message's summary, if the mark convinces and holds one
    sums: np.ndarray | None = None  # laid out like the fingerprint's bins; `trace` tests them for licensees' codes


@dataclass(frozen=True)
class Reader:
    mark: str
    version: int  # of the mark's format
    read: Callable[[Case], Found | None]  # None if the case holds nothing by which this mark could be read
    fallback: bool = False  # it is passed over once an earlier reader has the message
