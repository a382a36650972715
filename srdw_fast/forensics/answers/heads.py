"""How the scores of one answer vary together: whatever disturbs the earlier layers reaches them through the head."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

_FEWEST, _MOST = 3, 64  # of the top few scores
_SHAPES = [(1, 1e6)] + [(power, floor) for power in (0.5, 1, 1.5, 2) for floor in (1, 0.3, 0.1, 0.03, 0.01, 0.003)]


@dataclass(frozen=True)
class Axes:
    """The principal axes of the head's rows, for all answers or for each. The constant one is left out."""

    sizes: Tensor  # answers x axes, with a mean of 1
    directions: Tensor  # answers x scores x axes

    def along(self, values: Tensor) -> Tensor:
        return torch.einsum("...ak,akx->...ax", values, self.directions)

    def back(self, parts: Tensor) -> Tensor:
        return torch.einsum("ax,akx->ak", parts, self.directions)

    def spreads(self, parts: Tensor) -> Tensor:
        """The variance along each axis under which these parts are likeliest. A wrong head gives an even one."""
        shapes = torch.stack([self.sizes**power + floor for power, floor in _SHAPES])
        shapes = shapes / shapes.mean(2, True)
        costs = ((parts.square() / shapes).mean(2) + 1e-300).log() + shapes.log().mean(2)
        return shapes[costs[:, parts.any(1)].sum(1).argmin()]


class Heads:
    """The head is taken to be the last matrix with a row for each score."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._heads = {len(one): one.detach() for one in tensors if one.ndim > 1 and one.is_floating_point()}
        self._whole: dict[int, Axes] = {}

    def axes(self, width: int, columns: Tensor | None) -> Axes | None:
        if width not in self._heads or not (width if columns is None else columns.shape[1]) >= _FEWEST:
            return None
        head = self._heads[width].flatten(1)
        if columns is not None:
            return _axes(head[columns.to(head.device)]) if columns.shape[1] <= _MOST else None
        if width not in self._whole:
            self._whole[width] = _axes(head[None])
        return self._whole[width]


def _axes(rows: Tensor) -> Axes:
    rows = (rows - rows.mean(1, True)).nan_to_num(0, 0, 0)
    gram = (rows @ rows.mT).cpu().double()
    gram = gram / gram.diagonal(0, 1, 2).mean(1).clamp_min(1e-300)[:, None, None]
    sizes, directions = torch.linalg.eigh(gram - 1)  # which sends the constant axis to the front
    return Axes(sizes[:, 1:].clamp_min(0), directions[:, :, 1:])
