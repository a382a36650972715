"""What a core costs later: once the batch norms are recalibrated, or the model is trained further.

Only the layers above the cut are run and trained, on the cached task, so this costs little whatever lies below.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from srdw_fast.srdw.core.cache import Cache
from srdw_fast.srdw.core.cut import Cut
from srdw_fast.srdw.core.edits import Core, edited
from srdw_fast.transfer.training import Schedule, optimise
from srdw_fast.vision.classifier import aten

CHANGES = ("batch-norm recalibration", "further training")


class _BatchStatistics(TorchFunctionMode):
    """Batch norms use each batch's statistics, and move their running ones towards those by `momentum`."""

    def __init__(self, momentum: float) -> None:
        super().__init__()
        self.momentum = momentum

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is aten.batch_norm.default:
            return func(*args[:5], True, self.momentum, *args[7:])
        if func is F.batch_norm:
            return func(*args, **{**(kwargs or {}), "training": True, "momentum": self.momentum})
        return func(*args, **(kwargs or {}))


class Aftermath:
    """Every core meets the same batches and labels, so that chance hardly tells it from the unmarked control."""

    def __init__(self, cut: Cut, task: Cache, schedule: Schedule, judged: int) -> None:
        """The schedule's images are drawn from the task, and up to `judged` others are kept to judge by."""
        self._cut, self._task, self._schedule = cut, task.task, schedule
        images = torch.randperm(task.task.count, device=cut.classifier.device)
        self._judged, rest = images.tensor_split([min(judged, len(images) // 2)])
        self._batches = rest[torch.randint(len(rest), (schedule.steps, schedule.batch), device=rest.device)]
        beliefs = task.task_logits.softmax(1)
        self._labels, self.beliefs = beliefs.multinomial(1)[:, 0], beliefs[self._judged].cpu()
        self.control = cache(lambda: self.predictions({}))

    def predictions(self, core: Core) -> dict[str, Tensor]:
        """For each of CHANGES, on the images whose class probabilities under the original are `beliefs`."""
        weights = edited(self._cut, core, {name: self._cut.weights[name].clone() for name in self._cut.upper})
        with torch.no_grad():
            for number, batch in enumerate(self._batches, 1):
                with _BatchStatistics(1 / number):
                    self._cut.logits(self._task[batch], weights)
        recalibrated = self._predict(weights)

        parameters = dict(self._cut.classifier.model.named_parameters())
        free = {n: w.float().requires_grad_() for n, w in weights.items() if n in parameters and w.is_floating_point()}
        batches = iter(self._batches)

        def loss(_: float) -> Tensor:
            with _BatchStatistics(0.1):
                logits = self._cut.logits(self._task[batch := next(batches)], weights | free)
            return F.cross_entropy(logits, self._labels[batch])

        optimise(free.values(), loss, self._schedule, "trying further training")
        return dict(zip(CHANGES, (recalibrated, self._predict(weights | free)), strict=True))

    @torch.no_grad()
    def _predict(self, weights: dict[str, Tensor]) -> Tensor:
        batches = self._judged.split(self._cut.classifier.batch_size)
        return torch.cat([self._cut.logits(self._task[batch], weights).argmax(1) for batch in batches]).cpu()
