"""Coordinates in which the cost of a change is its squared length.

A unit's inputs are strongly correlated on the task. Plain steps disturb the task along its few strong directions, and
crawl along the many weak ones, which are where a key sample can be taught at little cost.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from srdw_fast.srdw.core.curvature import Curvature

BLOCK = 1024
"""The most weights of one unit that are whitened together."""
MOST_MOMENTS, AT_ONCE = 2**26, 2**23
"""About the most that are kept for a tensor, which shortens a large core's blocks, and that are held at once."""


class _Group(NamedTuple):
    places: Tensor  # [sets, units, weights], in the vector. -1 fills out a short unit
    roots: Tensor  # [sets, weights, weights]: the units of a set share theirs
    scales: Tensor  # [sets, units, 1]


class Whitening:
    """From white coordinates to changes. Both list the `indices`, flat and ascending, tensor by tensor."""

    def __init__(self, curvatures: Mapping[str, Curvature], indices: Mapping[str, Tensor]) -> None:
        self._groups, start = list[_Group](), 0
        for name, at in indices.items():
            for group in _groups(curvatures[name], at):
                self._groups.append(group._replace(places=torch.where(group.places < 0, -1, group.places + start)))
            start += len(at)
        places = torch.cat([group.places.flatten() for group in self._groups])
        self._order = places.argsort()[-start:]

    def __call__(self, white: Tensor) -> Tensor:
        padded = F.pad(white, (0, 1))
        pieces = [((padded[places] * scales) @ roots).flatten() for places, roots, scales in self._groups]
        return torch.cat(pieces)[self._order]

    def back(self, gradient: Tensor) -> Tensor:
        """A gradient of the changes, as one of the white coordinates."""
        padded = F.pad(gradient, (0, 1))
        pieces = [((padded[places] @ roots.mT) * scales).flatten() for places, roots, scales in self._groups]
        return torch.cat(pieces)[self._order]


def _groups(curvature: Curvature, indices: Tensor) -> Iterator[_Group]:
    width = curvature.inputs.shape[1]
    rows, (columns, ranks) = indices // width, (indices % width).unique(return_inverse=True)
    moments, scales = curvature.moments(columns), curvature.prices[rows].rsqrt()
    if len(rows.unique()) * len(columns) == len(indices):  # Every unit has the same inputs.
        places = torch.arange(len(indices), device=indices.device).view(1, -1, len(columns))
        yield _Group(places, _inverse_root(moments)[None], scales[places[..., :1]])
        return
    longest = min(BLOCK, max(16, MOST_MOMENTS // len(indices)))
    for places in (some for alike in blocks(rows, longest) for some in alike.split(AT_ONCE // alike.shape[1] ** 2)):
        at, real = ranks[places], (places >= 0).float()
        among = moments[at[:, :, None], at[:, None]] * real[:, :, None] * real[:, None] + (1 - real).diag_embed()
        yield _Group(places[:, None], _inverse_root(among), scales[places[:, None, :1]])


def blocks(rows: Tensor, longest: int) -> list[Tensor]:
    """The positions in `rows`, which ascend, in blocks that each keep to one row. Like sizes share a padded matrix."""
    counts, positions = rows.unique_consecutive(return_counts=True)[1], torch.arange(len(rows), device=rows.device)
    by_size: dict[int, list[Tensor]] = {}
    for row in positions.split(counts.tolist()):
        for block in row.tensor_split(-(-len(row) // longest)):
            by_size.setdefault((max(16, len(block)) ** 2 - 1).bit_length(), []).append(block)
    return [torch.nn.utils.rnn.pad_sequence(alike, batch_first=True, padding_value=-1) for alike in by_size.values()]


def _inverse_root(moments: Tensor) -> Tensor:
    lower = torch.linalg.cholesky(moments)
    return torch.linalg.solve_triangular(lower, torch.eye(lower.shape[-1]).to(lower), upper=False).contiguous()
