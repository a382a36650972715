"""The layout that most schemes share: a matrix of codes, and a scale for each rectangle of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from srdw_fast.checkpoints.quantised import numbers
from srdw_fast.ops.dequantising import dequantise_groups
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.formats import FORMATS
from srdw_fast.ops.tensors.views import Scale, View

Rows = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True, eq=False)
class Codes:
    rows: Rows  # gives those rows as streams of bits, in any unsigned dtype
    bits: int
    levels: np.ndarray | None = None  # what each code stands for, if not for itself
    high_first: bool = False  # the order within a byte

    def table(self) -> np.ndarray:
        """What each byte stands for. Codes of an odd width get a byte each before they are looked up."""
        levels = np.arange(1 << self.bits, dtype=np.float32) if self.levels is None else self.levels
        if not 1 <= self.bits <= 8 or len(levels) != 1 << self.bits:
            raise ValueError(f"{len(levels)} levels do not go with {self.bits} bits")
        shifts = np.arange(0, 8, self.bits) if self.bits in (2, 4) else np.zeros(1, int)
        return levels[np.arange(256)[:, None] >> shifts[:: -1 if self.high_first else 1] & len(levels) - 1]


def scale_in(entry: Entry, *shape: int, dtype: str | None = None) -> Scale:
    return Scale(entry, dtype or entry.dtype, numbers.patterns(entry, *shape))


def turned(scale: Scale) -> Scale:
    return Scale(scale.entry, scale.dtype, scale.patterns.T)


class Grouped(View):
    """weight = (level - zero) x step x factor + bias, with a step, a zero and a bias for each group.

    The step's rows and columns divide the matrix evenly, unless `block` gives a group's height and width, or `owners`
    gives each column's group. `zeros` is a number, or gives them for rows of the step.
    """

    def __init__(
        self,
        name: str,
        shape: Sequence[int],
        parts: Sequence[Entry],
        codes: Codes,
        step: Scale,
        *,
        zeros: float | Rows = 0,
        bias: Scale | None = None,
        factor: float = 1,
        block: tuple[int, int] | None = None,
        owners: np.ndarray | None = None,
    ) -> None:
        super().__init__(name, shape, parts)
        if step.patterns.ndim != 2 or not step.patterns.size or min(self.matrix) < 2:
            raise ValueError(f"{name} has no weights or no scales")
        if self.matrix[0] * self.matrix[1] > 8 * parts[0].nbytes:
            raise ValueError(f"{name} claims more weights than it has bits")
        if bias and bias.patterns.shape != step.patterns.shape:
            raise ValueError(f"{name} has not one bias for each scale")
        self._codes, self._table, self._step, self._bias = codes, codes.table(), step, bias
        self._zeros, self._factor, self._owners = zeros, np.float32(factor), owners
        self._height, self.run = block or self._block()
        if owners is not None:
            self.run = 1
        if all(scale.dtype in FORMATS for scale in (step, bias) if scale):
            self.scales = (step, bias) if bias else (step,)
        self._check()

    def dequantise(self, rows: np.ndarray) -> np.ndarray:
        columns, codes = self.matrix[1], np.ascontiguousarray(self._codes.rows(rows)).view(np.uint8)
        if self._codes.bits not in (2, 4, 8):
            codes = numbers.unpacked(codes, self._codes.bits, columns)
        steps = self._steps(rows)
        offsets = steps * -np.float32(self._zeros(rows // self._height) if callable(self._zeros) else self._zeros)
        if self._bias:
            offsets += numbers.values(self._bias.patterns[rows // self._height], self._bias.dtype)
        codes = codes[:, : -(-columns // self._table.shape[1])]
        run = self.run if self._owners is None else self._owners
        return dequantise_groups(codes, self._table, steps, offsets, columns, run)

    def groups(self, rows: np.ndarray) -> np.ndarray:
        across = self._step.patterns.shape[1]
        return (rows // self._height * across)[:, None] + (np.arange(across) if self._owners is None else self._owners)

    def _steps(self, rows: np.ndarray) -> np.ndarray:
        return numbers.values(self._step.patterns[rows // self._height], self._step.dtype) * self._factor

    def _block(self) -> tuple[int, int]:
        """A side that its groups do not divide has groups of a power of two, and a shorter last one."""
        height, width = (
            1 << (length // count).bit_length() if length % count else length // count
            for length, count in zip(self.matrix, self._step.patterns.shape, strict=True)
        )
        return height, width

    def _check(self) -> None:
        """If the last row can be read, so can all."""
        try:
            with np.errstate(all="ignore"):
                self.dequantise(np.array([self.matrix[0] - 1]))
        except IndexError:
            raise ValueError(f"{self.name} has too few codes or scales") from None
