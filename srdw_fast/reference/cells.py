"""Twins of the kernels that read the scale pattern."""

from collections.abc import Sequence

import torch
from torch import Tensor

from srdw_fast.ops.fingerprint import BINS
from srdw_fast.ops.tensors.entry import Entry


def run_energies(entries: Sequence[Entry], run: int) -> Tensor:
    sums = torch.cat([entry.memory.flatten().float() for entry in entries]).square()
    for _ in range(run.bit_length() - 1):
        sums = sums[::2] + sums[1::2]
    return sums


def bin_levels(energies: Tensor, draws: bytes, say: int) -> Tensor:
    live, bits = (energies > 0) & energies.isfinite(), energies.view(torch.int32).long() >> 13
    levels = (bits + ((bits & 1023) * (1024 - (bits & 1023)) * 355 >> 20)) * live
    is_cut = energies.shape[1] > 1
    for dim in (1, 0) if is_cut else (0,):
        levels = (levels - levels.sum(dim, True) // live.sum(dim, True).clamp(min=1)) * live
    data, cells = torch.tensor(list(draws)), torch.arange(energies.numel())
    starts = (data[: -len(cells)].view(-1, 4) << torch.arange(0, 32, 8)).sum(1)
    signs, loudest = 1 - 2 * (data[-len(cells) :] >> 7), 1024 if is_cut else 4096
    terms = levels.flatten().clamp(-loudest, loudest) * signs * say
    return terms.new_zeros(BINS).index_add_(0, (starts[cells // BINS] + cells) % BINS, terms)
