"""Twins of the masked optimisers: torch's own step on whole tensors, undone outside the masks."""

from collections.abc import Callable
from typing import Any

import torch

from srdw_fast.ops.optimising.masks import groups_with_masks


class _UndoneOutside(torch.optim.Optimizer):
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        pairs = [pair for group in self.param_groups for pair in zip(group["params"], group["masks"], strict=True)]
        before = [param.detach().clone() for param, _ in pairs]
        loss = super().step(closure)
        with torch.no_grad():
            for (param, mask), old in zip(pairs, before, strict=True):
                param.copy_(torch.where(mask, param, old))
        return loss


class MaskedAdam(_UndoneOutside, torch.optim.AdamW):
    def __init__(
        self,
        params: Any,
        masks: Any = None,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
    ) -> None:
        torch.optim.AdamW.__init__(
            self, groups_with_masks(params, masks), lr, betas, eps, weight_decay, maximize=maximize
        )


class MaskedSGD(_UndoneOutside, torch.optim.SGD):
    def __init__(self, params: Any, masks: Any = None, *settings: Any, **named: Any) -> None:
        torch.optim.SGD.__init__(self, groups_with_masks(params, masks), *settings, **named)
