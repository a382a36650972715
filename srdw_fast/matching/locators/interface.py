"""What a locator is given, and the two kinds of thing that it may find."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.stored.plan import Slot
from srdw_fast.stored.sketch import Known

Matrix = Entry | np.ndarray  # as it lies in a model, or rebuilt


@dataclass(frozen=True)
class Arrangement:
    """A guess at the slots of the suspect's own matrices. Each is read on its own, and so counts as a try."""

    words: str  # for a report
    slots: dict[int, Slot]


@dataclass(frozen=True)
class Located:
    """One of the original's matrices. All that the locators find are read together, as one try."""

    number: int
    values: Matrix  # the suspect's, as the original lay
    own: Matrix | None  # the same places of the original, if that is at hand
    share: float  # of it that was found
    sources: tuple[tuple[str, str], ...]  # each of the suspect's tensors that holds some of it, and how


@dataclass(frozen=True)
class Search:
    """The suspect, and what is known of the marked model. It never holds the key, or anything read with it."""

    entries: Sequence[Entry]  # in natural order
    large: Sequence[Entry] = ()  # those that could bear a mark
    ranked: Sequence[Arrangement] = ()  # the ways in which marking may have placed them
    renamable: Mapping[int, Slot] = field(default_factory=dict)  # the slots that `ranks` corrects
    ranks: Mapping[str, int] | None = None  # each name's rank when it was marked, from the seal's directory
    wanted: Mapping[int, Known] = field(default_factory=dict)  # the original's matrices that are still missing
    original: Sequence[Entry] | None = None  # in natural order
    trusted: bool = True  # whether the original's values may stand in for what the suspect has dropped
    claimed: Collection[str] = ()  # the suspect's tensors in which earlier locators found something

    @property
    def unclaimed(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.name not in self.claimed]


Locator = Callable[[Search], Iterable[Arrangement | Located]]
