"""A step of the masked optimisers, beside torch's fused ones."""

from collections.abc import Iterator
from typing import Any

import torch

import srdw_fast as sf
from bench.clock import Call
from bench.kernels.cases import Model, in_pieces
from bench.kernels.timing import OURS, Contender, require

_KINDS: dict[str, tuple[Any, dict[str, float]]] = {
    "Adam": (torch.optim.Adam, {"lr": 0.01}),
    "SGD": (torch.optim.SGD, {"lr": 0.01, "momentum": 0.9}),
}


def masked_step(kind: str, density: float, model: Model) -> Iterator[Contender]:
    params, (theirs, settings) = [tensor.detach() for tensor in model.tensors], _KINDS[kind]
    draws = torch.rand(max(model.sizes) + len(params), device=model.device) < density
    masks = [draws[at:][: param.numel()].view(param.shape) for at, param in enumerate(params)]
    gradients = [original + 0.01 for original in model.originals]
    for param, gradient in zip(params, gradients, strict=True):
        param.grad = gradient

    def ours() -> Call:
        return getattr(sf.ops, f"Masked{kind}")(params, masks, **settings).step

    def fused() -> Call:
        optimiser = theirs(params, **settings, fused=True)
        if density == 1:
            return optimiser.step
        factors = [mask.to(model.dtype) for mask in masks]

        def step() -> None:
            torch._foreach_mul_(gradients, factors)
            optimiser.step()

        return step

    ours()()
    for param, original, mask in in_pieces(params, model.originals, masks):
        gradient = (original + 0.01).float()
        change = gradient / (gradient.abs() + 1e-8) if kind == "Adam" else gradient  # the first step of each
        error = (original.float() - 0.01 * change * mask - param).abs_()
        allowed = mask * (torch.finfo(model.dtype).eps / 4)
        require((error <= allowed).all(), f"Masked{kind} steps inside its masks, and only there")
    yield Contender(OURS, ours)
    yield Contender(f"fused {kind}" if density == 1 else f"mask + fused {kind}", fused)
