"""torchao's tensors, and torch's own quantised ones: codes, a scale and perhaps a zero point, inside one tensor.

Flattened into safetensors, `X.weight` becomes `X._weight_qdata` and its like. Elsewhere the container finds the inner
tensors, and gives them as the entry's packing.
"""

import re
from collections.abc import Mapping

import numpy as np

from srdw_fast.checkpoints.quantised import numbers, scaled
from srdw_fast.checkpoints.quantised.grouped import Codes, Grouped, scale_in, turned
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.views import View

_FLATTENED = re.compile(r"(.*\.|)_([^.]+)_qdata")
_SIGNED = np.roll(np.arange(-8, 8, dtype=np.float32), 8)


def views_of(name: str, tensors: Mapping[str, Entry]) -> list[View]:
    entry = tensors[name]
    if entry.packing and "inner" in entry.packing:
        inner, shape = entry.packing["inner"], entry.packing["shape"]
        parts = [entry, *(tensors[name + suffix] for suffix in entry.packing["others"])]
        name = re.sub(r"_packed_params\._packed_params\.0$", "weight", name)
    elif found := _FLATTENED.fullmatch(name):
        stem, name, shape = name.removesuffix("qdata"), f"{found[1]}{found[2]}", entry.shape
        inner = {own: tensors[stem + own] for own in ("qdata", "scale", "zero_point") if stem + own in tensors}
        parts = list(inner.values())
        if entry.dtype == "uint8":  # several codes to a byte
            return []
    else:
        return []
    codes = inner.get("qdata") or inner.get("int_data") or inner["float8_data"]
    scale, zero = inner["scale"], inner.get("zero_point")
    if zero and zero.is_float and codes.itemsize == 1 and scale.shape[1:] == codes.shape[:1]:  # an Int4Tensor
        height, width = codes.shape
        pairs = Codes(numbers.patterns(codes).__getitem__, 4, _SIGNED)
        step, bias = turned(scale_in(scale)), turned(scale_in(zero))
        return [Grouped(name, (height, 2 * width), parts, pairs, step, bias=bias)]
    if codes.shape != shape or len(codes.shape) < 2 or scale.itemsize == 1:  # such scales may be swizzled
        return []
    return [scaled.view_of(name, codes, scale, zero, parts=parts)]
