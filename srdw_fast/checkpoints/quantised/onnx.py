"""ONNX Runtime's MatMulNBits. It keeps each output's codes in a row, so a linear layer lies as it did in torch."""

from collections.abc import Mapping

from srdw_fast.checkpoints.quantised import numbers
from srdw_fast.checkpoints.quantised.grouped import Codes, Grouped, Rows, scale_in
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.views import View


def views_of(name: str, tensors: Mapping[str, Entry]) -> list[View]:
    entry = tensors[name]
    if not entry.packing or "MatMulNBits" not in entry.packing:
        return []
    settings, (scales, points, order) = entry.packing["MatMulNBits"], entry.packing["inputs"]
    height, width, bits, run = settings["N"], settings["K"], settings.get("bits", 4), settings["block_size"]
    if order or min(height, run) < 1 or not 1 <= bits <= 8:
        return []
    parts = [entry, tensors[scales], *([tensors[points]] if points else [])]
    step = scale_in(parts[1], height, -1)
    zeros: float | Rows = 1 << bits - 1
    if points:
        stored, dtype, groups = numbers.patterns(parts[2], height, -1), parts[2].dtype, step.patterns.shape[1]
        zeros = lambda rows: (  # noqa: E731
            numbers.unpacked(stored[rows], bits, groups) if dtype == "uint8" else numbers.values(stored[rows], dtype)
        )
    codes = Codes(numbers.patterns(entry, height, -1).__getitem__, bits)
    return [Grouped(entry.packing["layer"] or name, (height, width), parts, codes, step, zeros=zeros, block=(1, run))]
