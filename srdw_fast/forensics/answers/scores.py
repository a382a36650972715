"""What is left of a suspect's scores once the original's are fitted to them. Nothing here knows a key."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from srdw_fast.forensics.answers.heads import Axes

_ROUNDS = 2  # of weighing the answers by their noise
_MEMORY = 8  # degrees of freedom that the last group's noise counts for
_SIMPLER = 0.7  # a form with more freedom must leave less than this share of the misfit
_FLOOR = 0.3  # of the median noise: no answer counts as much quieter than that
_RESOLUTION = 1e-7  # of float32
_MOST_NORMS = 512  # answers whose norms are solved for together


@dataclass(frozen=True)
class _Form:
    """One guess at what the service does to its model's scores."""

    values: Tensor  # with the service's softmax or sigmoid undone, and 0 in the gaps
    rounding: Tensor  # the variance that rounding adds to each value; infinite in the gaps
    own_scales: bool  # each answer was normalised
    centred: bool  # each class or dimension has its own offset
    undone: int = 0  # scales that were fitted to make the values

    def fit(self, columns: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, float, float]:
        """Takes offsets and the original's scores, `columns[0]`, out of the values and the other columns.

        Returns those, the service's scale for each answer, the degrees of freedom, and the share left unexplained.
        """
        every = torch.cat([columns, self.values[None]])
        freedom = float(((weights > 0).sum(1) - (1 + self.own_scales)).clamp_min(0).sum()) - (not self.own_scales)
        freedom -= self.undone
        if self.centred:
            every, freedom = every - every.mean(1, True), freedom - every.shape[2] + 1
        every = every - _ratio((every * weights).sum(2, True), weights.sum(1, True))
        over = (2,) if self.own_scales else (1, 2)
        products = (every * (every[0] * weights)).sum(over, True)
        scales = _ratio(products[1:], products[0])
        left = every[1:] - scales * every[0]
        share = _ratio((left[-1].square() * weights).sum(), (every[-1].square() * weights).sum())
        return (
            left,
            scales[-1],
            freedom,
            float(share) / freedom * float((weights > 0).sum()) if freedom > 0 else torch.inf,
        )


class Scores:
    """Fits one group of answers after another."""

    def __init__(self) -> None:
        self._noise: float | None = None
        self.shares: list[float] = []  # how much of each known change the last group showed

    def misfit(self, values: Tensor, columns: Tensor, dense: bool, axes: Axes | None) -> Tensor:
        """The gradient of the answers' log-likelihood in the original's scores.

        `columns` holds those scores, and then the changes of them that are already known up to a factor.
        """
        if values.shape[1] > 1:
            return self._misfit(values, columns, dense, axes)[0]
        # Lone scores share an offset, as the scores of one answer do.
        found = torch.zeros_like(columns[0])
        tried = [Scores()._misfit(values.T, own[:, None], False) for own in columns.unbind(2)]
        best = min(range(len(tried)), key=lambda at: tried[at][1])
        found[:, best] = self._misfit(values.T, columns[:, None, :, best], False)[0][0]
        return found

    def _misfit(self, values: Tensor, columns: Tensor, dense: bool, axes: Axes | None = None) -> tuple[Tensor, float]:
        values = values.where(columns.isfinite().all(0), torch.nan)
        columns = columns.nan_to_num(0, 0, 0)
        form, least = None, torch.inf
        for other in _forms(values, columns[0], dense):
            _, _, freedom, share = other.fit(columns[:1], other.rounding.isfinite().double())
            if freedom > len(columns) + 1 and share < _SIMPLER * least:
                form, least = other, share
        if form is None:
            return torch.zeros_like(values), least
        given = form.rounding.isfinite()
        weights, counts = given.double(), given.sum(1, True)
        used, floor = counts > 1 + form.own_scales, float(_RESOLUTION**2 * columns[0][given].square().mean()) + 1e-60
        for _ in range(_ROUNDS):
            left, scale, _, _ = form.fit(columns, weights)
            rest = _cleared(_ratio(left[-1], scale) * weights.sqrt(), left[:-1] * weights.sqrt())
            # An answer's noise shows in its misfit, and in how far a change of the weights moves it.
            noise, reach = (
                _ratio(one.square().sum(1, True), weights.sum(1, True)) for one in (rest, left[0] * weights.sqrt())
            )
            noise = noise + reach * _ratio(noise[used].median(), reach[used].median())
            rounding = _ratio(form.rounding.where(given, 0), scale.square())
            weights = (given & used) / ((noise + _FLOOR * noise[used].median()) / 2 + rounding + floor)
        weights = weights / weights[given & used].mean()
        left, scale, freedom, _ = form.fit(columns, weights)
        known = left[:-1] * weights.sqrt()
        rest = _ratio(left[-1], scale) * weights.sqrt()
        self.shares = _fitted(rest, known).tolist()
        found = rest = _cleared(rest, known)
        if axes:
            spreads = axes.spreads(axes.along(rest)).sqrt()
            rest = _cleared(axes.along(rest) / spreads, axes.along(known) / spreads)
            found = axes.back(rest / spreads)
        energy, freedom = float(rest.square().sum()), freedom - len(known)
        if self._noise is not None:
            energy, freedom = energy + _MEMORY * self._noise, freedom + _MEMORY
        self._noise = energy / freedom + floor
        found = found * weights.sqrt() / self._noise
        found = found - given * _ratio(found.sum(1, True), counts)
        return found - found.mean(0) if form.centred else found, least


def _cleared(values: Tensor, known: Tensor) -> Tensor:
    return values - torch.tensordot(_fitted(values, known), known, 1)


def _fitted(values: Tensor, known: Tensor) -> Tensor:
    """The factors of the known ones, by least squares."""
    flat = known.flatten(1)
    return torch.linalg.pinv(flat @ flat.T, hermitian=True, rtol=1e-10) @ (flat @ values.flatten())


def _forms(values: Tensor, original: Tensor, dense: bool) -> Iterator[_Form]:
    """The simplest first."""
    given = values.isfinite()
    gaps = values[given].unique().diff()
    step = gaps.min() if len(gaps) else 0.0
    links = [(values, torch.ones_like(values))]  # each with its slope
    if (values[given] >= 0).all():
        links.append((values.log(), 1 / values))
    if (values[given] >= 0).all() and (values[given] <= 1).all():
        links.append((values.logit(), 1 / (values * (1 - values))))
    for (centred, own_scales), (linked, slope) in product([(False, False), (False, True), (True, False)], links):
        usable = linked.isfinite()
        if not centred or (dense and len(values) > 2 and usable.all()):
            rounding = ((step * slope).square() / 12).where(usable, torch.inf)
            yield _Form(linked.where(usable, 0), rounding, own_scales, centred)
    if dense and len(values) > 3 and given.all():
        for scales in _undoing(values, original):
            rounding = ((step * scales).square() / 12).expand_as(values)
            yield _Form(values * scales, rounding, own_scales=False, centred=True, undone=scales.numel())


def _undoing(values: Tensor, original: Tensor) -> Iterator[Tensor]:
    """The scales that best undo a normalisation after an offset: of each dimension, and then of each answer."""
    ours = original - original.mean(0)
    yield _ratio(ours.square().sum(0), (ours * values).sum(0))
    if len(values) <= _MOST_NORMS:
        theirs = values - values.mean(1, True)
        gram = theirs @ theirs.T
        scales = torch.linalg.solve_ex(gram.diag().diag() - gram / len(values), (theirs * ours).sum(1)).result
        yield scales.nan_to_num(0, 0, 0)[:, None]


def _ratio(above: Tensor, below: Tensor) -> Tensor:
    return (above / below).nan_to_num(0, 0, 0)
