"""From a classifier, task images and key samples to the core's new values."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from srdw_fast.srdw.core.budget import Budget
from srdw_fast.srdw.core.cache import View, cache_samples, cache_task, view_count
from srdw_fast.srdw.core.candidates import core_layers, default_size, shortlist
from srdw_fast.srdw.core.cut import cut_below
from srdw_fast.srdw.core.embedding import Embedding, Plan
from srdw_fast.srdw.core.rehearsal import Core, Rehearsal
from srdw_fast.srdw.samples.pool import add_texture
from srdw_fast.srdw.samples.steering import steer, steerable, task_inputs
from srdw_fast.srdw.settings import Settings
from srdw_fast.vision.classifier import Classifier, Layer

CANDIDATES_PER_WEIGHT = 4
STEERING_VARIANTS, DECOY_SET = 6, 40
STEERING_SET = 128
"""The most key samples that are set apart from each other. The cost of that grows as their cube."""
NOISE_PER_CHANGE = 0.75


class CoreTrainer:
    """Holds the cached activations and the rehearsal, so that a second attempt costs little more than its steps."""

    def __init__(
        self,
        classifier: Classifier,
        task: Tensor,
        domains: Sequence[Tensor],
        settings: Settings,
        max_change: float,
        sample_count: int,
        layers: Sequence[Layer] | None = None,
    ) -> None:
        """`max_change` is the fingerprint's, which the key samples must outlast. The core is drawn from `layers`."""
        self.settings, self.layers = settings, layers or core_layers(classifier, settings)
        self.cut = cut_below(classifier, [layer.name for layer in self.layers], task[:2])
        cost = sum(layer.cost for layer in classifier.layers)
        self.budget = Budget.of(sum(layer.cost for layer in self.layers) if self.cut.traced else cost, cost)
        view_count(self.cut, task, sample_count, 2)  # refuses too many key samples before the work
        self.steerable = steerable(self.cut, [layer.name for layer in self.layers if not layer.is_norm], task)
        self.cache = cache_task(self.cut, task)
        self.rehearsal = Rehearsal(self.cut, domains, self.budget, NOISE_PER_CHANGE * max_change)
        self.decoys = None
        if settings.locality and self.budget.decoys:
            textures = np.random.default_rng(int(torch.randint(2**62, ())))
            drawn = add_texture(task[torch.randint(len(task), (self.budget.decoys,))], settings.texture, textures)
            # In sets of the usual size, so that each set takes the most prominent features, as a thief's would.
            self.decoys = cache_task(self.cut, torch.cat([self.steered(chunk) for chunk in drawn.split(DECOY_SET)]))

    @cached_property
    def _task(self) -> list[Tensor]:
        return task_inputs(self.cut, self.steerable, self.cache)

    def steered(self, samples: Tensor) -> Tensor:
        if not self.settings.steering or not self.steerable:
            return samples
        variants = list(self.rehearsal.variants(STEERING_VARIANTS))
        steps = min(self.budget.steering_steps, self.settings.steps or self.budget.steps)
        sets, reach = samples.split(STEERING_SET), self.settings.steering
        return torch.cat([steer(self.cut, self.steerable, self._task, one, variants, reach, steps) for one in sets])

    def embedding(self, samples: Tensor, labels: Tensor, effort: int = 1) -> Embedding:
        """`effort` multiplies the steps and widens the margin. It never enlarges the core."""
        settings, budget, labels = self.settings, self.budget, labels.to(self.cut.classifier.device)
        steps = effort * (settings.steps or budget.steps)
        plan = Plan(
            size=settings.core_weights or default_size(self.cut.classifier, len(labels)),
            steps=steps,
            rounds=min(budget.rounds, steps // 300),
            task_batch=budget.task_batch,
            margin=settings.margin + 2 * (effort - 1),
            fidelity=settings.fidelity / effort**2,
            locality=settings.locality / effort**2,
            pressure=budget.pressure,
        )

        def views(core: Core) -> list[View]:
            if core:
                self.rehearsal.train(core)
            variants = self.rehearsal.variants(budget.views + 1)
            return cache_samples(self.cut, samples, variants, budget.views + 1, settings.input_noise)

        first, count = views({}), CANDIDATES_PER_WEIGHT * plan.size
        chosen = shortlist(
            self.cut, self.cache, first[0].samples, labels, self.layers, count, settings.batch_norm_share
        )
        return Embedding(self.cut, self.cache, self.decoys, labels, chosen, plan, first, views)
