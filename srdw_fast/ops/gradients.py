"""A matrix's gradient, summed into the fingerprint's bins."""

import torch
from torch import Tensor

from srdw_fast import _native
from srdw_fast.errors import InputError
from srdw_fast.ops.fingerprint import BINS
from srdw_fast.ops.tensors.table import Span, Table

TERM_LIMIT = 2.0**24


def bin_gradient(span: Span, gradient: Tensor, scale: Tensor, table: Table | None = None) -> Tensor:
    """Each bin's signed sum of a weight's power of two x its gradient x the scale.

    Terms are cut to whole numbers, and count as 0 from `TERM_LIMIT` up. The sums stay on the matrix's device.
    With the span's `table` of rows, nothing is uploaded.
    """
    device, given = span.entry.memory.device, (gradient, scale)
    for tensor, count in zip(given, (span.entry.count, 1), strict=True):
        if (tensor.numel(), tensor.device) != (count, device):
            raise InputError(f"expected {count:,} values on {device}, not {tensor.numel():,} on {tensor.device}")
    sums, floats = gradient.new_zeros(BINS, dtype=torch.int64), [one.float().contiguous() for one in given]
    for segment in (table or Table([span], rows=True)).segments:
        segment.run(_native.bin_gradient, *floats, sums)
    return sums
