"""MXFP4 as gpt-oss has it: blocks of 32 four-bit floats, each with a power of two. Loading transposes each expert."""

from collections.abc import Mapping

from srdw_fast.checkpoints.quantised import numbers
from srdw_fast.checkpoints.quantised.arranging import lines, restacked
from srdw_fast.checkpoints.quantised.grouped import Codes, Grouped, scale_in
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.views import View


def views_of(name: str, tensors: Mapping[str, Entry]) -> list[View]:
    if not name.endswith(("_blocks", ".blocks")):
        return []
    blocks, scales = tensors[name], tensors[name.removesuffix("blocks") + "scales"]
    if blocks.shape != (*scales.shape, 16) or not blocks.itemsize == scales.itemsize == 1:
        return []
    height, groups = lines(scales.shape)
    codes = Codes(numbers.patterns(blocks, height, -1).__getitem__, 4, numbers.FP4)
    step = scale_in(scales, height, groups, dtype="float8_e8m0fnu")
    view = Grouped(name[: -len("_blocks")], (height, 32 * groups), [blocks, scales], codes, step)
    return [restacked(view, scales.shape, turn=name.endswith("_blocks") and len(scales.shape) > 2)]
