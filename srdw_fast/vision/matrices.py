"""The weights that pruning, quantisation and noise act on, in an attack and in its rehearsal."""

from typing import Any

from torch import Tensor

from srdw_fast.errors import InputError
from srdw_fast.ops import Weights
from srdw_fast.ops.tensors.formats import FORMATS


def matrices_of(model: Any) -> dict[str, Tensor]:
    """The floating-point tensors of two or more dimensions, less a module's buffers. Tied ones stand once."""
    weights = Weights(model)
    names = {entry.name for entry in weights.trainable if entry.count and len(entry.shape) > 1}
    if not names:
        raise InputError(f"the model has no matrix of {', '.join(FORMATS)}")
    return {e.name: tensor for e, tensor in zip(weights.entries, weights.tensors, strict=True) if e.name in names}
