"""Take the core's steps in coordinates in which the task's activations are white.

A unit's inputs are strongly correlated on the task. Plain steps disturb the task along its few strong directions, and
crawl along the many weak ones, which are where a key sample can be taught at no cost.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from srdw_fast.srdw.core.cache import Cache
from srdw_fast.srdw.core.cut import Cut
from srdw_fast.srdw.core.products import Product, Products
from srdw_fast.srdw.core.sparse import Site

BLOCK = 192
"""The most weights of one unit that are whitened together."""
DAMPING = 0.02
"""Against the mean strength of a unit's inputs."""
IMAGES, ROWS = 1024, 2048
"""The most images to measure, and about the most of their positions."""


class Conditioner:
    """Multiplies a vector over the sites' entries by the inverse root of each unit's input moments, within `mask`."""

    def __init__(self, cut: Cut, task: Cache, sites: Sequence[Site], mask: Tensor) -> None:
        self._mask, self._blocks, start = mask, list[tuple[Tensor, Tensor]](), 0
        for site, inputs in zip(sites, _inputs(cut, task, sites), strict=True):
            kept = mask[start : start + len(site.indices)].nonzero()[:, 0]
            if inputs is not None and len(kept):
                places = _blocks(site.row_ranks[kept])
                columns = (site.indices[kept] % inputs.shape[1])[places]
                roots = torch.stack(
                    [_inverse_root(inputs[:, c] * (p >= 0)) for c, p in zip(columns, places, strict=True)]
                )
                self._blocks.append(((start + kept)[places].masked_fill(places < 0, len(mask)), roots))
            start += len(site.indices)

    def __call__(self, vector: Tensor) -> Tensor:
        padded = F.pad(vector * self._mask, (0, 1))  # The last place fills out short blocks.
        result = padded.clone()
        for places, roots in self._blocks:
            result[places] = (padded[places][:, None] @ roots)[:, 0]
        return result[:-1]


def _blocks(rows: Tensor) -> Tensor:
    """The positions in `rows`, which ascend, in blocks that each keep to one row. -1 fills out a short block."""
    counts = rows.unique_consecutive(return_counts=True)[1].tolist()
    size, positions = min(BLOCK, 2 * len(rows) // len(counts)), torch.arange(len(rows), device=rows.device)
    blocks = [block for row in positions.split(counts) for block in row.tensor_split(-(-len(row) // size))]
    return torch.nn.utils.rnn.pad_sequence(blocks, batch_first=True, padding_value=-1)


def _inverse_root(inputs: Tensor) -> Tensor:
    moments = inputs.T @ inputs
    strength = moments.trace() / moments.diagonal().count_nonzero()
    values, vectors = torch.linalg.eigh((moments / strength).nan_to_num(0, 0, 0).double())
    return ((vectors * (values.clamp_min(0) + DAMPING).rsqrt()) @ vectors.T).float()


@torch.no_grad()
def _inputs(cut: Cut, task: Cache, sites: Sequence[Site]) -> list[Tensor | None]:
    """For each site, rows of what one of its units is multiplied by. A batch norm has none."""
    images = torch.arange(min(IMAGES, task.task.count), device=cut.classifier.device)
    batches = images.split(cut.classifier.batch_size)
    found = {id(cut.weights[site.name]): list[Tensor]() for site in sites}
    for batch in batches:
        with Products(cut.weights[site.name] for site in sites) as spy:
            cut.logits(task.task[batch])
        for call in spy.calls:
            rows = _rows(call)
            found[id(call.weight)].append(rows[torch.randperm(len(rows))[: ROWS // len(batches) + 1]].float())
    return [torch.cat(rows) if rows else None for rows in found.values()]


def _rows(call: Product) -> Tensor:
    if call.weight.ndim == 2:
        return call.inputs.flatten(0, -2)
    geometry = dict(zip(("stride", "padding", "dilation"), call.geometry, strict=False))
    return F.unfold(call.inputs, call.weight.shape[2:], **geometry).mT.flatten(0, 1)
