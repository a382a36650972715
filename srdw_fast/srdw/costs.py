"""What the marks cost the model, and whether that is too much.

Labels may be missing, or numbered otherwise than the model's classes. So accuracy is what the original itself expects:
the probability that it gives to each prediction.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Binomial

from srdw_fast import progress
from srdw_fast.srdw.core.aftermath import Aftermath
from srdw_fast.srdw.core.rehearsal import Core
from srdw_fast.srdw.settings import Settings
from srdw_fast.vision.classifier import Classifier

ACCURACY_LOSS, LATER_LOSS = 0.0014, 0.01
"""The most in the paper's Table 3, and the most after a change that the unmarked control is given too."""
USUAL_CHANGES = 1 - Settings.min_agreement
DOUBT, HARM, GROSS = 1e-3, 0.01, 4
"""Changes harm if chance explains them this seldom, and they cost this much accuracy or this many times the limit."""
GUESSING = 0.1
"""A model whose best class is, on average, less than this above an even chance has no predictions worth keeping."""


class Excess(NamedTuple):
    """A cost that is too high."""

    words: str
    harms: bool = False  # whether it is so high that the mark must be refused
    multiple: float = 0.0  # the changed predictions, against their limit; 0 for a model that only guesses


class Costs:
    def __init__(
        self, original: Classifier, held_out: Sequence[Tensor], aftermath: Aftermath, min_agreement: float
    ) -> None:
        """`held_out` has each domain's pixels. A lower `min_agreement` widens the other limits with it."""
        self._original, self._held_out, self._aftermath = original, held_out, aftermath
        self._beliefs = [_beliefs(original, pixels) for pixels in held_out]
        self._changes = 1 - min_agreement
        self._slack = max(1.0, self._changes / USUAL_CHANGES) ** 2

    def excess(self, marked: nn.Module, core: Core) -> Excess | None:
        """A harmful cost, or else the first that is too high. `marked` bears every mark, and `core` holds its edits."""
        if found := self.excess_now(marked):
            return found
        later, control = self._aftermath.predictions(core), self._aftermath.control()
        for change, after in later.items():
            lost, error = _loss(self._aftermath.beliefs, control[change], after)
            if lost > self._slack * LATER_LOSS + error:
                return Excess(f"the marks cost {100 * lost:.1f} points of accuracy after {change}")
        return None

    def excess_now(self, marked: nn.Module) -> Excess | None:
        """On the held-out images, before any later change."""
        classifier = Classifier(marked, self._original.format, self._original.device)
        domains = zip(self._held_out, self._beliefs, strict=True)
        found = [self._held_out_excess(beliefs, _beliefs(classifier, pixels).argmax(1)) for pixels, beliefs in domains]
        return max(filter(None, found), key=lambda excess: excess.harms, default=None)

    def _held_out_excess(self, beliefs: Tensor, after: Tensor) -> Excess | None:
        before, count = beliefs.argmax(1), len(after)
        changed, (lost, error) = int((before != after).sum()), _loss(beliefs, before, after)
        outcome = f"the marks changed {changed} of {count} held-out predictions"
        progress.LOG.info("srdw: %s", outcome)
        if changed > (limit := max(1, round(self._changes * count, 6))):  # Among a handful, one proves nothing.
            if beliefs.amax(1).mean() <= 1 / beliefs.shape[1] + GUESSING:
                return Excess(outcome)
            multiple = changed / limit
            chances = Binomial(count, torch.tensor(self._changes)).log_prob(torch.arange(changed, count + 1.0)).exp()
            return Excess(outcome, bool(chances.sum() < DOUBT) and (lost > HARM or multiple >= GROSS), multiple)
        if lost > self._slack * ACCURACY_LOSS + error:
            return Excess(f"{outcome}, worth {100 * lost:.2f} points of accuracy")
        return None


def _beliefs(classifier: Classifier, pixels: Tensor) -> Tensor:
    batches = progress.each(pixels.split(classifier.batch_size), "checking held-out images", "batch")
    return torch.cat([classifier.logits(batch).softmax(1).cpu() for batch in batches])


def _loss(beliefs: Tensor, before: Tensor, after: Tensor) -> tuple[float, float]:
    """The accuracy lost, and its standard error, paired by image."""
    losses = (beliefs.gather(1, before[:, None]) - beliefs.gather(1, after[:, None])).flatten()
    return float(losses.mean()), float(losses.std()) / len(losses) ** 0.5
