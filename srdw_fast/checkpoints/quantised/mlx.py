"""MLX: streams of codes in 32-bit words, with a scale and a bias for each group, or in a microscaling format."""

from collections.abc import Mapping

import numpy as np

from srdw_fast.checkpoints.quantised import numbers
from srdw_fast.checkpoints.quantised.arranging import lines, restacked
from srdw_fast.checkpoints.quantised.grouped import Codes, Grouped, scale_in
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.views import Scale, View

_GROUPS, _BITS, _SAMPLE = (32, 64, 128), (2, 3, 4, 5, 6, 8), 4096
# By the bits that share a scale: nvfp4, mxfp4 and mxfp8.
_MICROSCALING = {
    64: (4, numbers.FP4, "float8_e4m3fn"),
    128: (4, numbers.FP4, "float8_e8m0fnu"),
    256: (8, numbers.BYTE_VALUES["float8_e4m3fn"], "float8_e8m0fnu"),
}


def views_of(name: str, tensors: Mapping[str, Entry]) -> list[View]:
    entry, stem = tensors[name], name.removesuffix("weight")
    if entry.dtype != "uint32":
        return []
    parts, (height, words) = [entry, tensors[f"{stem}scales"]], lines(entry.shape)
    if not parts[1].count:
        return []
    shared = 32 * entry.count // parts[1].count
    if (biases := tensors.get(f"{stem}biases")) and biases.shape == parts[1].shape:
        parts.append(biases)
        step, bias = scale_in(parts[1], height, -1), scale_in(biases, height, -1)
        bits, levels = _width(step, bias, shared), None
    else:
        bits, levels, dtype = _MICROSCALING[shared]
        step, bias = scale_in(parts[1], height, -1, dtype=dtype if parts[1].itemsize == 1 else None), None
    codes = Codes(numbers.patterns(entry, height, words).__getitem__, bits, levels)
    return [restacked(Grouped(name, (height, 32 * words // bits), parts, codes, step, bias=bias), entry.shape)]


def _width(step: Scale, bias: Scale, shared: int) -> int:
    """Shapes cannot tell 4 bits in groups of 64 from 8 in groups of 32. But zero lies about halfway up the codes."""
    rows = slice(None, None, max(step.patterns.size // _SAMPLE, 1))
    steps, biases = (numbers.values(scale.patterns[rows], scale.dtype) for scale in (step, bias))
    with np.errstate(all="ignore"):
        middle = np.log2(np.median(np.abs(np.nan_to_num(biases / steps, nan=1))) + 0.5)
    return min((bits for bits in _BITS if shared / bits in _GROUPS), key=lambda bits: abs(bits - 1 - middle))
