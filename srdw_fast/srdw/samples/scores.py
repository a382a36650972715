"""Reads the key samples' labels in a suspect's scores. A label that no longer wins is still higher than it was.

The readings never see the labels, so the p-value stays a true bound.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from srdw_fast.marks import chance


def score_log10_p(logits: Tensor, original: Tensor, labels: Tensor) -> float:
    """`logits` are the suspect's, [samples, classes]. A class that it did not score has -infinity."""
    least = logits.masked_fill(logits.isneginf(), torch.inf).amin(1, keepdim=True).nan_to_num(posinf=0)
    found, known = _centred(torch.where(logits.isneginf(), least - 1, logits)), _centred(original)
    rest = found - known * (found * known).sum() / known.square().sum().clamp_min(1e-300)
    readings = F.normalize(rest, dim=1) * rest.shape[1] ** 0.5
    return chance.choices(readings.nan_to_num(0, 0, 0).numpy(), labels.numpy())


def _centred(logits: Tensor) -> Tensor:
    """Less each sample's mean, which says nothing, and each class's: a model favours some on all strange images."""
    logits = logits.double() - logits.double().mean(1, keepdim=True)
    return logits - logits.mean(0)
