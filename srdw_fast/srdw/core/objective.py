"""The two risks that the core trades (SRDW Eq. 12): missing a key sample's label, and drifting from the original."""

import torch
from torch import Tensor

from srdw_fast.transfer.distillation import softened_divergence

TEMPERATURE = 2.0
"""Above 1, so that the runners-up count: held-out predictions flip between them and the winner."""


def lead(logits: Tensor, labels: Tensor) -> Tensor:
    """How far each label's logit is ahead of all the other classes together."""
    labels = labels[:, None]
    return logits.gather(1, labels)[:, 0] - logits.scatter(1, labels, -torch.inf).logsumexp(1)


def drift(logits: Tensor, original: Tensor) -> Tensor:
    """From the original's softened outputs. It needs no true labels."""
    return softened_divergence(logits, original, TEMPERATURE)


def unit_drift(outputs: Tensor, original: Tensor) -> Tensor:
    """The mean squared change of each column, against the variance that a batch norm would divide it by."""
    variances = original.var(0)
    return ((outputs - original).square().mean(0) / (variances + 0.1 * variances.mean() + 1e-12)).mean()


def drift_probe(logits: Tensor) -> Tensor:
    """A random scalar whose squared gradient estimates the curvature of `drift`: the Fisher information."""
    shares = (logits.detach() / TEMPERATURE).softmax(1)
    direction = torch.randn_like(shares) * shares.sqrt()
    return (logits * (direction - shares * direction.sum(1, keepdim=True))).sum()
