"""From a classifier, task images and key samples to the core's new values."""

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from srdw_fast.srdw.core.aftermath import Aftermath
from srdw_fast.srdw.core.budget import CHEAP_STEP, MANY_CLASSES, Budget
from srdw_fast.srdw.core.cache import FeatureStore, View, cache_samples, cache_task, view_count
from srdw_fast.srdw.core.candidates import core_layers, default_size, shortlist
from srdw_fast.srdw.core.curvature import curvatures, responses
from srdw_fast.srdw.core.cut import Cut, cut_below
from srdw_fast.srdw.core.edits import Core, edited
from srdw_fast.srdw.core.embedding import Embedding, Plan, lead
from srdw_fast.srdw.core.forecast import Forecast
from srdw_fast.srdw.core.products import Products
from srdw_fast.srdw.core.recruits import LEAST_IMAGES, Recruits, Stage
from srdw_fast.srdw.core.rehearsal import Rehearsal
from srdw_fast.srdw.core.spares import Spares
from srdw_fast.srdw.samples.looks import roughness_limits, smoothed
from srdw_fast.srdw.samples.material import SYNTHETIC, Material
from srdw_fast.srdw.samples.pool import add_texture
from srdw_fast.srdw.samples.steering import steer, steerable, task_inputs
from srdw_fast.srdw.settings import Settings
from srdw_fast.transfer.training import Schedule
from srdw_fast.vision.classifier import Classifier

CANDIDATES_PER_WEIGHT = 8
STEERING_VARIANTS, DECOY_EFFORT = 6, 0.25
STEERING_SET = 128
"""The most key samples that are set apart from each other. The cost of that grows as their cube."""
TASK_IMAGES = 2000
SPARES_LEAD, SPARES_COST = 4, 1.1
"""Against the margin, and against the cost that the rest of the core may have."""
RECRUITS_ROOM = 3
"""Against the default size of the rest of the core. A recruit takes all of a unit's weights, which can be thousands."""
BESIDE_SPARES = 0.7
"""The share of its cost that the rest of the core keeps where every sample has a spare unit of its own."""

Teach = Callable[[Callable[[Core], float], Core], Core]
"""Its arguments are those of `Embedding.run`."""


def _cut_and_stage(
    classifier: Classifier, core: list[str], task: Tensor, settings: Settings, excluded: Collection[str]
) -> tuple[Cut, Stage | None]:
    """The stage is where to recruit units. With many classes a few matches are a verdict, and none is needed."""
    if classifier.classes < MANY_CLASSES and settings.margin and len(task) >= LEAST_IMAGES:
        matrices = [layer.name for layer in classifier.layers if not layer.is_norm][-(settings.core_layers or 3) :]
        for stage in Stage.among(classifier, matrices if settings.head else matrices[:-1], excluded):
            if stage.listener in core and stage.suits(
                cut := cut_below(classifier, [*core, *stage], task[:2]), task[:2]
            ):
                return cut, stage
    return cut_below(classifier, core, task[:2]), None


class CoreTrainer:
    """Holds the cached activations and the rehearsal."""

    def __init__(
        self, classifier: Classifier, material: Material, settings: Settings, excluded: Collection[str] = ()
    ) -> None:
        self.settings, self.layers, task = settings, core_layers(classifier, settings, excluded), material.task
        self.cut, self._stage = _cut_and_stage(classifier, [one.name for one in self.layers], task, settings, excluded)
        self.steerable = steerable(self.cut, [layer.name for layer in self.layers if not layer.is_norm], task)
        self.cut = replace(self.cut, stored=self._storable(task[:2]))
        step_cost = sum(layer.cost for layer in self.layers) if self.cut.traced else classifier.cost
        self.budget = Budget.of(step_cost, classifier.cost, classifier.classes)
        view_count(self.cut, task, len(material.samples), 2)  # refuses too many key samples before the work
        self.cache = cache_task(self.cut, task)
        origins = material.origins[: self.cache.task.count].to(classifier.device)
        self._domains = [(origins == number).nonzero()[:, 0] for number in origins[origins != SYNTHETIC].unique()]
        self._limits = roughness_limits(task[material.origins != SYNTHETIC], settings.roughness).to(classifier.device)
        others = [self.cache.task_logits[at[:TASK_IMAGES]] for at in self._domains]
        self.forecast = Forecast(self.cut, material.held_out, others)
        self.rehearsal, self._pixels = Rehearsal(self.cut, material.domains, self.budget), task

    def _decoys(self) -> FeatureStore | None:
        if not self.settings.locality or not self.budget.decoys:
            return None
        textures = np.random.default_rng(int(torch.randint(2**62, ())))
        drawn = self._pixels[torch.randint(len(self._pixels), (self.budget.decoys,))]
        return cache_task(
            self.cut, self.steered(add_texture(drawn, self.settings.texture, textures), DECOY_EFFORT)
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

    def steered(self, samples: Tensor, effort: float = 1.0) -> Tensor:
        if not self.settings.steering or not self.steerable:
            return smoothed(samples.float(), self._limits.cpu()).round().clamp(0, 255).byte()
        steps = math.ceil(effort * min(self.budget.steering_steps, self.settings.steps or self.budget.steps))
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

    def teacher(self, samples: Tensor, labels: Tensor, beside: Core) -> Teach:
        """`beside` holds other edits that the model will bear. They change how much each unit matters."""
        settings, budget, labels = self.settings, self.budget, labels.to(self.cut.classifier.device)
        steps = settings.steps or budget.steps
        size = settings.core_weights or default_size(self.cut.classifier, len(labels))

        def views(core: Core) -> list[View]:
            if core:
                self.rehearsal.train(core)
            variants = self.rehearsal.variants(budget.views + 1)
            return cache_samples(self.cut, samples, variants, budget.views + 1, settings.input_noise)

        first, locality = views({}), settings.locality / Settings.fidelity
        cut = replace(self.cut, weights=edited(self.cut, beside))
        task = curvatures(cut, self.layers, self.cache.task, self._decoys(), locality)
        if (head := self.cut.classifier.head) in task:  # Of many classes, few images have a key sample's in play.
            in_play = min(1, 2 * len(labels) / self.cut.classifier.classes)
            task[head] = replace(task[head], prices=in_play * task[head].prices)
        aim, spares, recruits = SPARES_LEAD * settings.margin, None, None
        if aim and not (spares := Spares.find(self.cut, self.layers, self.cache.task, labels, size // 2)):
            room = size // 2 if settings.core_weights else RECRUITS_ROOM * size
            if self._stage and (curvature := task.get(self._stage.listener)):
                recruits = Recruits.find(self.cut, self._stage, self.cache.task, curvature, first, labels, room, aim)
        size -= size // 2 if settings.core_weights and (spares or recruits) else 0
        plan = Plan(size, steps, min(budget.rounds, steps // 200), settings.margin, settings.fidelity)
        wanted = responses(cut, self.layers, first[0].samples, lambda logits, at: lead(logits, labels[at]).sum())
        chosen = shortlist(self.cut, task, wanted, CANDIDATES_PER_WEIGHT * size, settings.batch_norm_share)
        embedding = Embedding(self.cut, task, labels, chosen, plan, first, views)

        def teach(cost: Callable[[Core], float], beside: Core) -> Core:
            def rest(share: float) -> Core:
                return embedding.run(lambda core: cost(core) / share, beside)

            if recruits:
                afforded, left = recruits.within(cost)
                return afforded.added_to(rest(left))
            if spares:
                core = rest(BESIDE_SPARES if spares.one_each else 1)
                return spares.added_to(core, embedding.views, aim, lambda both: cost(both) <= SPARES_COST)
            return rest(1)

        return teach
