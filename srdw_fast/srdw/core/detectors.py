"""Weights with which one unit before a batch norm singles out some key samples.

On the task, its outputs keep the mean that the batch norm has stored, and no more than the variance. So the stored
statistics need no edit, and recalibrating them does not wake the unit.
"""

import torch
from torch import Tensor, nn

from srdw_fast.srdw.core.products import Product

DAMPING, SLACK = 0.4, 0.05
"""The prices of a detector's sheer length, and of its misses."""
LOUDEST = 0.6
"""The RMS of such a unit's weights at most, as a share of their limit."""
FITTINGS = 20
CLEARANCE, LEAST_THRESHOLD = 1.05, 0.25
"""A threshold is at least these multiples of the task's highest output, and of the key samples' usual one."""
LEAST_HEIGHT = 1.3
"""The key samples' usual output, against the threshold."""


class Detectors:
    """Fisher's discriminants between some key samples, each at its oddest position, and all else."""

    def __init__(self, task: Product, samples: Tensor) -> None:
        """`task` is the layer's use on the task, and `samples` its rows on the key samples."""
        rows, outputs = task.rows().float().flatten(0, 1), task.outputs.float().movedim(1, -1).flatten(0, -2)
        self._mean = rows.mean(0)
        self._task, self._biases = rows - self._mean, outputs.mean(0) - task.weight.flatten(1).float() @ self._mean
        covariance = self._task.T @ self._task / len(rows)
        covariance.diagonal().add_(DAMPING * covariance.diagonal().mean() + 1e-20)
        oddest = ((samples - self._mean).square() / covariance.diagonal()).sum(2).argmax(1)
        self._samples = samples[torch.arange(len(samples), device=samples.device), oddest] - self._mean
        wanted = torch.cat([self._mean[None], self._samples])
        solved = torch.cholesky_solve(wanted.T, torch.linalg.cholesky(covariance)).T
        self._level = solved[0] / (solved[0] @ self._mean).clamp_min(1e-20)  # It adds 1 to the mean, and little else.
        reaches = solved[1:] - (solved[1:] @ self._mean).outer(self._level)
        overlaps = reaches @ self._samples.T
        overlaps.diagonal().add_(SLACK * overlaps.diagonal().mean() + 1e-20)
        self._detectors = torch.linalg.solve(overlaps, reaches)

    def __call__(self, own: Tensor, norm: nn.BatchNorm2d, unit: int, limits: Tensor) -> tuple[Tensor, float] | None:
        """A unit's new weights and its threshold, if its `own` samples stand clear of the task."""
        assert norm.running_mean is not None and norm.running_var is not None
        mean, stored = norm.running_mean[unit] - self._biases[unit], norm.running_var[unit].sqrt()
        weights = self._detectors[own].sum(0)
        weights *= (stored / (self._task @ weights).std()).minimum(LOUDEST * limits.max() / weights.std())
        for _ in range(FITTINGS):
            weights = (weights + (mean - weights @ self._mean) * self._level).clamp(-limits, limits)
        task, drift = self._task @ weights, (weights @ self._mean - mean).abs()
        height = float((self._samples[own] @ weights).median() / task.std().maximum(stored))
        highest = float((task.max() + drift) / task.std().minimum(stored))
        threshold = max(CLEARANCE * highest, LEAST_THRESHOLD * height)
        return (weights, threshold) if height > LEAST_HEIGHT * threshold else None
