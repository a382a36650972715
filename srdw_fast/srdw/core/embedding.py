"""Choose the core and teach it the key samples (SRDW 4.2).

The model is w = w0 + mask * delta. The first fifth of the steps learns the mask with the delta, through hard
Gumbel-sigmoid gates (module risk minimisation, Eqs. 11-12); the rest trains the delta under the final mask. Throughout,
two weight steps under sampled perturbations (Eq. 13) alternate with a validation step on their bounds (Eq. 14). Each
step sees the samples through another variant of the model, and between rounds the variants are made anew.

The weight of fidelity is a Lagrange multiplier: it rises while the core changes more predictions than the plan allows.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional as F

from srdw_fast import progress
from srdw_fast.ops import MaskedAdam
from srdw_fast.srdw.core.cache import Cache, FeatureStore, View
from srdw_fast.srdw.core.candidates import Candidates
from srdw_fast.srdw.core.conditioning import Conditioner
from srdw_fast.srdw.core.cut import Cut, Features, Variant
from srdw_fast.srdw.core.graphs import Step, replayable
from srdw_fast.srdw.core.objective import drift, lead, unit_drift
from srdw_fast.srdw.core.rehearsal import Core
from srdw_fast.srdw.core.sparse import Site, SparseModel

RATE, GATE_RATE, BOUND_RATE = 0.02, 0.2, 0.02
USUAL_STEPS = 500
"""A shorter run takes longer steps."""
AVERAGES = 24
"""The core is the running mean of about one in this many of the steps, which is free of their noise."""
BETAS = (0.9, 0.99)
MAX_CHANGE = 10.0
"""In units of the tensor's RMS. Larger changes stand out, and stretch a quantiser's range."""
SPARSITY = 0.02
DECAY = 0.5
"""Eq. 12's squared distance from the original weights."""
ENTROPY = 0.01
REACH, UNIT_NOISE = (0.2, 0.6), (0.05, 0.2)
"""The ranges of the two kinds of bound: how far short of or past a view to go, and the noise on a layer's inputs."""
SILENCE = 0.01
"""The weight, beside the logits' drift, of the drift inside the core's layers."""
MOST_BLEND = 0.4
"""How far a task image's features are moved towards another's."""
UNSURE_SHARE = 0.15
FIDELITY_RATE, MOST_FIDELITY = 20.0, 4.0
"""How fast the weight of fidelity follows the changed predictions, over all steps, and by what factor it may rise.

It overshoots, and falls slowly. So it rises further only once a finished copy has failed its checks.
"""
MAX_SAMPLE_BATCH, DECOY_BATCH = 128, 24


@dataclass(frozen=True)
class Plan:
    size: int
    """How many weights the core may hold."""
    steps: int
    rounds: int
    task_batch: int
    margin: float
    fidelity: float
    locality: float
    changes: float
    """The share of predictions that may change."""


class Embedding:
    def __init__(
        self,
        cut: Cut,
        cache: Cache,
        unsure: Tensor,
        decoys: FeatureStore | None,
        labels: Tensor,
        candidates: Candidates,
        plan: Plan,
        views: Sequence[View],
        rehearse: Callable[[Core], Sequence[View]],
    ) -> None:
        """`rehearse` gives new views for a core. The first view is unperturbed, and the last is kept for validation.

        `unsure` lists the UNSURE_SHARE of a domain's images whose predictions are the first to change. The core is
        judged on them, and so is not taught on them.
        """
        self.cache, self.labels, self.candidates, self.plan, self.rehearse = cache, labels, candidates, plan, rehearse
        self.cut, self.unsure, self.decoys, self.views = cut, unsure, decoys, views
        images = torch.arange(cache.task.count, device=unsure.device)
        self.taught = images[~torch.isin(images, unsure)]
        self._build({})
        self.device, self.capturable = labels.device, cut.traced
        self.change = torch.zeros_like(candidates.units, requires_grad=True)
        self.average = torch.zeros_like(candidates.units)
        self.gates = torch.full_like(candidates.units, 2.0, requires_grad=True)
        self.mask = torch.ones_like(candidates.required)
        self.conditioned: Callable[[Tensor], Tensor] = lambda vector: vector
        self.chosen, self.strength, self.strictness = False, 1.0, torch.ones((), device=self.device)
        self.limits = torch.tensor([REACH, *[UNIT_NOISE] * len(self.model.sites)], device=self.device).log().T
        self.log_bounds = self.limits.mean(0).requires_grad_()

    def run(self, strength: float = 1.0, beside: Core | None = None) -> Core:
        """A later call takes the last third of the steps again. `strength` multiplies the predictions that may change.

        `beside` holds other edits that the model will bear. The core keeps their effect, and counts its changes.
        """
        self.strictness.mul_((self.strength / strength) ** 2)
        self.strength, steps = strength, self.plan.steps
        self._build(beside or {})
        if self.chosen:
            with progress.steps("adjusting the core", steps - steps * 2 // 3) as begin:
                self._optimise(range(steps * 2 // 3, steps), begin)
            return self._core()
        edges = torch.linspace(steps // 5, steps, self.plan.rounds + 2).round().int().tolist()
        with progress.steps("embedding", steps) as begin:
            self._optimise(range(edges[0]), begin)
            self._fix_mask()
            for number, (start, stop) in enumerate(pairwise(edges)):
                if number:
                    self.views = self.rehearse(self._core())
                    self._build(beside or {})
                self._optimise(range(start, stop), begin)
        return self._core()

    def _build(self, beside: Core) -> None:
        def model(variant: Variant) -> SparseModel:
            weights = dict(variant.weights)
            for name, (indices, values) in beside.items():
                indices, old = indices.to(weights[name].device), self.cut.classifier.weight(name)
                change = (values.to(old) - old.take(indices)).to(weights[name].dtype)
                weights[name] = weights[name].clone().put_(indices, change, accumulate=True)
            return SparseModel(self.cut, self.candidates.indices, Variant(weights, variant.floor))

        self.model, self.variants = model(Variant(self.cut.weights)), [model(view.upper) for view in self.views]
        self.original = model(Variant(self.cut.weights)).with_delta(torch.zeros_like(self.candidates.units))

    def _core(self) -> Core:
        deltas = (self.average * self.candidates.units).split(self.model.sizes)
        return {
            site.name: (site.indices[kept], (site.old + delta)[kept])
            for site, delta, kept in zip(self.model.sites, deltas, self.mask.split(self.model.sizes), strict=True)
            if kept.any()
        }

    def _optimise(self, steps: range, begin: progress.Step) -> None:
        gated, move = not self.chosen, torch.zeros_like(self.change, requires_grad=True)
        weights = MaskedAdam([move], [self.mask.clone()], lr=RATE, betas=BETAS, eps=1e-12)
        gates = torch.optim.Adam([self.gates], GATE_RATE, BETAS, eps=1e-12, fused=True)
        bounds = torch.optim.Adam([self.log_bounds], BOUND_RATE, fused=True)
        trainers = [self._compiled(partial(self._train, view, gated)) for view in range(len(self.views) - 1)]
        validate = self._compiled(self._validate)
        rate = RATE * min(4, max(1, USUAL_STEPS / self.plan.steps) ** 0.5)
        for step in steps:
            begin("choosing the core" if gated else "")
            warm_up, cool_down = (step - steps.start + 1) / 10, 2 * (1 - step / self.plan.steps)
            weights.param_groups[0]["lr"] = rate * min(warm_up, 1, cool_down)
            gradient, *gate_gradient = trainers[step % len(trainers)]()
            move.grad = self.conditioned(gradient)
            weights.step()
            if gated:
                (self.gates.grad,) = gate_gradient
                gates.step()
            if step % 2:
                self.log_bounds.grad, changed = validate()
                bounds.step()
                if step >= self.plan.steps // 4:  # Before that, the core is still settling into its mask.
                    self._tighten(changed)
            with torch.no_grad():
                # A stricter run takes shorter steps, or their noise alone would keep it over its budget.
                length = self.strictness.clamp_min(1) ** -0.2
                self.change.add_(self.conditioned(move) * length).clamp_(-MAX_CHANGE, MAX_CHANGE)
                self.average.lerp_(self.change, min(1, AVERAGES / self.plan.steps))
                move.zero_()
                self.log_bounds.clamp_(*self.limits)

    def _tighten(self, changed: Tensor) -> None:
        over = (changed / (self.strength * self.plan.changes) - 1).clamp_max(2)
        self.strictness.mul_((over * FIDELITY_RATE / max(self.plan.steps, 100)).exp())
        self.strictness.clamp_(self.strength**-2, MOST_FIDELITY / self.strength ** (4 if self.strength < 1 else 2))

    def _compiled(self, step: Step) -> Step:
        compiled = replayable(step, self.device) if self.capturable else step
        self.capturable = compiled is not step  # All steps run the same layers, so one refusal stands for all.
        return compiled

    def _train(self, view: int, gated: bool) -> Sequence[Tensor]:
        """Eq. 13: the gradients of the change and, while they count, of the gates."""
        change, loss = self.change, torch.zeros((), device=self.device)
        if gated:
            soft = (
                (self.gates + torch.rand_like(self.gates).logit(1e-6))
                .sigmoid()
                .masked_fill(self.candidates.required, 1)
            )
            change = change * ((soft > 0.5) + soft - soft.detach())
            loss = SPARSITY * F.relu(soft.sum() / self.plan.size - 1)
        logits = self.model.with_delta(change * self.candidates.units)
        leads = self._perturbed_leads(change, view, self.log_bounds.detach().exp())
        if self.decoys:
            images = torch.randint(self.decoys.count, (DECOY_BATCH,), device=self.device)
            loss = loss + self.plan.locality * drift(logits(self.decoys[images]), self.original(self.decoys[images]))
        loss = (
            loss
            + F.softplus(self.plan.margin - leads, beta=3).square().mean()
            + self.plan.fidelity * self.strictness * self._drift(logits)
            + DECAY * change.square().mean()
        )
        return torch.autograd.grad(loss, [self.change, self.gates][: 1 + gated])

    def _drift(self, logits: Callable[..., Tensor]) -> Tensor:
        """How far a batch of the task has moved.

        The core must be silent on the task in each layer. Changes that only cancel further up, or hide below a ReLU,
        come out when batch norms are recalibrated or the model is trained.
        """
        task, size, before, after = self.cache.task, self.plan.task_batch, list[Tensor](), list[Tensor]()
        # On the images themselves, the core would learn its way round the few close calls, and change new ones instead.
        ones, others = (task[at] for at in self.taught[torch.randint(len(self.taught), (2, size), device=self.device)])
        blends = _blended(ones, others, MOST_BLEND * torch.rand(size, device=self.device))

        def watch(seen: list[Tensor], site: Site, outputs: Tensor) -> None:
            if site.name != self.cut.classifier.head:
                seen.append(site.units(outputs))

        with torch.no_grad():
            original = self.original([f.clone() for f in blends], watch=partial(watch, before))
        found = logits(blends, watch=partial(watch, after))
        inner = sum(unit_drift(new, old) for new, old in zip(after, before, strict=True))
        return drift(found, original) + SILENCE * inner

    @torch.no_grad()
    def _changed(self) -> Tensor:
        """An estimate of the share of predictions that the core so far changes, in the least sure domain."""
        images = self.unsure[torch.randint(len(self.unsure), (self.plan.task_batch,), device=self.device)]
        found = self.model.with_delta(self.average * self.candidates.units)(self.cache.task[images])
        return (found.argmax(1) != self.cache.task_logits[images].argmax(1)).float().mean() * UNSURE_SHARE

    def _validate(self) -> Sequence[Tensor]:
        """Eq. 14's gradient, on a view that training never sees, and the changed predictions.

        A distribution's entropy grows as its log bound.
        """
        leads = self._perturbed_leads(self.change.detach(), -1, self.log_bounds.exp())
        loss = F.softplus(-leads).mean() - ENTROPY * self.log_bounds.sum()
        return *torch.autograd.grad(loss, [self.log_bounds]), self._changed()

    def _perturbed_leads(self, change: Tensor, view: int, bounds: Tensor) -> Tensor:
        model, samples = (
            self.variants[view],
            torch.rand(len(self.labels), device=self.device).argsort()[:MAX_SAMPLE_BATCH],
        )
        reach = 1 + bounds[0] * (2 * torch.rand(len(samples), device=self.device) - 1)
        features = _blended(self.views[0].samples[samples], self.views[view].samples[samples], reach)

        def disturb(site: Site, inputs: Tensor) -> Tensor:
            """Scale each input unit of each image, which is to scale that unit's column of weights."""
            shape = [len(inputs), *[1] * (inputs.ndim - 1)]
            shape[1 if site.working.ndim == 4 else -1] = site.working.shape[1]
            noise = bounds[1 + model.sites.index(site)] * torch.randn(shape, device=self.device)
            return inputs * (1 + noise).to(inputs.dtype)

        return lead(model.with_delta(change * self.candidates.units)(features, disturb), self.labels[samples])

    @torch.no_grad()
    def _fix_mask(self) -> None:
        """Keep the candidates whose gates stayed open and whose changes carry the most."""
        worth = self.gates.sigmoid() * self.change.abs() * self.candidates.sensitivity
        best = worth.masked_fill(self.candidates.required, torch.inf).topk(min(self.plan.size, len(worth))).indices
        self.mask.zero_()[best] = True
        self.average.copy_(self.change.mul_(self.mask))
        self.chosen, self.conditioned = True, Conditioner(self.cut, self.cache, self.model.sites, self.mask)


def _blended(ones: Features, others: Features, shares: Tensor) -> Features:
    """Each image's features, moved by its share of the way to another's."""
    return [
        one.lerp(other, shares.view(-1, *[1] * (one.ndim - 1)).to(one.dtype)) if one.is_floating_point() else one
        for one, other in zip(ones, others, strict=True)
    ]
