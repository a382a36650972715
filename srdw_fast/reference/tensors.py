"""Views of a model's tensors and of their bit patterns, for the twins."""

from typing import Any

import torch

from srdw_fast.ops.tensors.table import Span
from srdw_fast.ops.tensors.weights import Weights

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def trainable_tensors(source: Any) -> list[torch.Tensor]:
    """The tensors that digit and pruning operations cover, in order."""
    weights = Weights.of(source)
    chosen = set(weights.trainable)
    return [tensor for tensor, entry in zip(weights.tensors, weights.entries, strict=True) if entry in chosen]


def patterns(tensor: torch.Tensor) -> torch.Tensor:
    """A flat, writable view of a contiguous tensor as signed integers."""
    return tensor.view(-1).view(_INTEGERS[tensor.element_size()])


def magnitudes(span: Span) -> torch.Tensor:
    return patterns(span.entry.memory).long() & (span.entry.format.sign - 1)


def carriers(span: Span) -> torch.Tensor:
    """Which weights are normal and finite on the span's grid."""
    normal = span.entry.format.normal_range(span.grid or span.entry.format)
    return (magnitudes(span) >= normal.start) & (magnitudes(span) < normal.stop)


def spread(seed: int, index: int) -> int:
    """Output number `index` of SplitMix64."""
    z = (seed + (index + 1) * 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31
