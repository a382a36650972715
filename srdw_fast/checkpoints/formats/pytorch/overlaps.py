"""Which tensors share elements without being tied."""

from collections.abc import Iterable, Iterator

import numpy as np

from srdw_fast.checkpoints.formats.pytorch.nodes import Tensor

_MAX_PAIRS = 200_000
_MAX_WORK = 1000


def overlapping(tensors: Iterable[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """Each such pair of which one is floating-point, and so may be written. In doubt, a pair counts."""
    unique = {tensor.identity: tensor for tensor in tensors if tensor.count}.values()
    open_, pairs = list[Tensor](), 0
    for tensor in sorted(unique, key=lambda tensor: (id(tensor.storage), tensor.start)):
        open_ = [other for other in open_ if other.storage is tensor.storage and other.stop > tensor.start]
        if (pairs := pairs + len(open_)) > _MAX_PAIRS:
            raise ValueError(f"more than {_MAX_PAIRS:,} pairs of its tensors interleave")
        yield from (
            (other, tensor) for other in open_ if "float" in other.dtype + tensor.dtype and _meet(other, tensor)
        )
        open_.append(tensor)


def repeats_itself(tensor: Tensor) -> bool:
    reach = 0
    for stride, size in sorted(zip(tensor.strides, tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return tensor.count > 0
        reach += (size - 1) * stride
    return False


def _meet(one: Tensor, other: Tensor) -> bool:
    try:
        return np.shares_memory(one.view(), other.view(), _MAX_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
