"""BLAKE3 in torch, on int64 tensors that hold 32-bit words, for many blocks of one length at once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from srdw_fast.ops.tensors.table import Span
from srdw_fast.ops.tensors.weights import Weights
from srdw_fast.reference.tensors import carriers, patterns

_IV = [0x6A09E667, 0xBB67AE85, 0x3C6EF372, 0xA54FF53A, 0x510E527F, 0x9B05688C, 0x1F83D9AB, 0x5BE0CD19]
_PERMUTATION = [2, 6, 3, 10, 7, 0, 4, 13, 1, 11, 12, 5, 9, 14, 15, 8]
_CHUNK_START, _CHUNK_END, _PARENT, _ROOT, _KEYED = 1, 2, 4, 8, 16
_WORD = 0xFFFFFFFF


def hash_blocks(weights: Any, key: bytes | None = None, block_bytes: int = 65536) -> torch.Tensor:
    digests = [digest for tensor in Weights.of(weights).tensors for digest in _hash_tensor(tensor, key, block_bytes)]
    return torch.cat(digests) if digests else torch.empty(0, 32, dtype=torch.uint8)


def hash_tiles(spans: Sequence[Span], key: bytes, cleared: np.ndarray | None = None) -> np.ndarray:
    runs = iter(() if cleared is None else cleared.tolist())
    digests = []
    for span in spans:
        tensor = span.entry.memory.clone()
        for first in range(0, span.entry.count, span.tile_bytes // span.entry.itemsize):
            start, stop, _ = next(runs, (0, 0, 0))
            if start < stop and span.grid:
                run = slice(first + start, first + stop, 2)
                patterns(tensor)[run][carriers(span)[run]] &= ~(1 << span.entry.format.mantissa - span.grid.mantissa)
        digests += _hash_tensor(tensor, key, span.tile_bytes)
    return torch.cat(digests).cpu().numpy()


def _hash_tensor(tensor: torch.Tensor, key: bytes | None, block_bytes: int) -> list[torch.Tensor]:
    if not tensor.numel():
        return []
    data = tensor.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
    whole = len(data) // block_bytes * block_bytes
    return [_blake3(rows, key) for rows in (data[:whole].view(-1, block_bytes), data[whole:][None]) if rows.numel()]


def _blake3(rows: torch.Tensor, key: bytes | None) -> torch.Tensor:
    count, length = rows.shape
    chunks = -(-length // 1024)
    words = torch.nn.functional.pad(rows, (0, chunks * 1024 - length)).clone().view(torch.int32).long() & _WORD
    words = words.view(count, chunks, 16, 16)
    start = words.new_tensor(np.frombuffer(key, "<u4").tolist() if key else _IV)
    mode = _KEYED if key else 0
    counter = torch.arange(chunks, device=rows.device)
    left = (length - 1024 * counter).clamp(max=1024)
    chain = start.expand(count, chunks, 8)
    for step in range(-(-min(length, 1024) // 64)):
        flags = mode | (step == 0) * _CHUNK_START | (left <= 64) * (_CHUNK_END | (chunks == 1) * _ROOT)
        advanced = _compress(chain, words[:, :, step], counter, left.clamp(0, 64), flags)
        chain, left = torch.where(left[:, None] > 0, advanced, chain), left - 64
    while (width := chain.shape[1]) > 1:
        pairs = chain[:, : width // 2 * 2].reshape(count, -1, 16)
        parents = _compress(start.expand(count, width // 2, 8), pairs, 0, 64, mode | _PARENT | (width == 2) * _ROOT)
        chain = torch.cat([parents, chain[:, width // 2 * 2 :]], dim=1)
    return chain[:, 0].int().contiguous().view(torch.uint8)


def _compress(chain: torch.Tensor, message: torch.Tensor, counter: Any, length: Any, flags: Any) -> torch.Tensor:
    a, b = chain[..., :4], chain[..., 4:]
    c, d = chain.new_tensor(_IV[:4]).expand_as(a), torch.zeros_like(a)
    d[..., 0], d[..., 2], d[..., 3] = counter, length, flags
    for _ in range(7):
        for first, turn in ((0, -1), (8, 1)):  # columns, then diagonals
            for at, far, near in ((first, 16, 12), (first + 1, 8, 7)):
                a = (a + b + message[..., at : first + 8 : 2]) & _WORD
                d = _rotate(d ^ a, far)
                c = (c + d) & _WORD
                b = _rotate(b ^ c, near)
            b, c, d = b.roll(turn, -1), c.roll(2 * turn, -1), d.roll(3 * turn, -1)
        message = message[..., _PERMUTATION]
    return torch.cat([a ^ c, b ^ d], dim=-1)


def _rotate(words: torch.Tensor, by: int) -> torch.Tensor:
    return (words >> by | words << (32 - by)) & _WORD
