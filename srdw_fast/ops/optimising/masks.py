"""Pairs an optimiser's parameters with their masks, and checks both."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from srdw_fast.errors import InputError
from srdw_fast.ops.tensors.formats import FORMATS
from srdw_fast.ops.tensors.torch_tensors import device_of


def groups_with_masks(params: Any, masks: Any) -> list[dict[str, Any]]:
    """Parameter groups, each with a list under "masks". A group that brings its own masks keeps them."""
    if isinstance(params, torch.Tensor | set):
        raise InputError(f"params must be a module, or a sequence of tensors or groups, not a {type(params).__name__}")
    items: list[Any] = list(params.named_parameters() if isinstance(params, torch.nn.Module) else params)
    if not items:
        raise InputError("the optimiser got no parameters")
    groups: list[dict[str, Any]] = (
        [dict(group) for group in items] if isinstance(items[0], dict) else [{"params": items}]
    )
    source = masks if isinstance(masks, Mapping) else iter(_listed(masks))
    first = 0
    for group in groups:
        group["params"] = _listed(group["params"])
        if "masks" not in group:
            group["masks"] = source if isinstance(source, Mapping) else [next(source, None) for _ in group["params"]]
        group["masks"] = checked_masks(group["params"], group["masks"], first)
        first += len(group["params"])
    if not isinstance(source, Mapping) and (surplus := len(list(source))):
        raise InputError(f"there are {surplus} more masks than parameters")
    return groups


def checked_masks(params: list[Any], masks: Any, first: int) -> list[torch.Tensor]:
    """The mask of each tensor or (name, tensor). Unnamed tensors are numbered from `first`."""
    named = [item if isinstance(item, tuple) else (str(at), item) for at, item in enumerate(params, first)]
    for name, param in named:
        check_parameter(name, param)
    if isinstance(masks, Mapping):
        masks = [masks.get(name, masks.get(param)) for name, param in named]
    masks = _listed(masks)
    if len(masks) > len(named):
        raise InputError(f"there are {len(masks) - len(named)} more masks than parameters")
    for (name, param), mask in zip(named, masks + [None] * (len(named) - len(masks)), strict=True):
        if mask is None:
            raise InputError(
                f"tensor {name!r} has no mask: give one for each parameter, by order, tensor or name "
                "(names need the module or its named_parameters())"
            )
        device_of(f"mask of {name}", mask)
        if (mask.dtype, mask.shape, mask.device) != (torch.bool, param.shape, param.device):
            raise InputError(
                f"the mask of tensor {name!r} must be torch.bool {tuple(param.shape)} on {param.device}, "
                f"not {mask.dtype} {tuple(mask.shape)} on {mask.device}"
            )
    return masks


def check_parameter(name: str, param: Any) -> None:
    device_of(name, param)
    if str(param.dtype).removeprefix("torch.") not in FORMATS:
        raise InputError(f"tensor {name!r} is {param.dtype}: a parameter must be one of {', '.join(FORMATS)}")


def _listed(items: Any) -> list[Any]:
    if isinstance(items, torch.Tensor):
        return [items]
    if items is not None and (isinstance(items, set) or not isinstance(items, Iterable)):
        raise InputError(f"expected tensors in a fixed order, not a {type(items).__name__}")
    return [] if items is None else list(items)
