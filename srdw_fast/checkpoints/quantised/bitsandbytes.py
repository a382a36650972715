"""bitsandbytes: NF4 and FP4, with plain or nested scales. Its int8 is among the `scaled` layouts."""

import json
import math
from collections.abc import Mapping

import numpy as np

from srdw_fast.checkpoints.quantised import numbers
from srdw_fast.checkpoints.quantised.grouped import Codes, Grouped, scale_in
from srdw_fast.ops.tensors.entry import Entry, matrix_shape
from srdw_fast.ops.tensors.transfers import to_bytes
from srdw_fast.ops.tensors.views import Scale, View

_MAX_STATE_BYTES = 1024


class FourBits(Grouped):
    """Its blocks run on from one row into the next. Nested scales are 8-bit codes, and offer no `scales`."""

    def __init__(self, name: str, tensors: Mapping[str, Entry], state: Entry) -> None:
        settings = json.loads(numbers.patterns(state, -1).tobytes())
        match settings:
            case {"shape": [*shape], "blocksize": int(size)} if all(type(n) is int and n > 0 for n in (size, *shape)):
                self._size, (height, width) = size, matrix_shape(tuple(shape))
            case _:
                raise ValueError(f"{state.name} names no shape or no block size")
        own = [tensors[name], tensors[f"{name}.absmax"], tensors[f"{name}.quant_map"], state]
        if 2 * own[0].nbytes != height * width or size > height * width:
            raise ValueError(f"{name} does not have the size that it states")
        self._nested = None
        match settings:
            case {"nested_blocksize": int(size), "nested_offset": float(offset)} if 0 < size < 1 << 31:
                own += tensors[f"{name}.nested_absmax"], tensors[f"{name}.nested_quant_map"]
                self._nested = size, np.float32(offset), numbers.floats(own[-2]), numbers.floats(own[-1])
                if own[1].dtype != "uint8" or own[-1].count != 256:
                    raise ValueError(f"{name} has nested scales that are no bytes")
        data = to_bytes(own[0]).reshape(height, -1)
        codes = Codes(data.__getitem__, 4, numbers.floats(own[2]), high_first=True)
        super().__init__(name, shape, own, codes, scale_in(own[1], 1, -1), block=(1, math.gcd(width, self._size)))

    def groups(self, rows: np.ndarray) -> np.ndarray:
        if self.run == self._size:
            return rows[:, None] * (across := self.matrix[1] // self.run) + np.arange(across)
        return (rows[:, None] * self.matrix[1] + np.arange(0, self.matrix[1], self.run)) // self._size

    def coded_scales(self) -> tuple[Scale, np.ndarray] | None:
        if not self._nested or (np.diff(self._nested[3]) < 0).any():
            return None
        size, offset, steps, levels = self._nested
        at = np.arange(0, self._step.patterns.size, self._step.patterns.size // 4096 | 1)
        codes, steps = self._step.patterns[0, at], steps[at // size]
        with np.errstate(all="ignore"):
            return self._step, np.gradient(levels)[codes] * steps / (levels[codes] * steps + offset)

    def _steps(self, rows: np.ndarray) -> np.ndarray:
        groups = self.groups(rows)
        if not self._nested:
            return numbers.values(self._step.patterns[0].take(groups), self._step.dtype)
        size, offset, steps, levels = self._nested
        return levels.take(self._step.patterns[0].take(groups)) * steps.take(groups // size) + offset


def views_of(name: str, tensors: Mapping[str, Entry]) -> list[View]:
    states = (tensors.get(f"{name}.quant_state.bitsandbytes__{kind}") for kind in ("nf4", "fp4"))
    state = next(filter(None, states), None)
    try:
        return [FourBits(name, tensors, state)] if state and state.nbytes <= _MAX_STATE_BYTES else []
    except RecursionError:
        return []
