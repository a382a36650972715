"""GPTQ: each output's codes are packed down a column, and `g_idx` gives each input's group in activation order."""

from collections.abc import Mapping

import numpy as np

from srdw_fast.checkpoints.quantised import numbers
from srdw_fast.checkpoints.quantised.grouped import Codes, Grouped, scale_in, turned
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.views import View

_SAMPLE = 64  # outputs


def views_of(name: str, tensors: Mapping[str, Entry]) -> list[View]:
    if (stem := name.removesuffix("qweight")) == name:
        return []
    parts = [tensors[name], tensors[f"{stem}qzeros"], tensors[f"{stem}scales"]]
    (words, outputs), (groups, packed) = parts[0].shape, parts[1].shape
    bits = 32 * packed // outputs
    if parts[2].shape != (groups, outputs) or not 2 <= bits <= 8 or {parts[0].dtype, parts[1].dtype} != {"int32"}:
        return []
    inputs, data, owners = 32 * words // bits, numbers.patterns(parts[0]), None
    if order := tensors.get(f"{stem}g_idx"):
        parts.append(order)
        owners = numbers.patterns(order, -1).astype(np.int32)
        inputs = min(inputs, len(owners))
        if groups and np.array_equal(owners, np.arange(inputs) // max(inputs // groups, 1)):
            owners = None
    codes, stored = Codes(lambda rows: data.take(rows, 1).T, bits), numbers.patterns(parts[1])

    def zeros(rows: np.ndarray, less: int = 0) -> np.ndarray:
        return (numbers.unpacked(stored, bits, rows).T + np.uint8(less)) & (1 << bits) - 1

    # The usual format stores each zero point less one. The second stores it as it is, which then centres the weights.
    sample = np.arange(min(outputs, _SAMPLE))
    if not min(inputs, groups):
        return []
    some = numbers.unpacked(codes.rows(sample), bits, inputs)
    less = int(some.mean() - zeros(sample).mean() + 3 * some.std() / some.size**0.5 > 0.5)
    step = turned(scale_in(parts[2]))
    shape = outputs, inputs
    return [Grouped(f"{stem}weight", shape, parts, codes, step, zeros=lambda rows: zeros(rows, less), owners=owners)]
