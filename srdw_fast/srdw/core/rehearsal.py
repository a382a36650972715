"""The model as a thief might leave it: pruned, or trained further. These are the perturbations of SRDW's Eq. 13."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import count

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from srdw_fast.marks.bearers.choosing import MIN_ELEMENTS
from srdw_fast.marks.fingerprint.planning import MAX_CHANGE
from srdw_fast.srdw.core.budget import Budget
from srdw_fast.srdw.core.cut import Cut, Variant
from srdw_fast.srdw.core.edits import Core
from srdw_fast.transfer.training import Learner, Schedule, optimise
from srdw_fast.vision.matrices import matrices_of
from srdw_fast.vision.pixels import Images

PRUNING_RATES = (0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.95)
PRUNED_AGREEMENT, TUNED_AGREEMENT = 0.8, 0.6
"""The share of its predictions that a variant must keep. One that keeps fewer is of no use to a thief."""
RELATIVE_RATE = 0.06
"""Adam's, against the RMS of a typical matrix."""
NOISE_PER_CHANGE, SMALL_TENSOR_NOISE = 0.75, 0.03
"""The fingerprint leaves small tensors alone."""
WARP = 0.15
KEPT_RUNS = 9
MAGNITUDE_SAMPLE = 100_000


class Rehearsal:
    """Gives an endless series of variants: one pruned, then three trained."""

    def __init__(self, cut: Cut, domains: Sequence[Tensor], budget: Budget) -> None:
        """`domains` holds the pixels of the source, and of the target if there is one, each in random order."""
        self._cut, self._budget = cut, budget
        self.max_change = MAX_CHANGE
        """The fingerprint's. Every variant bears noise that stands for it, and for quantisation."""
        self._mixes = [*reversed(domains), torch.cat([pixels[: min(map(len, domains))] for pixels in domains])]
        self._probe = torch.cat([pixels[: budget.probe_images // len(domains)] for pixels in domains])
        self._answers = self._answers_of(cut.weights)
        matrices = matrices_of(cut.classifier.model)
        self._matrices, total = list(matrices), sum(matrix.numel() for matrix in matrices.values())
        draws = [(m, torch.randint(m.numel(), (-(-MAGNITUDE_SAMPLE * m.numel() // total),))) for m in matrices.values()]
        self._magnitudes = torch.cat([matrix.take(at.to(matrix.device)) for matrix, at in draws]).abs()
        self._most_pruning = self._bearable_pruning()
        typical = torch.stack([matrix.square().mean().sqrt() for matrix in matrices.values()]).median()
        self.rate = max(min(RELATIVE_RATE * float(typical), budget.run_rate), 1e-12)
        self._trained: list[dict[str, Tensor]] = []
        self.train({})

    def train(self, core: Core) -> None:
        """Trains the model with `core` in it. Training attacks a core, so the core must meet what it provokes."""
        for run in range(self._budget.runs):
            pixels = self._mixes[run % len(self._mixes)]
            trained, share = self._train_once(pixels, core, warp=run > 0), 1.0
            while share > 0.02 and self._agreement(self._towards(trained, share)) < TUNED_AGREEMENT:
                share /= 2
            self.rate *= share
            self._trained = [self._towards(trained, share), *self._trained[: KEPT_RUNS - 1]]

    def variants(self, number: int) -> Iterator[Variant]:
        """Made one at a time, since each is a whole model. The latest training runs come first."""
        runs = count()

        def variant(place: int) -> Variant:
            if place % 4 == 0:
                floor = self._floor(self._most_pruning * (1 - 0.4 * float(torch.rand(())) ** 2))
                return Variant(self._pruned(self._noisy(self._cut.weights), floor), floor)
            trained = self._trained[next(runs) % len(self._trained)]
            return Variant(self._noisy(self._towards(trained, 0.5 + float(torch.rand(())))))

        return map(variant, range(number))

    def _train_once(self, pixels: Tensor, core: Core, warp: bool) -> dict[str, Tensor]:
        """On labels drawn from the model's own beliefs, which surprise it as true ones would.

        Warped images stand for a new domain, in which there is something to learn.
        """
        classifier, size = self._cut.classifier, self._budget.run_batch
        pixels = pixels[torch.randperm(len(pixels))[: self._budget.run_steps * size]]
        beliefs = classifier.logits(pixels, fast=True).softmax(1).nan_to_num(1.0)
        images = Images(pixels, beliefs.multinomial(1)[:, 0].cpu(), classifier.format)
        learner = Learner(classifier.model, images)
        learner.train_only_norms(nn.Dropout)  # In training mode, some models take or return other things.
        state = {name: t.detach() for name, t in (*learner.model.named_parameters(), *learner.model.named_buffers())}
        changes = {name: (at, values - classifier.weight(name).take(at)) for name, (at, values) in core.items()}
        for name, (indices, change) in changes.items():
            state[name][torch.unravel_index(indices, state[name].shape)] += change

        def loss(_: float) -> Tensor:
            batch, labels = learner.batch(images, size)
            return F.cross_entropy(learner(_warped(batch.to(learner.device)) if warp else batch), labels)

        rate = self.rate * (0.5 + float(torch.rand(())))
        optimise(learner.parameters(), loss, Schedule(steps=self._budget.run_steps, rate=rate), "rehearsing")
        for name, (indices, change) in changes.items():
            state[name][torch.unravel_index(indices, state[name].shape)] -= change
        originals = self._cut.weights
        return {
            name: tensor.to(originals[name].dtype)
            for name, tensor in state.items()
            if tensor.is_floating_point() and tensor.isfinite().all()
        }

    def _towards(self, trained: Mapping[str, Tensor], share: float) -> dict[str, Tensor]:
        """A share above 1 goes beyond. Variances move by factors, so that they stay positive."""
        moved = dict(self._cut.weights)
        for name, new in trained.items():
            old = moved[name]
            if name.endswith("running_var"):
                moved[name] = old * (new / old.clamp_min(1e-12)) ** share
            elif old.is_floating_point() and old.isfinite().all():
                moved[name] = old.lerp(new, share)
        return moved

    def _bearable_pruning(self) -> float:
        low, high = 0, len(PRUNING_RATES)
        while high - low > 1:
            middle = (low + high) // 2
            kept = self._agreement(self._pruned(self._cut.weights, self._floor(PRUNING_RATES[middle])))
            low, high = (middle, high) if kept >= PRUNED_AGREEMENT else (low, middle)
        return PRUNING_RATES[low]

    def _floor(self, rate: float) -> float:
        return float(self._magnitudes.quantile(rate))

    def _pruned(self, weights: dict[str, Tensor], floor: float) -> dict[str, Tensor]:
        return weights | {name: F.hardshrink(weights[name], floor) for name in self._matrices}

    def _agreement(self, weights: Mapping[str, Tensor]) -> float:
        return float((self._answers_of(weights) == self._answers).float().mean())

    @torch.no_grad()
    def _answers_of(self, weights: Mapping[str, Tensor]) -> Tensor:
        cut, batches = self._cut, self._probe.split(self._cut.classifier.batch_size)
        return torch.cat([cut.logits(cut.features(batch, weights), weights).argmax(1) for batch in batches])

    def _noisy(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Uniform factors, which are drawn several times faster than normal ones."""
        noisy, noise = dict(weights), NOISE_PER_CHANGE * self.max_change
        for name, tensor in weights.items():
            if tensor.is_floating_point():
                reach = 3**0.5 * (noise if tensor.numel() >= MIN_ELEMENTS else SMALL_TENSOR_NOISE)
                noisy[name] = tensor * torch.empty_like(tensor).uniform_(1 - reach, 1 + reach)
        return noisy


def _warped(pixels: Tensor) -> Tensor:
    maps = torch.eye(2, 3, device=pixels.device) + WARP * torch.randn(len(pixels), 2, 3, device=pixels.device)
    grid = F.affine_grid(maps, list(pixels.shape), align_corners=False)
    return F.grid_sample(pixels.float(), grid, padding_mode="border", align_corners=False)
