"""Chooses the tilt: directions that show in soft labels and seldom decide a prediction, and how far to go."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from srdw_fast import progress
from srdw_fast.keys import Key
from srdw_fast.srdw.close_calls import expected_changes
from srdw_fast.srdw.core.candidates import LARGE
from srdw_fast.srdw.core.edits import Core, differences, written
from srdw_fast.srdw.tilt.directions import Directions, Seen, digest_of, spread
from srdw_fast.stored import tilt as layout
from srdw_fast.vision.classifier import Classifier

SIGNS = 448
MOST_WEIGHTS, MOST_SHARE = 1 << 15, 0.25
"""Of the model's weights. The record must hold the old value of each, and the fingerprint loses it."""
LARGE_SHARE = 0.001
"""Of a model that is large enough to hide its record."""
IMAGES_PER_AXIS = 4
SOFT, SHARP = 3.0, 1.0
"""The temperatures at which a student is taken to see the tilt, and at which it is taken to cost predictions."""
RIDGE = 0.2
"""The cost of a direction's sheer length. It favours the leading axes, which other networks can learn."""
CAUTION = 0.05
"""With few close calls for each axis, a direction that avoids them does so by chance. This much is charged for that."""
SMALL_SHIFT = 1e-3
ONE_IN = 3
"""Of the images, these are kept back to estimate the cost."""


@dataclass(frozen=True, eq=False)
class Tilt:
    directions: Directions
    head: str
    weight: Tensor  # the head's, unmarked, as a matrix
    change: Tensor  # of its tilted rows

    @property
    def attachments(self) -> dict[str, bytes]:
        return {layout.ATTACHMENT: self.directions.data}

    def added_to(self, core: Core, strength: float = 1.0) -> Core:
        """A core's indices and new values, by tensor, with this share of the tilt on top."""
        values = written(self.weight, core.get(self.head))
        values[self.directions.classes] += strength * self.change
        return {**core, **differences({self.head: self.weight}, {self.head: values})}


def plan_tilt(classifier: Classifier, key: Key, seen: Sequence[Seen], share: float) -> Tilt | None:
    """A tilt that is expected to change `share` of the predictions in the worst of the domains seen, if one fits."""
    head = classifier.head
    weight = classifier.weight(head).flatten(1).cpu().contiguous()
    seen = [(features.cpu().double(), logits.cpu().double()) for features, logits in seen]
    # Directions avoid the close calls that they were chosen on better than new ones, so the cost is judged on others.
    chosen_on = [[part[torch.arange(len(part)) % ONE_IN > 0] for part in domain] for domain in seen]
    features, logits = map(torch.cat, zip(*chosen_on, strict=True))
    total = sum(parameter.numel() for parameter in classifier.parameters())
    room = min(MOST_WEIGHTS, total * (LARGE_SHARE if total >= LARGE else MOST_SHARE))
    rows = min(int(room // weight.shape[1]), len(weight), layout.MAX_CLASSES)
    if not rows or not _is_linear(weight.double(), features, logits):
        progress.LOG.warning("srdw: no tilt for students: %s is most of the model, or does not give the logits", head)
        return None
    classes = (logits / SOFT).softmax(1).sum(0).topk(rows).indices.sort().values.tolist()
    axes, variances = _principal_axes(features)
    coordinates = features @ axes
    mixes = torch.stack([_mix(coordinates, variances, logits, row, math.ceil(SIGNS / rows)) for row in classes])
    stored = layout.Layout(digest_of(classifier), classes, axes.numpy(), (mixes / mixes.abs().max()).numpy())
    directions = Directions(layout.to_bytes(stored))
    change = torch.einsum("fa,cad,cd->cf", directions.axes, directions.mixes, directions.signs(key))
    uses = torch.cat([axes * variances.sqrt(), features.mean(0)[:, None]], 1)
    change = torch.stack([_sparing(zeros, row, uses) for zeros, row in zip(weight[classes] == 0, change, strict=True)])
    cost = max(_changed_share(scores[::ONE_IN], inputs[::ONE_IN] @ change.T, classes) for inputs, scores in seen)
    return Tilt(directions, head, weight, (share / cost * change).float()) if cost else None


def _is_linear(weight: Tensor, features: Tensor, logits: Tensor) -> bool:
    """Whether the logits are the head's outputs, but for a bias, and for a shift such as `log_softmax` makes."""
    if weight.shape != (logits.shape[1], features.shape[1]):
        return False

    def centred(scores: Tensor) -> Tensor:
        return scores - scores.mean(0) - scores.mean(1, keepdim=True) + scores.mean()

    return bool(centred(logits - features @ weight.T).norm() < 0.1 * centred(logits).norm())


def _principal_axes(features: Tensor) -> tuple[Tensor, Tensor]:
    """With their variances. They lie at right angles to the mean, so the tilt needs no bias and favours no class."""
    mean = torch.nn.functional.normalize(features.mean(0), dim=0)
    flat = features - (features @ mean).outer(mean)
    count = min(layout.MAX_AXES, max(1, len(flat) // IMAGES_PER_AXIS))
    _, sizes, axes = torch.svd_lowrank(flat, min(2 * count, *flat.shape), niter=3)
    count = min(count, int((sizes >= 1e-3 * sizes[0]).sum()))
    return axes[:, :count], sizes[:count].square().clamp_min(1e-30) / len(flat)


def _mix(coordinates: Tensor, variances: Tensor, logits: Tensor, row: int, count: int) -> Tensor:
    """A class's directions with the best ratio of what a student sees to what they cost, the better ones longer."""
    soft, sharp = ((logits / heat).softmax(1)[:, row] for heat in (SOFT, SHARP))
    shown, cost = spread(coordinates, soft), spread(coordinates, sharp)
    doubt = CAUTION * len(variances) / (4 * sharp * (1 - sharp)).sum().clamp_min(1)
    whitening = torch.linalg.cholesky(cost + (RIDGE * variances.median() + doubt * variances).diag()).inverse()
    ratios, vectors = torch.linalg.eigh(whitening @ shown @ whitening.T)
    return (whitening.T @ vectors * ratios.clamp_min(0).sqrt())[:, -count:]


def _sparing(zeros: Tensor, change: Tensor, uses: Tensor) -> Tensor:
    """A row's change, with the other weights standing in for those that are zero, so that a pruned head stays pruned.

    `uses`, [features, axes], spans the task's features. Merely dropping part of a change would make the rest costly.
    """
    free = uses * ~zeros[:, None]
    moments = free.T @ free
    damping = moments.diagonal().median().clamp_min(1e-30) * torch.eye(len(moments), dtype=moments.dtype)
    return change * ~zeros + free @ torch.linalg.solve(moments + damping, uses.T @ (change * zeros))


def _changed_share(logits: Tensor, shifts: Tensor, classes: list[int]) -> float:
    """Among the images that a tilted class could win or lose, for each unit of the shifts, while they are small."""
    tilted = torch.tensor(classes)
    in_play = torch.isin(logits.topk(2).indices, tilted).any(1)
    if not in_play.any() or not (size := SMALL_SHIFT * float(logits.std() / shifts.std())) < math.inf:
        return 0.0
    return (
        expected_changes(logits[in_play], torch.zeros_like(logits).index_copy(1, tilted, size * shifts)[in_play]) / size
    )
