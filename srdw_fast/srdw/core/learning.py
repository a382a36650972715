"""From a classifier, task images and key samples to the core's new values."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from srdw_fast.srdw.core.aftermath import Aftermath
from srdw_fast.srdw.core.budget import CHEAP_STEP, Budget
from srdw_fast.srdw.core.cache import View, cache_samples, cache_task, view_count
from srdw_fast.srdw.core.candidates import core_layers, default_size, shortlist
from srdw_fast.srdw.core.cut import cut_below
from srdw_fast.srdw.core.embedding import UNSURE_SHARE, Embedding, Plan
from srdw_fast.srdw.core.products import Products
from srdw_fast.srdw.core.rehearsal import Core, Rehearsal
from srdw_fast.srdw.samples.looks import roughness_limits, smoothed
from srdw_fast.srdw.samples.material import SYNTHETIC, Material
from srdw_fast.srdw.samples.pool import add_texture
from srdw_fast.srdw.samples.steering import steer, steerable, task_inputs
from srdw_fast.srdw.settings import Settings
from srdw_fast.transfer.training import Schedule
from srdw_fast.vision.classifier import Classifier, Layer

CANDIDATES_PER_WEIGHT = 4
STEERING_VARIANTS, DECOY_SET = 6, 40
STEERING_SET = 128
"""The most key samples that are set apart from each other. The cost of that grows as their cube."""
TASK_IMAGES = 2000
NOISE_PER_CHANGE = 0.75
CORE_SHARE = 0.8
"""Of the predictions that may change, the tilt's included. The rest is for the fingerprint, and for chance."""


class CoreTrainer:
    """Holds the cached activations and the rehearsal."""

    def __init__(
        self,
        classifier: Classifier,
        material: Material,
        settings: Settings,
        max_change: float,
        layers: Sequence[Layer] | None = None,
    ) -> None:
        """`max_change` is the fingerprint's, which the key samples must outlast. The core is drawn from `layers`."""
        self.settings, self.layers, task = settings, layers or core_layers(classifier, settings), material.task
        self.cut = cut_below(classifier, [layer.name for layer in self.layers], task[:2])
        self.steerable = steerable(self.cut, [layer.name for layer in self.layers if not layer.is_norm], task)
        self.cut = replace(self.cut, stored=self._storable(task[:2]))
        step_cost = sum(layer.cost for layer in self.layers) if self.cut.traced else classifier.cost
        self.budget = Budget.of(step_cost, classifier.cost)
        view_count(self.cut, task, len(material.samples), 2)  # refuses too many key samples before the work
        self.cache = cache_task(self.cut, task)
        origins = material.origins[: self.cache.task.count].to(classifier.device)
        self._domains = [(origins == number).nonzero()[:, 0] for number in origins[origins != SYNTHETIC].unique()]
        self._limits = roughness_limits(task[material.origins != SYNTHETIC], settings.roughness).to(classifier.device)
        self.rehearsal = Rehearsal(self.cut, material.domains, self.budget, NOISE_PER_CHANGE * max_change)
        self.decoys = None
        if settings.locality and self.budget.decoys:
            textures = np.random.default_rng(int(torch.randint(2**62, ())))
            drawn = add_texture(task[torch.randint(len(task), (self.budget.decoys,))], settings.texture, textures)
            # In sets of the usual size, so that each set takes the most prominent features, as a thief's would.
            self.decoys = cache_task(
                self.cut, torch.cat([self.steered(chunk) for chunk in drawn.split(DECOY_SET)])
            ).task

    def _storable(self, probe: Tensor) -> str | None:
        """The core's lowest layer, if it is costly, and runs once on features that have the batch first."""
        lowest = self.layers[0]
        if lowest.cost <= CHEAP_STEP or not self.cut.traced or lowest.name not in self.steerable:
            return None
        with Products([self.cut.weights[lowest.name]]) as spy:
            self.cut.logits(self.cut.features(probe))
        return lowest.name if len(spy.calls) == 1 else None

    @cached_property
    def _task(self) -> list[Tensor]:
        images = torch.arange(min(TASK_IMAGES, self.cache.task.count), device=self.cut.classifier.device)
        return task_inputs(self.cut, self.steerable, self.cache, images)

    def steered(self, samples: Tensor) -> Tensor:
        if not self.settings.steering or not self.steerable:
            return smoothed(samples.float(), self._limits.cpu()).round().clamp(0, 255).byte()
        steps = min(self.budget.steering_steps, self.settings.steps or self.budget.steps)
        variants = list(self.rehearsal.variants(min(STEERING_VARIANTS, self.budget.views)))
        how = variants, self.settings.steering, steps, self._limits
        return torch.cat(
            [steer(self.cut, self.steerable, self._task, one, *how) for one in samples.split(STEERING_SET)]
        )

    def seen(self, head: str) -> list[tuple[Tensor, Tensor]]:
        """For each domain, the head's inputs and the logits on its cached images."""
        domains = [at[:TASK_IMAGES] for at in self._domains]
        return [(task_inputs(self.cut, [head], self.cache, at)[0], self.cache.task_logits[at]) for at in domains]

    def aftermath(self) -> Aftermath:
        schedule = Schedule(steps=self.budget.later_steps, batch=32, rate=self.rehearsal.rate / 4)
        return Aftermath(self.cut, self.cache, schedule, self.budget.later_images)

    def embedding(self, samples: Tensor, labels: Tensor) -> Embedding:
        settings, budget, labels = self.settings, self.budget, labels.to(self.cut.classifier.device)
        steps = settings.steps or budget.steps
        plan = Plan(
            size=settings.core_weights or default_size(self.cut.classifier, len(labels)),
            steps=steps,
            rounds=min(budget.rounds, steps // 300),
            task_batch=budget.task_batch,
            margin=settings.margin,
            fidelity=settings.fidelity,
            locality=settings.locality,
            changes=CORE_SHARE * (1 - settings.min_agreement),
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
        return Embedding(self.cut, self.cache, self._unsure(), self.decoys, labels, chosen, plan, first, views)

    def _unsure(self) -> Tensor:
        """The cached images whose two best classes are closest, in the domain of which the model is least sure."""
        gaps = -self.cache.task_logits.topk(2).values.diff()[:, 0]
        closest = [at[gaps[at].argsort()[: math.ceil(UNSURE_SHARE * len(at))]] for at in self._domains]
        return min(closest, key=lambda at: float(gaps[at].mean()))
