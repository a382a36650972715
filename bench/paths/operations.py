"""The operations and optimisers, on a model's floating-point tensors."""

from collections.abc import Iterator
from functools import partial

import torch

import srdw_fast as sf
from bench.paths.path import Path
from bench.protection.subjects import State


def paths(original: State) -> Iterator[Path]:
    originals = [tensor for tensor in original.values() if tensor.is_floating_point()]
    tensors = [tensor.clone() for tensor in originals]
    weights, reset = sf.Weights(tensors), partial(torch._foreach_copy_, tensors, originals)
    rewrite = {"read": 1, "copy": 1}
    yield Path("Weights", partial(sf.Weights, tensors), {"walk": 1})
    yield Path("hash_blocks", partial(sf.ops.hash_blocks, weights), {"hash": 1})
    yield Path("extract_digits", partial(sf.ops.extract_digits, weights), {"copy": 1})
    yield Path("prune", partial(sf.ops.prune, weights, 0.5), rewrite, reset)
    yield Path("prune, each tensor", partial(sf.ops.prune, weights, 0.5, "tensor"), rewrite, reset)
    torch._foreach_clamp_max_(tensors, 0.01)  # so that every dtype holds a digit
    torch._foreach_clamp_min_(tensors, -0.01)
    yield Path("embed_digits", partial(sf.ops.embed_digits, weights, "0110", 3, repeat=True), rewrite)

    for tensor, gradient in zip(tensors, originals, strict=True):
        tensor.grad = gradient
    draws = torch.rand(max(tensor.numel() for tensor in tensors), generator=torch.Generator().manual_seed(0)) < 0.0005
    masks = [draws[: tensor.numel()].view(tensor.shape) for tensor in tensors]
    for kind in (sf.MaskedAdam, sf.MaskedSGD):
        optimiser = kind(tensors, masks, lr=0.001)
        optimiser.step()
        yield Path(f"{kind.__name__}, 0.05%", optimiser.step, {"read": 1, "walk": 1})
