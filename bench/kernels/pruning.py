"""Pruning half of the weights, beside numpy and torch."""

from collections.abc import Iterator

import numpy as np
import torch
from torch.nn.utils import prune as torch_prune

import srdw_fast as sf
from bench.kernels.cases import Model, in_pieces
from bench.kernels.timing import OURS, Contender, require

AMOUNT = 0.5
# topk takes 8 to 30 bytes a weight, and global_unstructured minutes, so they sit out larger cases.
_TOPK_LIMIT = {"cpu": 1 << 25, "cuda": 1 << 31}
_UNSTRUCTURED_LIMIT = {"cpu": 1 << 25, "cuda": 1 << 30}


def _check(model: Model, scope: str) -> None:
    """Exactly the right count is zero, none of them outranks a kept weight, and the rest is unchanged."""
    masks = sf.ops.prune(model.weights, AMOUNT, scope, return_masks=True) or {}
    own = list(zip(model.tensors, model.originals, masks.values(), strict=True))
    for rivals in [own] if scope == "global" else [[one] for one in own]:
        count, pruned, largest_pruned, least_kept = 0, 0, 0.0, float("inf")
        for tensor, original, kept in in_pieces(*zip(*rivals, strict=True)):
            require(torch.equal(tensor, original * kept), "prune zeroes what its masks say")
            count, pruned = count + len(kept), pruned + len(kept) - int(kept.count_nonzero())
            largest_pruned = max(largest_pruned, float((original - tensor).abs().max()))
            least_kept = min(least_kept, float((original.abs() / kept).nan_to_num(torch.inf).min()))
        require(pruned == round(AMOUNT * count) and largest_pruned <= least_kept, "prune takes the smallest weights")


def prune(model: Model) -> Iterator[Contender]:
    _check(model, "global")
    count = round(AMOUNT * model.count)
    holders: list[torch.nn.Module] = []

    def partition() -> None:
        """On the bit patterns, which order as the magnitudes do and exist for bfloat16 too."""
        integers = getattr(torch, f"int{8 * model.dtype.itemsize}")
        arrays = [tensor.view(-1).view(integers).numpy() for tensor in model.tensors]
        magnitudes, bits = np.concatenate(arrays), torch.iinfo(integers).max
        magnitudes &= bits
        magnitudes.partition(count - 1)
        for array in arrays:
            array *= array & bits > magnitudes[count - 1]

    def topk() -> None:
        joined = model.joined()
        magnitudes = joined.abs()
        model.assign(joined.masked_fill_(magnitudes <= magnitudes.topk(count, largest=False, sorted=False)[0].max(), 0))

    def fresh_holders() -> None:
        holders[:] = [torch.nn.ParameterDict({"weight": original.clone()}) for original in model.originals]

    def unstructured() -> None:
        torch_prune.global_unstructured([(own, "weight") for own in holders], torch_prune.L1Unstructured, amount=AMOUNT)

    yield Contender(OURS, lambda: lambda: sf.ops.prune(model.weights, AMOUNT), model.reset)
    if model.device == "cpu":
        yield Contender("numpy partition", lambda: partition, model.reset)
    if model.count <= _TOPK_LIMIT[model.device]:
        yield Contender("cat + topk", lambda: topk, model.reset)
    if model.count <= _UNSTRUCTURED_LIMIT[model.device]:
        yield Contender("global_unstructured", lambda: unstructured, fresh_holders, warms_up=False)


def prune_per_tensor(model: Model) -> Iterator[Contender]:
    _check(model, "tensor")
    yield Contender(OURS, lambda: lambda: sf.ops.prune(model.weights, AMOUNT, "tensor"), model.reset)
