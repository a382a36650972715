"""Choose the core and teach it the key samples (SRDW 4.2).

The model is w = w0 + mask * delta. The first third of the steps learns the mask with the delta, through hard
Gumbel-sigmoid gates (module risk minimisation, Eqs. 11-12); the rest trains the delta under the final mask. Throughout,
two weight steps under sampled perturbations (Eq. 13) alternate with a validation step on their bounds (Eq. 14). Each
step sees the samples through another variant of the model, and between rounds the variants are made anew.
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
from srdw_fast.srdw.core.cache import Cache, View
from srdw_fast.srdw.core.candidates import Candidates
from srdw_fast.srdw.core.cut import Cut
from srdw_fast.srdw.core.graphs import Step, replayable
from srdw_fast.srdw.core.objective import drift, lead
from srdw_fast.srdw.core.rehearsal import Core
from srdw_fast.srdw.core.sparse import Site, SparseModel

RATE, GATE_RATE, BOUND_RATE = 0.08, 0.2, 0.02
BETAS = (0.9, 0.99)
MAX_CHANGE = 10.0
"""In units of the tensor's RMS. Larger changes stand out, and stretch a quantiser's range."""
SPARSITY = 0.02
DECAY = 0.5
"""Eq. 12's squared distance from the original weights."""
ENTROPY = 0.01
REACH, UNIT_NOISE = (0.2, 0.6), (0.05, 0.2)
"""The ranges of the two kinds of bound: how far short of or past a view to go, and the noise on a layer's inputs."""
MIN_PRESSURE = 0.1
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
    pressure: float


class Embedding:
    def __init__(
        self,
        cut: Cut,
        cache: Cache,
        decoys: Cache | None,
        labels: Tensor,
        candidates: Candidates,
        plan: Plan,
        views: Sequence[View],
        rehearse: Callable[[Core], Sequence[View]],
    ) -> None:
        """`rehearse` gives new views for a core. The first view is unperturbed, and the last is kept for validation."""
        self.cache, self.labels, self.candidates, self.plan, self.rehearse = cache, labels, candidates, plan, rehearse
        self.model, self.decoys = SparseModel(cut, candidates.indices), decoys
        self._adopt(views)
        self.device, self.capturable = labels.device, cut.traced
        self.change = torch.zeros_like(candidates.units, requires_grad=True)
        self.gates = torch.full_like(candidates.units, 2.0, requires_grad=True)
        self.mask = torch.ones_like(candidates.required)
        # Lagrange multipliers: each sample presses only as hard as it must to hold its margin.
        self.pressure = torch.ones(len(labels), device=self.device)
        self.limits = torch.tensor([REACH, *[UNIT_NOISE] * len(self.model.sites)], device=self.device).log().T
        self.log_bounds = self.limits.mean(0).requires_grad_()

    def run(self) -> Core:
        choosing = self.plan.steps // 3
        edges = torch.linspace(choosing, self.plan.steps, max(self.plan.rounds, 1) + 1).round().int().tolist()
        with progress.steps("embedding", self.plan.steps) as begin:
            self._optimise(range(choosing), True, begin)
            self._fix_mask()
            for start, stop in pairwise(edges):
                if self.plan.rounds:
                    self._adopt(self.rehearse(self._core()))
                self._optimise(range(start, stop), False, begin)
        return self._core()

    def _adopt(self, views: Sequence[View]) -> None:
        self.samples = [view.samples for view in views]
        self.variants = [SparseModel(self.model.cut, self.candidates.indices, view.upper) for view in views]

    def _core(self) -> Core:
        deltas = (self.change.detach() * self.candidates.units).split(self.model.sizes)
        return {
            site.name: (site.indices[kept], (site.old + delta)[kept])
            for site, delta, kept in zip(self.model.sites, deltas, self.mask.split(self.model.sizes), strict=True)
            if kept.any()
        }

    def _optimise(self, steps: range, gated: bool, begin: progress.Step) -> None:
        weights = MaskedAdam([self.change], [self.mask.clone()], lr=RATE, betas=BETAS, eps=1e-12)
        gates = torch.optim.Adam([self.gates], GATE_RATE, BETAS, eps=1e-12, fused=True)
        bounds = torch.optim.Adam([self.log_bounds], BOUND_RATE, fused=True)
        trainers = [self._compiled(partial(self._train, view, gated)) for view in range(len(self.samples) - 1)]
        validate = self._compiled(self._validate)
        for step in steps:
            begin("choosing the core" if gated else "")
            warm_up, cool_down = (step - steps.start + 1) / 10, 2 * (1 - step / self.plan.steps)
            weights.param_groups[0]["lr"] = RATE * min(warm_up, 1, cool_down)
            samples, shortfall, self.change.grad, *gate_gradient = trainers[step % len(trainers)]()
            weights.step()
            if gated:
                (self.gates.grad,) = gate_gradient
                gates.step()
            if step % 2:
                (self.log_bounds.grad,) = validate()
                bounds.step()
            with torch.no_grad():
                self.change.clamp_(-MAX_CHANGE, MAX_CHANGE)
                self.log_bounds.clamp_(*self.limits)
                growth = (shortfall.clamp(-1, 1) * 20 / self.plan.steps).exp()
                self.pressure[samples] = (self.pressure[samples] * growth).clamp(MIN_PRESSURE, self.plan.pressure)

    def _compiled(self, step: Step) -> Step:
        compiled = replayable(step, self.device) if self.capturable else step
        self.capturable = compiled is not step  # All steps run the same layers, so one refusal stands for all.
        return compiled

    def _train(self, view: int, gated: bool) -> Sequence[Tensor]:
        """Eq. 13: the key samples drawn, how far each falls short of the margin, and the gradients."""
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
        samples, leads = self._perturbed_leads(change, view, self.log_bounds.detach().exp())
        shortfall = self.plan.margin - leads

        def drift_on(cache: Cache, batch: int) -> Tensor:
            images = torch.randint(cache.task.count, (batch,), device=self.device)
            return drift(logits(cache.task[images]), cache.task_logits[images])

        if self.decoys:
            loss = loss + self.plan.locality * drift_on(self.decoys, DECOY_BATCH)
        loss = (
            loss
            + (self.pressure[samples] * F.softplus(shortfall, beta=3)).mean()
            + self.plan.fidelity * drift_on(self.cache, self.plan.task_batch)
            + DECAY * change.square().mean()
        )
        return samples, shortfall.detach(), *torch.autograd.grad(loss, [self.change, self.gates][: 1 + gated])

    def _validate(self) -> Sequence[Tensor]:
        """Eq. 14's gradient, on a view that training never sees. A distribution's entropy grows as its log bound."""
        _, leads = self._perturbed_leads(self.change.detach(), -1, self.log_bounds.exp())
        return torch.autograd.grad(F.softplus(-leads).mean() - ENTROPY * self.log_bounds.sum(), [self.log_bounds])

    def _perturbed_leads(self, change: Tensor, view: int, bounds: Tensor) -> tuple[Tensor, Tensor]:
        model, samples = (
            self.variants[view],
            torch.rand(len(self.labels), device=self.device).argsort()[:MAX_SAMPLE_BATCH],
        )
        reach = 1 + bounds[0] * (2 * torch.rand(len(samples), device=self.device) - 1)
        features = [
            clean.lerp(moved, reach.view(-1, *[1] * (clean.ndim - 1)).to(clean.dtype))
            if clean.is_floating_point()
            else clean
            for clean, moved in zip(self.samples[0][samples], self.samples[view][samples], strict=True)
        ]

        def disturb(site: Site, inputs: Tensor) -> Tensor:
            """Scale each input unit of each image, which is to scale that unit's column of weights."""
            shape = [len(inputs), *[1] * (inputs.ndim - 1)]
            shape[1 if site.working.ndim == 4 else -1] = site.working.shape[1]
            noise = bounds[1 + model.sites.index(site)] * torch.randn(shape, device=self.device)
            return inputs * (1 + noise).to(inputs.dtype)

        return samples, lead(model.with_delta(change * self.candidates.units)(features, disturb), self.labels[samples])

    @torch.no_grad()
    def _fix_mask(self) -> None:
        """Keep the candidates whose gates stayed open and whose changes carry the most."""
        worth = self.gates.sigmoid() * self.change.abs() * self.candidates.sensitivity
        best = worth.masked_fill(self.candidates.required, torch.inf).topk(min(self.plan.size, len(worth))).indices
        self.mask.zero_()[best] = True
        self.change.mul_(self.mask)
