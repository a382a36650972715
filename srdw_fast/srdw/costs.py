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
from srdw_fast.srdw.close_calls import expected_changes
from srdw_fast.srdw.core.aftermath import Aftermath
from srdw_fast.srdw.core.edits import Core
from srdw_fast.srdw.core.forecast import Forecast
from srdw_fast.srdw.settings import Settings
from srdw_fast.vision.classifier import Classifier

ACCURACY_LOSS, LATER_LOSS = 0.0014, 0.01
"""The most in the paper's Table 3, and the most after a change that the unmarked control is given too."""
USUAL_CHANGES = 1 - Settings.min_agreement
SUSPICION = 0.05
"""A count of changes that chance explains this seldom is too high, whatever the shifts imply."""
DOUBT, HARM, GROSS = 1e-3, 0.01, 4
"""Changes harm if chance explains them this seldom, and they cost this much accuracy or this many times the limit."""
GUESSING = 0.1
"""A model whose best class is, on average, less than this above an even chance has no predictions worth keeping."""


class Excess(NamedTuple):
    """A cost that is too high."""

    words: str
    harms: bool = False  # whether it is so high that the mark must be refused


class Costs:
    def __init__(
        self,
        original: Classifier,
        held_out: Sequence[Tensor],
        aftermath: Aftermath,
        min_agreement: float,
        forecast: Forecast | None = None,
    ) -> None:
        """`held_out` has each domain's pixels. A `forecast` knows the original's logits on those and other images.

        A lower `min_agreement` widens the other limits with it.
        """
        self._original, self._held_out, self._aftermath = original, held_out, aftermath
        self._logits = forecast.logits if forecast and forecast.exact else self._logits_of(original)
        self._others: Sequence[Tensor | None] = forecast.others if forecast else [None] * len(held_out)
        self._changes = 1.0 - min_agreement
        self._slack = max(1.0, self._changes / USUAL_CHANGES) ** 2

    def excess(self, marked: nn.Module, core: Core) -> Excess | None:
        """A harmful cost, or else the first that is too high. `marked` bears every mark, and `core` holds its edits."""
        found = list(map(self._held_out_excess, self._logits, self.shifts(marked), self._others))
        if any(found):
            return max(filter(None, found), key=lambda excess: excess.harms)
        later, control = self._aftermath.predictions(core), self._aftermath.control()
        for change, after in later.items():
            lost, error = _loss(self._aftermath.beliefs, control[change], after)
            if lost > self._slack * LATER_LOSS + error:
                return Excess(f"the marks cost {100 * lost:.1f} points of accuracy after {change}")
        return None

    def shifts(self, marked: nn.Module) -> list[Tensor]:
        """Of the held-out images' logits, by domain."""
        after = self._logits_of(Classifier(marked, self._original.format, self._original.device))
        return [new - old for new, old in zip(after, self._logits, strict=True)]

    def _logits_of(self, classifier: Classifier) -> list[Tensor]:
        def run(pixels: Tensor) -> Tensor:
            batches = progress.each(pixels.split(classifier.batch_size), "checking held-out images", "batch")
            return torch.cat([classifier.logits(batch).cpu() for batch in batches])

        return list(map(run, self._held_out))

    def _held_out_excess(self, logits: Tensor, shifts: Tensor, others: Tensor | None = None) -> Excess | None:
        """The shifts tell the share of changes more surely than their count does, unless that is far from it."""
        beliefs, before, after, count = logits.softmax(1), logits.argmax(1), (logits + shifts).argmax(1), len(logits)
        changed, (lost, error) = int((before != after).sum()), _loss(beliefs, before, after)
        expected, limit = expected_changes(logits, shifts, others, wary=False), max(1, round(self._changes * count, 6))
        outcome = f"the marks changed {changed} of {count} held-out predictions, and their shifts imply {expected:.1%}"
        progress.LOG.info("srdw: %s", outcome)
        chance = Binomial(count, torch.tensor(self._changes)).log_prob(torch.arange(changed, count + 1.0)).exp().sum()
        implied = expected > self._changes * (1 if changed > max(1, limit / 2) else GROSS)
        if implied or (changed > limit and chance < SUSPICION):
            guesses = beliefs.amax(1).mean() <= 1 / beliefs.shape[1] + GUESSING
            return Excess(outcome, bool(chance < DOUBT and not guesses) and (lost > HARM or changed >= GROSS * limit))
        if lost > self._slack * ACCURACY_LOSS + error:
            return Excess(f"{outcome}, worth {100 * lost:.2f} points of accuracy")
        return None


def _loss(beliefs: Tensor, before: Tensor, after: Tensor) -> tuple[float, float]:
    """The accuracy lost, and the standard error with which labels would measure that, paired by image."""
    was, now = (beliefs.gather(1, found[:, None])[before != after] for found in (before, after))
    return float((was - now).sum()) / len(before), float((was + now).sum()) ** 0.5 / len(before)
