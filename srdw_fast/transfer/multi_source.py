"""MDDA: multi-source distilling domain adaptation (Zhao et al.)."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from srdw_fast.errors import InputError
from srdw_fast.transfer.features import Extractor
from srdw_fast.transfer.training import Schedule, images_of, optimise, train, training
from srdw_fast.vision.classifier import logits_of
from srdw_fast.vision.pixels import Images, InputFormat

GRADIENT_PENALTY = 10.0
CRITIC_UNITS, CRITIC_RATE, CRITIC_STEPS = 128, 1e-3, 5
ENCODER_SHARE = 0.1
"""Of the schedule's rate. No label holds the encoder in place while it adapts, so it must move slowly."""


class Ensemble(nn.Module):
    """The log of a weighted mean of its members' class probabilities."""

    log_weights: Tensor

    def __init__(self, members: Sequence[nn.Module], weights: Tensor) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        self.register_buffer("log_weights", (weights / weights.sum()).clamp_min(1e-30).log())

    def forward(self, inputs: Tensor) -> Tensor:
        votes = torch.stack([logits_of(member(inputs)).log_softmax(1) for member in self.members], dim=2)
        return (votes + self.log_weights).logsumexp(2)


def mdda(
    model: nn.Module,
    sources: Any,
    target: Any,
    schedule: Schedule | None = None,
    *,
    input_format: InputFormat | None = None,
) -> nn.Module:
    """A copy for each source, adapted to the unlabelled target. A list of several sources gives their `Ensemble`.

    For each source, half of the steps train on its labels and half adapt the encoder. The head is then refitted.
    """
    listed = isinstance(sources, list | tuple) and not any(isinstance(item, tuple | Tensor) for item in sources)
    if listed and not sources:
        raise InputError("sources must hold at least one dataset")
    schedule = schedule or Schedule()
    half, members, gaps = replace(schedule, steps=-(-schedule.steps // 2)), [], []
    given = [images_of(model, source, input_format, "source") for source in (sources if listed else [sources])]
    unlabelled = images_of(model, target, given[0].format, "target")
    for source in given:
        member, gap = _adapted(train(model, source, half), source, unlabelled, half)
        members.append(member)
        gaps.append(gap)
    return members[0] if len(members) == 1 else Ensemble(members, (-(torch.stack(gaps) ** 2) / 2).softmax(0)).eval()


def _adapted(model: nn.Module, source: Images, target: Images, schedule: Schedule) -> tuple[nn.Module, Tensor]:
    """Stages 2 and 3, and the Wasserstein distance that remains."""
    with training(model, schedule):
        learner, size = Extractor(model, source), schedule.batch
        source = source.subset(torch.randperm(len(source))[: schedule.steps * size])
        learner.model.eval()
        fixed, labels = learner.features(source, size), source.labels.to(learner.device)
        # In units of the source's spread, so that the critic's gap means the same for every network.
        unit = fixed.var(0).sum().sqrt().clamp_min(1e-12)
        critic = _Critic(fixed / unit)
        learner.train_only_norms()

        def distance(_: float) -> Tensor:
            features = learner.with_features(learner.batch(target, size)[0])[1] / unit
            critic.fit(features.detach())
            return -critic(features).mean()

        encoder = [p for p in learner.parameters() if all(p is not own for own in learner.head.parameters())]
        if not encoder:
            raise InputError("MDDA adapts the layers below the head, and this model has none that can be trained")
        optimise(encoder, distance, replace(schedule, rate=ENCODER_SHARE * schedule.rate), "MDDA: adapting")

        learner.model.eval()
        with torch.no_grad():
            scores = critic(critic.real)
            centre = critic(learner.features(target.subset(torch.randperm(len(target))[: 8 * size]), size) / unit)
            nearest = (scores - centre.mean()).abs().argsort()[: -(-len(scores) // 2)]

        def refit(_: float) -> Tensor:
            chosen = nearest[torch.randint(len(nearest), (size,))]
            return F.cross_entropy(learner.head(fixed[chosen]), labels[chosen])

        refitting = replace(schedule, rate=schedule.head_rate or schedule.rate)
        optimise(learner.head.requires_grad_().parameters(), refit, refitting, "MDDA: refitting")
        return learner.finished(), scores.mean() - centre.mean()


class _Critic(nn.Sequential):
    """Scores the source's features above the target's, as far as a slope of 1 allows."""

    def __init__(self, real: Tensor) -> None:
        super().__init__(nn.Linear(real.shape[1], CRITIC_UNITS), nn.ReLU(), nn.Linear(CRITIC_UNITS, 1), nn.Flatten(0))
        self.real = real
        self._optimiser = torch.optim.Adam(self.to(real.device).parameters(), CRITIC_RATE, (0.5, 0.9), fused=True)

    def fit(self, fake: Tensor) -> None:
        for _ in range(CRITIC_STEPS):
            real = self.real[torch.randint(len(self.real), (len(fake),))]
            between = real.lerp(fake, torch.rand(len(fake), 1, device=fake.device)).requires_grad_()
            (slope,) = torch.autograd.grad(self(between).sum(), between, create_graph=True)
            penalty = (slope.norm(dim=1) - 1).square().mean()
            self._optimiser.zero_grad()
            (self(fake).mean() - self(real).mean() + GRADIENT_PENALTY * penalty).backward()
            self._optimiser.step()
