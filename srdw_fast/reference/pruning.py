"""Twin of the pruning kernel: a stable sort."""

from typing import Any

import torch

from srdw_fast.ops.pruning import check_settings
from srdw_fast.ops.tensors.weights import Weights
from srdw_fast.reference.tensors import trainable_tensors


def prune(
    weights: Any, amount: float, scope: str = "global", *, return_masks: bool = False
) -> dict[str, torch.Tensor] | None:
    check_settings(amount, scope)
    weights = Weights.of(weights)
    tensors, masks = trainable_tensors(weights), []
    for rivals in [tensors] if scope == "global" and tensors else [[tensor] for tensor in tensors]:
        magnitudes = torch.cat([tensor.flatten().double() for tensor in rivals]).abs()
        kept = torch.ones_like(magnitudes, dtype=torch.bool)
        kept[magnitudes.argsort(stable=True)[: round(float(amount) * len(kept))]] = False
        masks += [own.view(t.shape) for own, t in zip(kept.split([t.numel() for t in rivals]), rivals, strict=True)]
    for tensor, mask in zip(tensors, masks, strict=True):
        tensor.masked_fill_(~mask, 0)
    named = {name: mask for entry, mask in zip(weights.trainable, masks, strict=True) for name in entry.names}
    return named if return_masks else None
