"""The packed layouts of compressed-tensors: integers in 32-bit words, and NVFP4 or MXFP4 in bytes."""

from collections.abc import Mapping

import numpy as np

from srdw_fast.checkpoints.quantised import numbers
from srdw_fast.checkpoints.quantised.grouped import Codes, Grouped, Rows, scale_in
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.views import View


def views_of(name: str, tensors: Mapping[str, Entry]) -> list[View]:
    if (stem := name.removesuffix("_packed")) == name:
        return []
    suffixes = ("packed", "scale", "shape", "zero_point", "g_idx", "global_scale")
    own = {suffix: entry for suffix in suffixes if (entry := tensors.get(f"{stem}_{suffix}"))}
    (height, packed), data, parts = own["packed"].shape, numbers.patterns(own["packed"]), list(own.values())
    if own["packed"].itemsize == 1:
        step = scale_in(own["scale"], dtype="float8_e8m0fnu" if own["scale"].dtype == "uint8" else None)
        (divisor,) = numbers.floats(own["global_scale"]).tolist() if "global_scale" in own else (1,)
        codes = Codes(data.__getitem__, 4, numbers.FP4)
        return [Grouped(stem, (height, 2 * packed), parts, codes, step, factor=1 / (divisor or 1))]
    rows, width = numbers.patterns(own["shape"], 2).tolist()
    if rows != height or own["packed"].dtype != "int32" or not 1 <= (bits := 32 * packed // max(width, 1)) <= 8:
        return []
    zeros: float | Rows = 1 << bits - 1
    if (point := own.get("zero_point")) and point.dtype == "int32":  # packed down the columns
        stored = numbers.patterns(point, -(-height * bits // 32), -1)
        zeros = lambda rows: numbers.unpacked(stored.T, bits, rows).T  # noqa: E731
    elif point:
        plain = numbers.patterns(point)
        zeros = lambda rows: numbers.values(plain[rows], point.dtype) + (1 << bits - 1)  # noqa: E731
    owners = numbers.patterns(own["g_idx"], -1).astype(np.int32) if "g_idx" in own else None
    owners = None if owners is None or (owners < 0).any() else owners
    step = scale_in(own["scale"], height if own["scale"].count > 1 else 1, -1)
    return [Grouped(stem, (height, width), parts, Codes(data.__getitem__, bits), step, zeros=zeros, owners=owners)]
