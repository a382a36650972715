"""The losses of Eqs. 1-5. A decoder's score is positive for a 1, and the adversary's for a marked image."""

import torch.nn.functional as F
from torch import Tensor


def image_loss(cover: Tensor, marked: Tensor) -> Tensor:
    """Eq. 1."""
    return F.mse_loss(marked, cover)


def message_loss(scores: Tensor, messages: Tensor) -> Tensor:
    """Eq. 2. The paper's estimate of a bit is its score plus a half."""
    return F.mse_loss(scores + 0.5, messages)


def message_cross_entropy(scores: Tensor, messages: Tensor) -> Tensor:
    """In place of Eq. 2: it spends nothing on bits that are already safe, and makes the scores log-odds."""
    return F.binary_cross_entropy_with_logits(scores, messages)


def generator_loss(marked_scores: Tensor) -> Tensor:
    """Eq. 3, in the form whose gradient does not vanish when the adversary wins."""
    return F.softplus(marked_scores).mean()


def adversary_loss(cover_scores: Tensor, marked_scores: Tensor) -> Tensor:
    """Eq. 4, as the cross-entropy of telling covers from marked images."""
    return F.softplus(cover_scores).mean() + F.softplus(-marked_scores).mean()
