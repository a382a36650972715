"""What a suspect's sampled tokens or bare labels say against the original's scores. Nothing here knows a key."""

import math

import torch
from torch import Tensor

_ROUNDS, _CLOSE = 30, 0.01  # of Newton's method, and the gain in log-likelihood at which it stops
_FIRST_TRUST = 1e-2  # keeps the fit finite while every choice is the original's own favourite
_NEGLIGIBLE = 1e-12  # smaller chances would only fill the backward pass with slow subnormal numbers
_MEMORY = 6000  # choices, after which the trust in the earlier fit has faded by a factor of e
_STRAY = 1e-3  # the chance of a choice that the scores do not explain, such as text that was tokenised another way
_SHARP = 4  # the inverse of a temperature below which the sampling is not all of the noise


class Choices:
    """Fits a temperature to one group after another. A greedy service has a low one, and its near ties tell most."""

    def __init__(self) -> None:
        self._factors, self._trust = torch.zeros(0), torch.zeros(0)

    @property
    def shares(self) -> list[float]:
        return (self._factors[1:] / self._factors[:1]).tolist()

    @property
    def is_sharp(self) -> bool:
        """Whether it is worth taking known changes out of the next choices."""
        return not len(self._factors) or bool(self._factors[0] > _SHARP)

    def misfit(self, values: Tensor, columns: Tensor) -> Tensor:
        """Like `Scores.misfit`. `values` holds each choice's column, or -1 if it is in none."""
        used = (values[:, 0] >= 0) & columns.isfinite().all(2).all(0)
        found, chosen, columns = torch.zeros_like(columns[0]), values[used], columns[:, used]
        columns = (columns - columns.gather(2, chosen.expand(len(columns), -1, -1))).permute(1, 2, 0)
        least = _FIRST_TRUST * torch.eye(columns.shape[2], dtype=columns.dtype)
        if not len(self._factors):
            self._factors, self._trust = least[0] / _FIRST_TRUST, 0 * least
        start, trust = self._factors, math.exp(-len(chosen) / _MEMORY) * self._trust + least

        def loss(factors: Tensor) -> float:
            likelihood = ((-(columns @ factors).logsumexp(1)).exp() + _STRAY).log().sum()
            return float((factors - start) @ trust @ (factors - start) / 2 - likelihood)

        def explained(factors: Tensor) -> tuple[Tensor, Tensor]:
            """Each column's chance, and for each choice the chance that it is no stray."""
            chances = (columns @ factors).softmax(1)
            return chances, 1 - _STRAY / (chances.gather(1, chosen) + _STRAY)

        factors = start
        for _ in range(_ROUNDS):
            chances, weights = explained(factors)
            means = (chances[..., None] * columns).sum(1)
            curvature = torch.einsum("rk,rki,rkj->ij", weights * chances, columns, columns)
            curvature += trust - (weights * means).T @ means
            step = torch.linalg.solve(curvature, (weights * means).sum(0) + trust @ (factors - start))
            if step @ curvature @ step < _CLOSE:
                break
            factors = min((factors - step * share for share in (1, 0.3, 0.1, 0.01, 0)), key=loss)
        self._factors, self._trust = factors, curvature - least
        chances, weights = explained(factors)
        rest = (torch.zeros_like(chances).scatter_(1, chosen, 1) - chances) * weights
        found[used] = rest.where(rest.abs() > _NEGLIGIBLE, 0) * factors[0].clamp_min(0)
        return found
