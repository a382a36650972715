"""Take a few hidden units off the task and give each the key samples of one label, where batch norm leaves none idle.

The next layer makes do with the other units. A recruit's weights then single out its samples, and its batch norm's
shift keeps it off on the task, also once that is recalibrated. Like spare units, recruits only add to the rest of the
core, which is taught without them.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from srdw_fast.ops import torch_private
from srdw_fast.srdw.core.cache import FeatureStore, View, uses
from srdw_fast.srdw.core.candidates import limits_of
from srdw_fast.srdw.core.curvature import Curvature
from srdw_fast.srdw.core.cut import Cut
from srdw_fast.srdw.core.detectors import Detectors
from srdw_fast.srdw.core.edits import Core, differences, edited, written
from srdw_fast.srdw.core.products import Products
from srdw_fast.vision.classifier import Classifier

LEAST_IMAGES, MOST_VALUES = 300, 2**26
"""Fewer images cannot show how far the task reaches. Twice the second limits the patches that are held."""
MOST_UNITS, MOST_INPUTS = 10, 6000
MOST_COST = 0.9
"""Of what the core may cost."""
HEALTHY = 0.1
"""The least stored variance, against the layer's median. A unit with less would be left with tiny weights."""
TAKEN = 2.5
"""A unit whose threshold is this many standard deviations up may be an earlier mark's recruit."""
VOICE, FAINTEST = 0.6, 0.05
"""A listener's usual weight for a recruit, against its limit, and the least lead that one adds, against its aim."""
LOUDER = 4
"""Than a spare unit. Training moves a recruit's inputs further, since its batch norm scales them up again."""


class Stage(NamedTuple):
    """Two matrices with a batch norm between them, by the names of their weights."""

    hidden: str
    scale: str
    shift: str
    listener: str

    @classmethod
    def among(cls, classifier: Classifier, matrices: Sequence[str], excluded: Collection[str]) -> "Iterator[Stage]":
        """These matrices follow each other."""
        names = [layer.name for layer in classifier.layers]
        for below, above in pairwise(matrices):
            between = names[names.index(below) + 1 : names.index(above)]
            if len(between) == 2 and not {below, *between, above} & {*excluded}:
                stage = cls(below, between[0], between[1], above)
                if torch_private.is_batch_norm(norm := stage.norm(classifier)) and norm.running_var is not None:
                    yield stage

    def suits(self, cut: Cut, probe: Tensor) -> bool:
        """Whether each image passes once through the two matrices, with only the batch norm and a ReLU between them.

        The logits must also have a gradient there, and the hidden layer's patches must fit in memory.
        """
        with Products([cut.weights[self.hidden], cut.weights[self.listener]], nudged=True) as spy:
            logits = cut.logits(cut.features(probe))
        if len(spy.calls) != 2 or not logits.requires_grad:
            return False
        hidden, listener = spy.calls
        outputs, inputs = hidden.outputs.float(), listener.inputs.detach().float()
        return (
            outputs.shape == inputs.shape
            and (len(outputs), outputs.ndim) == (len(probe), hidden.weight.ndim)
            and torch.autograd.grad(logits.sum(), spy.nudges[1], allow_unused=True)[0] is not None
            and bool((self.norm(cut.classifier)(outputs).relu() - inputs).norm() < 0.05 * inputs.norm())
            and hidden.weight[0].numel() <= MOST_INPUTS
            and LEAST_IMAGES * hidden.rows()[0].numel() <= 2 * MOST_VALUES
        )

    def norm(self, classifier: Classifier) -> nn.BatchNorm2d:
        return classifier.model.get_submodule(self.scale.rpartition(".")[0])  # type: ignore[return-value]


class Recruit(NamedTuple):
    unit: int
    row: Tensor  # its new weights, flat
    threshold: float  # in standard deviations of the task
    column: Tensor  # the listener's new weights for it


@dataclass(frozen=True)
class Recruits:
    cut: Cut
    stage: Stage
    members: Sequence[Recruit]  # the cheapest first, and with the most samples
    moments: Tensor | None  # of the listener's inputs, if its other weights may make up for the recruits

    @classmethod
    def find(
        cls,
        cut: Cut,
        stage: Stage,
        task: FeatureStore,
        curvature: Curvature,
        views: Sequence[View],
        labels: Tensor,
        size: int,
        lead: float,
    ) -> "Recruits | None":
        """Of `size` weights at most. `curvature` is the listener's. `lead` is a spare unit's aim, in logits."""
        hidden, listener = map(cut.classifier.weight, (stage.hidden, stage.listener))
        norm, stands_in = stage.norm(cut.classifier), listener.numel() <= size // 2
        room = (size - stands_in * listener.numel()) // (hidden[0].numel() + listener[:, 0].numel() + 2)
        count = min(MOST_UNITS, len(labels.unique()), len(hidden) // 8, room)
        if not count or task.count < LEAST_IMAGES:
            return None
        moments, units = _dispensable(curvature, listener, _healthy(hidden, norm), count, stands_in)
        use = partial(uses, cut, [stage.hidden], task, cut.weights)
        images = max(LEAST_IMAGES, MOST_VALUES // use(2)[0].rows()[0].numel())
        detect = Detectors(use(images)[0], _shown(cut, stage.hidden, views))
        members = list[Recruit]()
        for label in sorted(labels.unique().tolist(), key=labels.tolist().count, reverse=True):
            if units and (found := detect(labels == label, norm, units[0], limits_of(hidden)[units[0]].flatten())):
                member = Recruit(units[0], *found, _column(cut, stage.listener, task, units[0], label))
                if heard := cls(cut, stage, [member], None)._voiced(views[0], labels == label, label, LOUDER * lead):
                    members.append(heard)
                    units.pop(0)
        return cls(cut, stage, members, moments if stands_in else None) if members else None

    def within(self, cost: Callable[[Core], float]) -> "tuple[Recruits, float]":
        """As many as can be afforded, and the share of the core's cost that is then left. Costs add in squares."""
        for count in range(len(self.members), 0, -1):
            some = Recruits(self.cut, self.stage, self.members[:count], self.moments)
            if (found := cost(some.added_to({}))) <= MOST_COST:
                return some, math.sqrt(1 - found**2)
        return Recruits(self.cut, self.stage, [], None), 1.0

    def added_to(self, core: Core) -> Core:
        old = {name: self.cut.classifier.weight(name) for name in self.stage}
        hidden, scale, shift, listener = new = [written(weight, core.get(name)) for name, weight in old.items()]
        if self.moments is not None:
            gone = [member.unit for member in self.members]
            kept = [unit for unit in range(len(hidden)) if unit not in gone]
            guesses = torch.linalg.solve(self.moments[kept][:, kept], self.moments[kept][:, gone])
            shares = torch.einsum("og...,kg->ok...", listener[:, gone], guesses)
            listener[:, kept] += shares * (listener[:, kept] != 0)
        loudness = old[self.stage.scale].square().mean().sqrt()
        for unit, row, threshold, column in self.members:
            hidden[unit], listener[:, unit] = row.view_as(hidden[unit]), column
            scale[unit], shift[unit] = loudness, -threshold * loudness
        return {**core, **differences(old, dict(zip(old, new, strict=True)))}

    @torch.no_grad()
    def _voiced(self, view: View, own: Tensor, label: int, lead: float) -> Recruit | None:
        """The only member, with its column no louder than the lead needs, unless it is of no use."""
        (member,), samples, cut = self.members, own.nonzero()[:, 0], self.cut
        before, after = (cut.logits(view.samples[samples], at) for at in (None, edited(cut, self.added_to({}))))
        gain = float(((after - before)[:, label] - (after - before).mean(1)).median())
        old = cut.classifier.weight(self.stage.listener)[:, member.unit]
        return (
            member._replace(column=old.lerp(member.column, lead / max(lead, gain))) if gain > FAINTEST * lead else None
        )


def _healthy(hidden: Tensor, norm: nn.BatchNorm2d) -> Tensor:
    """The units that pruning has spared, that vary enough, and that no earlier mark has taken."""
    assert norm.running_var is not None
    sizes = hidden.flatten(1).count_nonzero(1) * (norm.weight != 0)
    if not (spared := sizes > 0).any():
        return spared
    varied = norm.running_var >= HEALTHY * norm.running_var[spared].median()
    return (2 * sizes >= sizes[spared].median()) & varied & (norm.bias > -TAKEN * norm.weight.abs())


def _dispensable(
    curvature: Curvature, listener: Tensor, healthy: Tensor, count: int, stands_in: bool
) -> tuple[Tensor, list[int]]:
    """The second moments of the listener's input units, and those units that it misses least, the least first."""
    inputs = curvature.inputs.view(len(curvature.inputs), listener.shape[1], -1).mT.flatten(0, 1)
    moments = inputs.T @ inputs
    moments += (1e-4 * moments.diagonal().mean() + 1e-20) * torch.eye(len(moments), device=moments.device)
    weights = curvature.prices @ listener.view(*listener.shape[:2], -1).square().sum(2)
    units, left = list[int](), list(range(len(moments)))
    weights[~healthy | (weights == 0)] = torch.inf
    for _ in range(min(count, int(weights.isfinite().sum()))):
        missed = 1 / moments[left][:, left].inverse().diagonal() if stands_in else moments.diagonal()[left]
        units.append(left.pop(int((weights[left] * missed).argmin())))
    return moments, units


def _shown(cut: Cut, hidden: str, views: Sequence[View]) -> Tensor:
    """[samples, positions, inputs]: what the hidden layer is given, on average over the views."""
    shown = [uses(cut, [hidden], view.samples, view.upper.weights)[0] for view in views]
    return shown[0]._replace(inputs=torch.stack([call.inputs.float() for call in shown]).mean(0)).rows()


def _column(cut: Cut, listener: str, task: FeatureStore, unit: int, label: int) -> Tensor:
    """The listener's weights for a unit, moved as far as they may go the way that raises the label on the task."""
    with Products([cut.weights[listener]], nudged=True) as spy:
        logits = cut.logits(next(task.batches(cut.classifier.batch_size)))
    (gradient,) = torch.autograd.grad((logits[:, label] - logits.mean(1)).sum(), spy.nudges)
    wishes, weight = gradient.float().movedim(1, -1).flatten(0, -2).sum(0), cut.classifier.weight(listener)
    limits = limits_of(weight)[:, unit]
    wishes = wishes.view(-1, *[1] * (limits.ndim - 1)) * (limits > 0)
    usual = wishes[wishes != 0].abs().median()  # A channel that hardly varies has a huge gradient.
    return weight[:, unit] + (VOICE * wishes / usual).nan_to_num(0).clamp(-1, 1) * limits
