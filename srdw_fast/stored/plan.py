"""The fingerprint's plan, as the record holds it."""

from dataclasses import dataclass

import numpy as np

from srdw_fast.ops.tensors.entry import Entry

Places = dict[int, np.ndarray]  # increasing flat indices, by tensor


@dataclass(frozen=True)
class Slot:
    """A matrix's place in the pattern."""

    rank: int  # among the matrices of its shape
    weight: int
    mask: Entry | None = None  # the matrix is read through it

    @property
    def unmasked(self) -> "Slot":
        return Slot(self.rank, self.weight) if self.mask else self


@dataclass(frozen=True)
class Layer:
    """One pattern's steps, and the matrices that take them."""

    steps: np.ndarray
    slots: dict[int, Slot]


@dataclass(frozen=True)
class Plan:
    """All that is needed to apply the fingerprint and to undo it."""

    steps: np.ndarray
    slots: dict[int, Slot]
    grids: dict[int, str]
    spared: Places  # weights that must not move
    has_message: bool
    change: float  # the RMS relative change of the largest matrices
    payload: tuple[Layer, ...] = ()

    @property
    def layers(self) -> tuple[Layer, ...]:
        return Layer(self.steps, self.slots), *self.payload
