"""How edits above the cut would shift the logits of the held-out images, and how many predictions that would change."""

from collections.abc import Sequence

import torch
from torch import Tensor

from srdw_fast.ops.precision import fast_dtype
from srdw_fast.srdw.close_calls import expected_changes
from srdw_fast.srdw.core.cache import Cache, cache_task
from srdw_fast.srdw.core.cut import Cut, Weights
from srdw_fast.srdw.core.edits import Core, edited


class Forecast:
    def __init__(self, cut: Cut, held_out: Sequence[Tensor], others: Sequence[Tensor]) -> None:
        """By domain, the held-out images' pixels and the other images' logits."""
        self._cut, self.others = cut, [logits.cpu() for logits in others]
        self._caches = [cache_task(cut, pixels) for pixels in held_out]
        self.logits = [cache.task_logits.cpu() for cache in self._caches]
        whole = all(len(logits) == len(pixels) for logits, pixels in zip(self.logits, held_out, strict=True))
        self.exact = whole and fast_dtype(cut.classifier.device) == torch.float32
        """Whether `logits` are those of every held-out image, in float32."""

    def shifts(self, core: Core) -> list[Tensor]:
        weights = edited(self._cut, core)
        return [self._logits(cache, weights) - old for cache, old in zip(self._caches, self.logits, strict=True)]

    def changes(self, shifts: Sequence[Tensor], wary: bool = True) -> float:
        """The share of predictions that they are expected to change, in the worst domain.

        It is `wary` of the last domain alone. A target stands for the new images that a source may not be.
        """
        return max(
            expected_changes(old, shift[: len(old)], others, wary and old is self.logits[-1], len(self.logits) == 1)
            for old, shift, others in zip(self.logits, shifts, self.others, strict=True)
        )

    @torch.no_grad()
    def _logits(self, cache: Cache, weights: Weights) -> Tensor:
        batches = cache.task.batches(self._cut.classifier.batch_size)
        return torch.cat([self._cut.logits(batch, weights) for batch in batches]).cpu()
