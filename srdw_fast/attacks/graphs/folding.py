"""Folds batch norms into the layers before them, as exporters and inference engines do."""

import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from srdw_fast.attacks.graphs.probe import CONVOLUTIONS, Probe
from srdw_fast.attacks.stack import Attack, with_tensors
from srdw_fast.attacks.weights import widened
from srdw_fast.errors import InputError
from srdw_fast.ops.torch_private import is_batch_norm


@dataclass(frozen=True)
class FoldBatchNorm(Attack):
    """Folds each batch norm that alone reads a convolution or a linear layer, and removes it.

    With `keep_layers` the norm stays, as a plain shift, so that the weights still fit their architecture.
    `example` is as for `Permute`.
    """

    keep_layers: bool = False  # whether each folded norm stays, as a plain shift
    example: Any = field(default=None, repr=False)  # an input for the model, as for `Permute`

    def _apply(self, model: nn.Module) -> nn.Module:
        norms = batch_norms(model)
        probe = Probe(model, self.example)
        pairs = dict(_pairs(model, norms, probe))
        if self.keep_layers:  # A norm without weights cannot be made a plain shift.
            pairs = {norm: layer for norm, layer in pairs.items() if norms[norm].affine}
        if not pairs:
            raise InputError("no batch norm can be folded: none is the only reader of a convolution or a linear layer")
        scales, weights = {norm: _scale(norms[norm]) for norm in pairs}, {}
        for norm, layer in pairs.items():
            weight = model.get_submodule(layer).get_parameter("weight").detach()
            weights[f"{layer}.weight"] = (weight * scales[norm].view(-1, *[1] * (weight.ndim - 1))).to(weight.dtype)
        folded = with_tensors(model, weights)
        with torch.no_grad():
            for norm, layer in pairs.items():
                (_make_shift if self.keep_layers else _remove)(folded, norm, folded.get_submodule(layer), scales[norm])
        probe.require_same(folded, "folding")
        if left := [name for name in norms if name not in pairs]:
            warnings.warn(
                f"{len(left)} of {len(norms)} batch norms cannot be folded; the first is {left[0]!r}", stacklevel=3
            )
        return folded


def batch_norms(model: nn.Module) -> dict[str, Any]:
    norms = {name: m for name, m in model.named_modules() if is_batch_norm(m) and m.running_mean is not None}
    if not norms:
        raise InputError("the model has no batch norm with running statistics")
    return norms


def _pairs(model: nn.Module, norms: dict[str, Any], probe: Probe) -> Iterator[tuple[str, str]]:
    """The names of each norm and its layer, where each runs once and nothing else sees what passes between them."""
    reads = Counter(id(tensor) for tensors in (probe.outputs, *(c.inputs for c in probe.calls)) for tensor in tensors)
    makers = {id(tensor): call for call in probe.calls for tensor in call.outputs}
    by_mean = {id(norm.running_mean): name for name, norm in norms.items()}
    layers = {id(m.weight): name for name, m in model.named_modules() if isinstance(m, (*CONVOLUTIONS, nn.Linear))}
    for call in probe.calls:
        mean = call.arguments.get("running_mean")
        if id(mean) not in by_mean or not (maker := makers.get(id(call.inputs[0]))):
            continue
        if maker.name == "convolution":
            weight = maker.inputs[1]
        elif maker.name in ("addmm", "mm") and (turned := makers.get(id(maker.inputs[-1]))) and turned.name == "t":
            weight = turned.inputs[0]
        else:
            continue
        if id(weight) in layers and all(reads[id(tensor)] == 1 for tensor in (mean, weight, call.inputs[0])):
            yield by_mean[id(mean)], layers[id(weight)]


def _scale(norm: Any) -> Tensor:
    return (widened(norm.running_var) + norm.eps).rsqrt() * (norm.weight.detach() if norm.affine else 1)


def _remove(model: nn.Module, name: str, layer: Any, scale: Tensor) -> None:
    norm: Any = model.get_submodule(name)
    shift = ((0 if layer.bias is None else layer.bias) - widened(norm.running_mean)) * scale
    shift += 0 if norm.bias is None else norm.bias
    layer.bias = nn.Parameter(shift.to(layer.weight.dtype), layer.weight.requires_grad)
    inside = list(norm.children())  # timm's norms hold their activation
    model.set_submodule(name, nn.Sequential(*inside) if inside else nn.Identity())


def _make_shift(model: nn.Module, name: str, layer: Any, scale: Tensor) -> None:
    """The statistics stay those of the layer's outputs, so the model can still be trained."""
    norm: Any = model.get_submodule(name)
    if layer.bias is not None:
        layer.bias.mul_(scale)
    norm.running_mean.mul_(scale)
    norm.running_var.mul_(scale.square())
    norm.weight.copy_((widened(norm.running_var) + norm.eps).sqrt())
