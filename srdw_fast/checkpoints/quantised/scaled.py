"""Float8 and int8 weights beside their scales, for the whole tensor, each row, or each block.

That is the layout of transformers' fp8, compressed-tensors' 8-bit formats, ModelOpt and bitsandbytes' int8.
"""

from collections.abc import Mapping, Sequence

from srdw_fast.checkpoints.quantised import numbers
from srdw_fast.checkpoints.quantised.arranging import lines, restacked
from srdw_fast.checkpoints.quantised.grouped import Codes, Grouped, Rows, scale_in
from srdw_fast.ops.tensors.entry import Entry, matrix_shape
from srdw_fast.ops.tensors.views import View

_BLOCK = 128  # the usual side of a block, which need not divide the matrix


def views_of(name: str, tensors: Mapping[str, Entry]) -> list[View]:
    entry, stem = tensors[name], name.removesuffix("weight")
    if entry.dtype not in numbers.BYTE_VALUES or len(entry.shape) < 2:
        return []
    if entry.dtype == "int8" and (scale := tensors.get(f"{stem}SCB")):
        return [view_of(name, entry, scale, factor=1 / 127)]
    names = (f"{name}_scale_inv", f"{name}_scale", f"{stem}scale_weight", f"{stem}scale")
    if not (scale := next(filter(None, map(tensors.get, names)), None)):
        return []
    if entry.dtype != "uint8":
        return [view_of(name, entry, scale, tensors.get(f"{name}_zero_point"))]
    overall, (height, width) = tensors[f"{name}_scale_2"], entry.shape  # ModelOpt's NVFP4
    codes, (factor,) = Codes(numbers.patterns(entry).__getitem__, 4, numbers.FP4), numbers.floats(overall)
    return [Grouped(name, (height, 2 * width), [entry, scale, overall], codes, scale_in(scale), factor=factor)]


def view_of(
    name: str, entry: Entry, scale: Entry, zero: Entry | None = None, factor: float = 1, parts: Sequence[Entry] = ()
) -> View:
    """One code to a byte. The scale has the tensor's dimensions, or is a single number or one for each row."""
    stacked = len(entry.shape) == len(scale.shape) == 3 and scale.count > entry.shape[0]
    height, width = lines(entry.shape) if stacked else matrix_shape(entry.shape)
    grid = (-1, scale.shape[-1] if stacked or len(scale.shape) == 2 else 1)
    step = scale_in(scale, *grid, dtype="float8_e8m0fnu" if scale.dtype == "uint8" else None)
    zeros: float | Rows = 0
    if zero and zero.count == 1:
        zeros = float(numbers.floats(zero)[0])
    elif zero and zero.count:
        stored = numbers.patterns(zero, *step.patterns.shape)
        zeros = lambda rows: numbers.values(stored[rows], zero.dtype)  # noqa: E731
    blocks = (-(-height // _BLOCK), -(-width // _BLOCK))
    block = (_BLOCK, _BLOCK) if step.patterns.shape == blocks else None
    codes = Codes(numbers.patterns(entry, height, width).__getitem__, 8, numbers.BYTE_VALUES[entry.dtype])
    parts = parts or [entry, scale, *filter(None, [zero])]
    shape = (height, width) if stacked else entry.shape
    view = Grouped(name, shape, parts, codes, step, zeros=zeros, factor=factor, block=block)
    return restacked(view, entry.shape) if stacked else view
