"""Twin of the kernel that bins a gradient."""

import torch
from torch import Tensor

from srdw_fast.ops.fingerprint import BINS
from srdw_fast.ops.gradients import TERM_LIMIT
from srdw_fast.ops.tensors.table import Span
from srdw_fast.reference.fingerprint import pattern


def bin_gradient(span: Span, gradient: Tensor, scale: Tensor) -> Tensor:
    signs, bins, _ = pattern(span)
    powers = (span.entry.memory.view(span.entry.matrix).float().view(torch.int32) & -(1 << 23)).view(torch.float32)
    terms = powers * gradient.view_as(powers) * scale
    terms = torch.where(terms.abs() < TERM_LIMIT, terms, 0).long()
    return bins.new_zeros(BINS).index_add_(0, bins.flatten(), (signs * terms).flatten())
