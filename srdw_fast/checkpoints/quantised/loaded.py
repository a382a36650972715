"""A loaded model whose state dict holds more than plain tensors: torch's quantised ones, or torchao's."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from srdw_fast.ops.tensors.torch_tensors import named_tensors
from srdw_fast.ops.tensors.weights import Weights


def taken_apart(model: Any) -> Weights | None:
    """Each quantised tensor as the plain ones inside it, if the model has any."""
    tensors, wholes = dict[str, Any](), dict[str, tuple[tuple[int, ...], list[str]]]()
    for name, value in _items(model):
        if inner := _inside(value):
            tensors |= {f"{name}.{own}" if at else name: inner[own] for at, own in enumerate(inner)}
            wholes[name] = tuple(value.shape), list(inner)
        else:
            tensors[name] = value
    if not wholes:
        return None
    weights = Weights(tensors)
    entries = {name: entry for entry in weights.entries for name in entry.names}
    for name, (shape, (first, *others)) in wholes.items():
        parts = {first: entries[name]} | {own: entries[f"{name}.{own}"] for own in others}
        entries[name].packing = {"inner": parts, "shape": shape, "others": [f".{own}" for own in others]}
    return weights


def _items(model: Any) -> Iterator[tuple[str, Any]]:
    """A quantised linear layer keeps its dtype in the state dict, and its weight and bias as a pair."""
    for name, value in named_tensors(model):
        if name.endswith("_packed_params") and isinstance(value, tuple):
            yield from ((f"{name}.{at}", item) for at, item in enumerate(value) if item is not None)
        elif not isinstance(value, torch.dtype) and not (value is None and name.endswith("bias")):
            yield name, value


def _inside(value: Any) -> dict[str, Tensor]:
    if isinstance(value, Tensor) and value.is_quantized:
        if value.qscheme() == torch.per_tensor_affine:
            scale, zero = torch.tensor(value.q_scale()), torch.tensor(value.q_zero_point())
        else:
            shape = [-1 if axis == value.q_per_channel_axis() else 1 for axis in range(value.ndim)]
            scale, zero = value.q_per_channel_scales().view(shape), value.q_per_channel_zero_points().view(shape)
        return {"qdata": value.int_repr(), "scale": scale, "zero_point": zero}
    if not type(value).__module__.startswith("torchao.") or not hasattr(value, "__tensor_flatten__"):
        return {}
    found: dict[str, Tensor] = {}
    for name in value.__tensor_flatten__()[0]:
        found |= _inside(own := getattr(value, name)) or {name: own}
    return found
