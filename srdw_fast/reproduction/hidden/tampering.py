"""Changes to whole blocks of the decoder, for W3 to find."""

import copy
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from srdw_fast.hidden import Block, Codec

Change = Callable[[Tensor, np.random.Generator], object]


def move_every_weight(span: Tensor, rng: np.random.Generator) -> None:
    span += torch.from_numpy(rng.choice([-0.01, 0.01], len(span))).to(span)


CHANGES: dict[str, Change] = {
    "lowest bit of one weight": lambda span, rng: span.view(torch.int32)[rng.integers(len(span))].bitwise_xor_(1),
    "0.01 on one weight": lambda span, rng: span[rng.integers(len(span))].add_(0.01),
    "0.01 on every weight": move_every_weight,
    "zeroed": lambda span, rng: span.zero_(),
}


def tampered(codec: Codec, blocks: Sequence[Block], change: Change, rng: np.random.Generator) -> Codec:
    codec = copy.deepcopy(codec)
    for block in blocks:
        weight = codec.get_parameter(block.tensor).detach()
        flat = weight.flatten().clone()
        change(flat[block.start : block.stop], rng)
        weight.copy_(flat.view(weight.shape))
    return codec


def some(blocks: Sequence[Block], count: int, rng: np.random.Generator) -> list[Block]:
    return [blocks[index] for index in sorted(rng.choice(len(blocks), count, replace=False))]
