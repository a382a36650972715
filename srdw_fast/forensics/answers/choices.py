"""What a suspect's sampled tokens or bare labels say against the original's scores. Nothing here knows a key."""

import torch
from torch import Tensor

_ROUNDS, _CLOSE = 30, 0.01  # of Newton's method, and the gain in log-likelihood at which it stops
_FIRST_TRUST = 1e-2  # keeps the fit finite while every choice is the original's own favourite
_NEGLIGIBLE = 1e-12  # smaller chances would only fill the backward pass with slow subnormal numbers
_FADING = 0.7  # of the trust in the earlier groups' fit


class Choices:
    """Fits a temperature to one group after another. A greedy service has a low one, and its near ties tell most."""

    def __init__(self) -> None:
        self._factors, self._trust = torch.zeros(0), torch.zeros(0)

    @property
    def shares(self) -> list[float]:
        return (self._factors[1:] / self._factors[:1]).tolist()

    def misfit(self, values: Tensor, columns: Tensor) -> Tensor:
        """Like `Scores.misfit`. `values` holds each choice's column, or -1 if it is in none."""
        used = (values[:, 0] >= 0) & columns.isfinite().all(2).all(0)
        found, chosen, columns = torch.zeros_like(columns[0]), values[used], columns[:, used]
        columns = (columns - columns.gather(2, chosen.expand(len(columns), -1, -1))).permute(1, 2, 0)
        least = _FIRST_TRUST * torch.eye(columns.shape[2], dtype=columns.dtype)
        if not len(self._factors):
            self._factors, self._trust = least[0] / _FIRST_TRUST, 0 * least
        start, trust = self._factors, _FADING * self._trust + least

        def loss(factors: Tensor) -> float:
            return float((columns @ factors).logsumexp(1).sum() + (factors - start) @ trust @ (factors - start) / 2)

        factors = start
        for _ in range(_ROUNDS):
            chances = (columns @ factors).softmax(1)[..., None]
            means = (chances * columns).sum(1)
            curvature = trust + torch.einsum("rki,rkj->ij", chances * columns, columns) - means.T @ means
            step = torch.linalg.solve(curvature, means.sum(0) + trust @ (factors - start))
            if step @ curvature @ step < _CLOSE:
                break
            factors = min((factors - step * share for share in (1, 0.3, 0.1, 0.01, 0)), key=loss)
        self._factors, self._trust = factors, curvature - least
        chances = (columns @ factors).softmax(1)
        chances = chances.where(chances > _NEGLIGIBLE, 0)
        found[used] = (torch.zeros_like(chances).scatter_(1, chosen, 1) - chances) * factors[0].clamp_min(0)
        return found
