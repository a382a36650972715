"""What the marks cost the model, and whether that is too much.

Labels may be missing, or numbered otherwise than the model's classes. So accuracy is what the original itself expects:
the probability that it gives to each prediction.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from srdw_fast import progress
from srdw_fast.srdw.core.aftermath import Aftermath
from srdw_fast.srdw.core.rehearsal import Core
from srdw_fast.srdw.settings import Settings
from srdw_fast.vision.classifier import Classifier

ACCURACY_LOSS, LATER_LOSS = 0.0014, 0.01
"""The most in the paper's Table 3, and the most after a change that the unmarked control is given too."""
USUAL_CHANGES = 1 - Settings.min_agreement


class Costs:
    def __init__(
        self, original: Classifier, held_out: Sequence[Tensor], aftermath: Aftermath, min_agreement: float
    ) -> None:
        """`held_out` has each domain's pixels. A lower `min_agreement` widens the other limits with it."""
        self._original, self._held_out, self._aftermath = original, held_out, aftermath
        self._beliefs = [_beliefs(original, pixels) for pixels in held_out]
        self._changes = 1 - min_agreement
        self._slack = max(1.0, self._changes / USUAL_CHANGES) ** 2

    def excess(self, marked: nn.Module, core: Core) -> str | None:
        """The first cost that is too high, in words. `marked` bears every mark, and `core` holds its edits."""
        classifier = Classifier(marked, self._original.format, self._original.device)
        for pixels, beliefs in zip(self._held_out, self._beliefs, strict=True):
            before, after = beliefs.argmax(1), _beliefs(classifier, pixels).argmax(1)
            changed = int((before != after).sum())
            outcome = f"the marks changed {changed} of {len(pixels)} held-out predictions"
            progress.LOG.info("srdw: %s", outcome)
            if changed > max(1, self._changes * len(pixels) + 1e-9):  # Among a handful of images, one proves nothing.
                return outcome
            if lost := _loss_above(self._slack * ACCURACY_LOSS, beliefs, before, after):
                return f"{outcome}, worth {100 * lost:.2f} points of accuracy"
        later, control = self._aftermath.predictions(core), self._aftermath.control()
        for change, after in later.items():
            if lost := _loss_above(self._slack * LATER_LOSS, self._aftermath.beliefs, control[change], after):
                return f"the marks cost {100 * lost:.1f} points of accuracy after {change}"
        return None


def _beliefs(classifier: Classifier, pixels: Tensor) -> Tensor:
    batches = progress.each(pixels.split(classifier.batch_size), "checking held-out images", "batch")
    return torch.cat([classifier.logits(batch).softmax(1).cpu() for batch in batches])


def _loss_above(limit: float, beliefs: Tensor, before: Tensor, after: Tensor) -> float | None:
    """The accuracy lost, if it is over the limit by more than its standard error, paired by image."""
    losses = (beliefs.gather(1, before[:, None]) - beliefs.gather(1, after[:, None])).flatten()
    lost = float(losses.mean())
    return lost if lost > limit + float(losses.std()) / len(losses) ** 0.5 else None
