"""The floating-point formats that can carry marks, as bit patterns. Mirrors csrc/core/formats.h."""

from dataclasses import dataclass

import numpy as np

BYTES = 4  # the kernels' code for every other dtype


@dataclass(frozen=True)
class Format:
    """Also serves as a *grid*: the format whose values a tensor of a finer format really holds."""

    name: str
    code: int
    itemsize: int
    mantissa: int
    bias: int

    @property
    def sign(self) -> int:
        return 1 << (8 * self.itemsize - 1)

    def normal_range(self, grid: "Format") -> range:
        """The magnitudes, as patterns of this format, that are normal and finite on the grid too."""
        reach = min(self.bias, grid.bias)
        return range((self.bias - reach + 1) << self.mantissa, (self.bias + reach + 1) << self.mantissa)

    def carries(self, patterns: np.ndarray, grid: "Format") -> np.ndarray:
        normal, magnitudes = self.normal_range(grid), patterns & np.uint64(self.sign - 1)
        return (magnitudes >= normal.start) & (magnitudes < normal.stop)

    def grids(self) -> list["Format"]:
        """The grids that a tensor of this format may lie on, coarsest first."""
        return list(FORMATS.values())[: self.code + 1]

    def convert(self, patterns: np.ndarray, to: "Format") -> np.ndarray:
        """The uint64 patterns of the same values in another format. Each must be normal and exact in both."""
        exponents = (patterns & np.uint64(self.sign - 1)) >> np.uint64(self.mantissa)
        exponents = (exponents + np.uint64(to.bias) - np.uint64(self.bias)) << np.uint64(to.mantissa)
        mantissas = patterns << np.uint64(64 - self.mantissa) >> np.uint64(64 - to.mantissa)
        return np.where(patterns & np.uint64(self.sign), np.uint64(to.sign), np.uint64(0)) | exponents | mantissas


FORMATS = {
    format.name: format
    for format in (
        Format("bfloat16", 0, 2, 7, 127),
        Format("float16", 1, 2, 10, 15),
        Format("float32", 2, 4, 23, 127),
        Format("float64", 3, 8, 52, 1023),
    )
}
