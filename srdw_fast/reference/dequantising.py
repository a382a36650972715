"""The twin of `dequantise_groups`. GGUF's blocks are compared with what llama.cpp and the gguf package make of them."""

import torch
from torch import Tensor


def dequantise_groups(
    codes: Tensor, levels: Tensor, steps: Tensor, offsets: Tensor, columns: int, run: int | Tensor
) -> Tensor:
    owners = torch.arange(columns) // run if isinstance(run, int) else run
    return levels[codes.long()].flatten(1)[:, :columns] * steps[:, owners] + offsets[:, owners]
