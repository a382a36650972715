"""Choose the core and teach it the key samples (SRDW 4.2).

The model is w = w0 + mask * delta. The first fifth of the steps learns the mask with the delta, through hard
Gumbel-sigmoid gates (module risk minimisation, Eqs. 11-12); the rest trains the delta under the final mask. Throughout,
two weight steps under sampled perturbations (Eq. 13) alternate with a validation step on their bounds (Eq. 14). Each
step sees the samples through another variant of the model, and between rounds the variants are made anew.

The delta is held in white coordinates, where its length is its cost, and is kept within a radius. The radius is set
again and again, so that the core is expected to change the share of predictions that it may.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional as F

from srdw_fast import progress
from srdw_fast.ops import MaskedSGD
from srdw_fast.srdw.core.cache import View
from srdw_fast.srdw.core.candidates import Candidates
from srdw_fast.srdw.core.curvature import Curvature
from srdw_fast.srdw.core.cut import Cut, Variant
from srdw_fast.srdw.core.edits import Core, edited
from srdw_fast.srdw.core.graphs import Step, replayable
from srdw_fast.srdw.core.sparse import Site, SparseModel
from srdw_fast.srdw.core.whitening import Whitening

RATE, MOMENTUM, GATE_RATE, BOUND_RATE = 0.25, 0.8, 0.1, 0.04
"""The first is the longest step, as a share of the radius."""
SPARSITY = 0.02
ENTROPY = 0.01
REACH, UNIT_NOISE = (0.2, 0.6), (0.05, 0.2)
"""The ranges of the two kinds of bound: how far short of or past a view to go, and the noise on a layer's inputs."""
FIRST_RADIUS, MOST_GROWTH, RESIZINGS, TOLERANCE = 0.02, 3.0, 10, 1.05
MAX_SAMPLE_BATCH = 128


@dataclass(frozen=True)
class Plan:
    size: int
    """How many weights the core may hold."""
    steps: int
    rounds: int
    margin: float
    fidelity: float


def lead(logits: Tensor, labels: Tensor) -> Tensor:
    """How far each label's logit is ahead of all the other classes together."""
    labels = labels[:, None]
    return logits.gather(1, labels)[:, 0] - logits.scatter(1, labels, -torch.inf).logsumexp(1)


class Embedding:
    def __init__(
        self,
        cut: Cut,
        curvatures: Mapping[str, Curvature],
        labels: Tensor,
        candidates: Candidates,
        plan: Plan,
        views: Sequence[View],
        rehearse: Callable[[Core], Sequence[View]],
    ) -> None:
        """`rehearse` gives new views for a core. The first view is unperturbed, and the last is kept for validation."""
        self.cut, self.curvatures, self.labels, self.plan, self.rehearse = cut, curvatures, labels, plan, rehearse
        self.views, self.device, self.capturable, self.radius = views, labels.device, cut.traced, FIRST_RADIUS
        self._start(candidates)
        self.gates: Tensor | None = torch.full_like(self.white, 2.0, requires_grad=True)
        self.ranges = torch.tensor([REACH, *[UNIT_NOISE] * len(candidates.indices)], device=self.device).log().T
        self.log_bounds, self.places = self.ranges.mean(0).requires_grad_(), ["", *candidates.indices]

    def _start(self, candidates: Candidates) -> None:
        self.candidates, self.whitening = candidates, Whitening(self.curvatures, candidates.indices)
        self.white, self.delta = torch.zeros_like(candidates.limits), torch.zeros_like(candidates.limits)
        self.delta.requires_grad_()

    def run(self, cost: Callable[[Core], float], beside: Core) -> Core:
        """`cost` gives a core's cost as a multiple of what it may be. A later call repeats the last half.

        `beside` holds other edits that the model will bear.
        """
        steps = self.plan.steps
        if self.gates is None:
            with progress.steps("adjusting the core", steps - steps // 2) as begin:
                self._resize(cost)
                self._optimise(range(steps // 2, steps), cost, beside, begin)
            return self._core()
        edges = torch.linspace(steps // 5, steps, self.plan.rounds + 2).round().int().tolist()
        with progress.steps("embedding", steps) as begin:
            self._optimise(range(edges[0]), cost, beside, begin)
            self._fix_mask()
            for number, (start, stop) in enumerate(pairwise(edges)):
                if number:
                    self.views = self.rehearse(self._core())
                self._optimise(range(start, stop), cost, beside, begin)
        return self._core()

    def _model(self, variant: Variant, beside: Core) -> SparseModel:
        weights = edited(self.cut, beside, variant.weights)
        return SparseModel(self.cut, self.candidates.indices, Variant(weights, variant.floor))

    def _core(self) -> Core:
        indices, weight = self.candidates.indices, self.cut.classifier.weight
        parts = zip(indices.items(), self.delta.detach().split([*map(len, indices.values())]), strict=True)
        return {name: (at, weight(name).take(at) + delta) for (name, at), delta in parts}

    def _optimise(self, steps: range, cost: Callable[[Core], float], beside: Core, begin: progress.Step) -> None:
        models, gates = [self._model(view.upper, beside) for view in self.views], self.gates
        weights = MaskedSGD([self.white], [self.candidates.limits > 0], 1, MOMENTUM)
        gating = None if gates is None else torch.optim.Adam([gates], GATE_RATE, eps=1e-12, fused=True)
        bounds = torch.optim.Adam([self.log_bounds], BOUND_RATE, fused=True)
        trainers = [self._compiled(partial(self._train, model, view)) for view, model in enumerate(models[:-1])]
        validate, interval = self._compiled(partial(self._validate, models[-1])), -(-self.plan.steps // RESIZINGS)
        for step in steps:
            begin("" if gates is None else "choosing the core")
            if (step - steps.start) % interval == interval // 2:
                self._resize(cost)
            gradient, *gate_gradient = trainers[step % len(trainers)]()
            pinned = (self.delta.abs() >= self.candidates.limits) & (gradient * self.delta <= 0)
            gradient = self.whitening.back(gradient.masked_fill(pinned, 0)) + self.plan.fidelity * self.white
            left = (steps.stop - step) / len(steps)
            self.white.grad = F.normalize(gradient, dim=0, eps=1e-30) * (1 - MOMENTUM)
            weights.param_groups[0]["lr"] = RATE * self.radius * left**1.5
            weights.step()
            self._project()
            if gates is not None and gating:
                (gates.grad,) = gate_gradient
                gating.step()
            if step % 2:
                (self.log_bounds.grad,) = validate()
                bounds.step()
                self.log_bounds.detach().clamp_(*self.ranges)
        for _ in range(RESIZINGS):
            if gates is not None or self._resize(cost, most_growth=1) < TOLERANCE:
                break

    def _resize(self, cost: Callable[[Core], float], most_growth: float = MOST_GROWTH) -> float:
        """Gives the cost before. It grows as the length or, where units wake, up to its cube, so the root is taken."""
        found = cost(self._core())
        self.radius = float(self.white.norm()) / max(found**0.5, 1 / most_growth) or self.radius
        self._project()
        return found

    @torch.no_grad()
    def _project(self) -> None:
        self.white.mul_((self.radius / self.white.norm().clamp_min(1e-30)).clamp_max(1))
        self.delta.copy_(self.whitening(self.white).clamp_(-self.candidates.limits, self.candidates.limits))

    def _compiled(self, step: Step) -> Step:
        compiled = replayable(step, self.device) if self.capturable else step
        self.capturable = compiled is not step  # All steps run the same layers, so one refusal stands for all.
        return compiled

    def _train(self, model: SparseModel, view: int) -> Sequence[Tensor]:
        """Eq. 13: the gradients of the delta and, while there are any, of the gates."""
        delta, loss, free = self.delta, torch.zeros((), device=self.device), [self.delta]
        if self.gates is not None:
            noise = torch.rand_like(self.gates).logit(1e-6)
            soft = (self.gates + noise).sigmoid().masked_fill(self.candidates.required, 1)
            delta, free = delta * ((soft > 0.5) + soft - soft.detach()), [self.delta, self.gates]
            loss = SPARSITY * F.relu(soft.sum() / self.plan.size - 1)
        leads = self._perturbed_leads(model, delta, view, self.log_bounds.detach().exp())
        return torch.autograd.grad(loss + F.softplus(self.plan.margin - leads, beta=3).square().mean(), free)

    def _validate(self, model: SparseModel) -> Sequence[Tensor]:
        """Eq. 14's gradient, on a view that training never sees. A distribution's entropy grows as its log bound."""
        leads = self._perturbed_leads(model, self.delta.detach(), -1, self.log_bounds.exp())
        return torch.autograd.grad(F.softplus(-leads).mean() - ENTROPY * self.log_bounds.sum(), [self.log_bounds])

    def _perturbed_leads(self, model: SparseModel, delta: Tensor, view: int, bounds: Tensor) -> Tensor:
        samples = torch.rand(len(self.labels), device=self.device).argsort()[:MAX_SAMPLE_BATCH]
        reach = 1 + bounds[0] * (2 * torch.rand(len(samples), device=self.device) - 1)
        features = [
            one.lerp(other, reach.view(-1, *[1] * (one.ndim - 1)).to(one.dtype)) if one.is_floating_point() else one
            for one, other in zip(self.views[0].samples[samples], self.views[view].samples[samples], strict=True)
        ]

        def disturb(site: Site, inputs: Tensor) -> Tensor:
            """Scale each input unit of each image, which is to scale that unit's column of weights."""
            shape = [len(inputs), *[1] * (inputs.ndim - 1)]
            shape[1 if site.working.ndim == 4 else -1] = site.working.shape[1]
            noise = bounds[self.places.index(site.name)] * torch.randn(shape, device=self.device)
            return inputs * (1 + noise).to(inputs.dtype)

        return lead(model.with_delta(delta)(features, disturb), self.labels[samples])

    @torch.no_grad()
    def _fix_mask(self) -> None:
        """Keep the candidates whose gates stayed open and whose changes carry the most, and start again with those."""
        assert self.gates is not None
        candidates = self.candidates
        worth = (self.gates.sigmoid() * self.delta.square() * candidates.worth).masked_fill(
            candidates.required, torch.inf
        )
        best = worth.where(candidates.limits > 0, -1).topk(min(self.plan.size, int((candidates.limits > 0).sum())))
        self.gates = None
        self._start(candidates.only(torch.zeros_like(candidates.required).index_fill_(0, best.indices, True)))
