"""Give key samples to hidden units that no image of the task switches on, which costs the task nothing.

Such a unit is made to fire on its key sample, and to stay off on the task by a margin. The head then listens to it.
Training hardly moves a unit that never fires. A thief can cut all such units out, so they only add to the rest of the
core, which is taught without them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from srdw_fast.srdw.core.cache import FeatureStore, View, uses
from srdw_fast.srdw.core.candidates import limits_of
from srdw_fast.srdw.core.cut import Cut
from srdw_fast.srdw.core.edits import Core, differences, edited, written
from srdw_fast.srdw.core.products import Product
from srdw_fast.vision.classifier import Layer

LEAST_IMAGES = 500
"""Fewer images cannot show that a unit never fires."""
FIRING = 1e-3
"""The share of the images on which a spare unit may fire."""
LEAST_INPUTS, RIVALS = 64, 16
"""The fewest weights that a unit is given, and how many rival classes it lowers."""
STEPS, RATE = 60, 0.12
CLEARANCE = 0.12
"""How far below zero the task is kept, as a share of the key sample's height."""
SILENCE, GENTLE_STARTS = 1500.0, (0.01, 0.03)
"""The weight of that. Each fit begins with a share of it, since the whole would switch the units off for good."""
VOICES = 1.0, 0.5, 0.25
"""How loudly the head may listen, best first."""


@dataclass(frozen=True)
class Spares:
    cut: Cut
    task: FeatureStore
    hidden: str
    """The linear layer whose outputs, through a ReLU alone, are the head's inputs."""
    units: Tensor
    labels: Tensor
    owners: Tensor
    """[samples, units]: which unit fires on which. Where units or weights are few, the samples of a label share one."""
    width: int
    """How many of each unit's weights may change."""

    @classmethod
    def find(cls, cut: Cut, layers: Sequence[Layer], task: FeatureStore, labels: Tensor, size: int) -> "Spares | None":
        """Of `size` weights at most. Recalibrating a batch norm would wake such units, so none may lie between."""
        names = [layer.name for layer in layers if not layer.is_norm][-2:]
        last = [layer.name for layer in cut.classifier.layers[-2:]]
        if len(names) < 2 or names != last or task.count < LEAST_IMAGES:
            return None
        if any(cut.weights[name].ndim != 2 for name in names):
            return None
        calls = uses(cut, names, task, cut.weights, cut.classifier.batch_size)
        if len(calls) != 2 or calls[0].outputs.ndim != 2 or not torch.equal(calls[0].outputs.relu(), calls[1].inputs):
            return None
        units = ((uses(cut, names[1:], task, cut.weights)[0].inputs > 0).float().mean(0) <= FIRING).nonzero()[:, 0]
        most = min(len(units), size // (LEAST_INPUTS + RIVALS + 1))
        groups = torch.arange(len(labels)).to(labels) if most >= len(labels) else labels.unique(return_inverse=True)[1]
        owners = F.one_hot(groups)[:, :most].bool()
        units = units[torch.randperm(len(units))[: owners.shape[1]]]
        return cls(cut, task, names[0], units, labels, owners, size // len(units) - RIVALS - 1) if most else None

    @property
    def one_each(self) -> bool:
        return len(self.units) == len(self.labels)

    def added_to(self, core: Core, views: Sequence[View], lead: float, affordable: Callable[[Core], bool]) -> Core:
        """They aim to add `lead` logits to each label's lead, or less if the result is not `affordable`."""
        cut, head, units = self.cut, self.cut.classifier.head, self.units
        old = {name: cut.classifier.weight(name) for name in (self.hidden, head)}
        new = {name: written(weight, core.get(name)) for name, weight in old.items()}
        marked, classes = edited(cut, core), self.labels[self.owners.int().argmax(0)]

        # The label's row listens, and so, against it, do the rows of the classes that are best on the sample.
        logits = cut.logits(views[0].samples[torch.arange(len(self.labels)).to(units)], marked).detach()
        rivals = (self.owners.T.float() @ logits).topk(min(RIVALS, logits.shape[1])).indices
        signs = logits.new_zeros(len(units), logits.shape[1]).scatter(1, rivals, -1).scatter(1, classes[:, None], 1)
        says = signs.T * limits_of(old[head])[:, units]

        varied = (edited(cut, core, view.upper.weights) for view in views)
        shown = [uses(cut, [self.hidden], view.samples, at)[0] for view, at in zip(views, varied, strict=True)]
        room = (limits_of(old[self.hidden]) - (new[self.hidden] - old[self.hidden]).abs())[units].clamp_min(0)
        height, ordinary = lead / (2 * float(says.abs().max()) or 1), uses(cut, [self.hidden], self.task, marked)[0]
        new[self.hidden][units] += self._detectors(ordinary, shown, self.labels[:, None] != classes, room, height)
        for voice in VOICES:
            new[head][:, units] = (old[head][:, units] + voice * says).where(says != 0, new[head][:, units])
            if affordable(both := {**core, **differences(old, new)}):
                return both
        return core

    def _detectors(
        self, task: Product, views: Sequence[Product], strangers: Tensor, room: Tensor, height: float
    ) -> Tensor:
        """The changes of the units' rows. First all their weights are fitted, and then the best `width` alone."""
        inputs, ordinary = torch.stack([view.inputs for view in views]).float(), task.inputs.float()
        before, quiet = torch.stack([view.outputs for view in views])[..., self.units], task.outputs[:, self.units]
        owners, shares = self.owners / self.owners.sum(0), torch.zeros_like(room, requires_grad=True)
        use = owners.T @ inputs.abs().mean(0) + ordinary.square().mean(0).sqrt()
        for start in GENTLE_STARTS:
            optimiser = torch.optim.Adam([shares], RATE, (0.8, 0.9), eps=1e-20)
            for done in (step / STEPS for step in range(STEPS)):
                change = (shares * room).T
                keys, others = (before + inputs @ change) / height, (quiet + ordinary @ change) / height
                missed = F.relu(1 - keys).square() * owners + F.relu(keys).square() * strangers
                woken = SILENCE * start ** max(0, 1 - 1.3 * done) * F.relu(others + CLEARANCE).square()
                (shares.grad,) = torch.autograd.grad(missed.mean(0).sum() + woken.mean(0).sum(), shares)
                optimiser.param_groups[0]["lr"] = RATE * (1 - done)
                optimiser.step()
                shares.detach().clamp_(-1, 1)
            best = ((shares.detach() * room).abs() * use).topk(min(self.width, room.shape[1])).indices
            room = room * torch.zeros_like(room).scatter(1, best, 1)
        return shares.detach() * room
