"""AWQ's usual (GEMM) layout: each word holds one input's codes for eight outputs, with the even ones first."""

from collections.abc import Mapping

import numpy as np

from srdw_fast.checkpoints.quantised import numbers
from srdw_fast.checkpoints.quantised.grouped import Codes, Grouped, Rows, scale_in, turned
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.views import View


def views_of(name: str, tensors: Mapping[str, Entry]) -> list[View]:
    if (stem := name.removesuffix("qweight")) == name:
        return []
    parts = [tensors[name], tensors[f"{stem}qzeros"], tensors[f"{stem}scales"]]
    (inputs, words), (groups, outputs) = parts[0].shape, parts[2].shape
    if outputs != 8 * words or parts[1].shape != (groups, words) or {parts[0].dtype, parts[1].dtype} != {"int32"}:
        return []
    codes, step = Codes(_outputs(parts[0]), 8), turned(scale_in(parts[2]))
    return [Grouped(f"{stem}weight", (outputs, inputs), parts, codes, step, zeros=_outputs(parts[1]))]


def _outputs(entry: Entry) -> Rows:
    data = numbers.patterns(entry)

    def read(rows: np.ndarray) -> np.ndarray:
        words, places = np.unique(rows // 8, return_inverse=True)
        shifts = (rows % 2 * 16 + rows % 8 // 2 * 4).astype(np.uint32)
        return (np.ascontiguousarray(data.take(words, 1).T)[places] >> shifts[:, None]).astype(np.uint8) & 15

    return read
