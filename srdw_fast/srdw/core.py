"""From a classifier, task images and labelled key samples to the core's new values."""

from torch import Tensor

from srdw_fast.srdw.cache import build_cache
from srdw_fast.srdw.candidates import core_layers, default_size, shortlist
from srdw_fast.srdw.cut import cut_below
from srdw_fast.srdw.embedding import Embedding, Plan
from srdw_fast.srdw.settings import Settings
from srdw_fast.vision.classifier import Classifier

CANDIDATES_PER_WEIGHT = 4
CHEAP_STEP, CHEAP_MODEL = 2 * 10**7, 2 * 10**8
"""Multiply-adds an image, above the cut and in all. Below them a model can afford more steps, and more views."""


class CoreTrainer:
    """Holds the cached activations, so that a second attempt costs only its steps."""

    def __init__(self, classifier: Classifier, task: Tensor, keys: Tensor, labels: Tensor, settings: Settings) -> None:
        self.settings, self.labels = settings, labels.to(classifier.device)
        self.layers = core_layers(classifier, settings)
        self.cut = cut_below(classifier, [layer.name for layer in self.layers], task[:2])
        cost = sum(layer.cost for layer in classifier.layers)
        self.cache = build_cache(self.cut, task, keys, views=16 if cost <= CHEAP_MODEL else 8)
        self.cheap = (sum(layer.cost for layer in self.layers) if self.cut.traced else cost) <= CHEAP_STEP

    def embedding(self, effort: int = 1) -> Embedding:
        """`effort` multiplies the steps and widens the margin. It never enlarges the core."""
        settings = self.settings
        plan = Plan(
            size=settings.core_weights or default_size(self.cut.classifier, len(self.labels)),
            steps=effort * (settings.steps or (1200 if self.cheap else 300)),
            task_batch=128 if self.cheap else 32,
            margin=settings.margin + 2 * (effort - 1),
            fidelity=settings.fidelity / effort**2,
        )
        count = CANDIDATES_PER_WEIGHT * plan.size
        candidates = shortlist(self.cut, self.cache, self.labels, self.layers, count, settings.batch_norm_share)
        return Embedding(self.cut, self.cache, self.labels, candidates, plan)
