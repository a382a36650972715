"""Block hashes, beside hashlib and the blake3 package."""

import hashlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import blake3
import torch

import srdw_fast as sf
from bench.clock import Call
from bench.kernels.cases import Model
from bench.kernels.timing import OURS, Contender, require


def _ours(model: Model, block_bytes: int) -> Contender:
    digests = iter(sf.ops.hash_blocks(model.weights, None, block_bytes).cpu().numpy())
    for tensor in model.tensors:
        data = tensor.view(-1).view(torch.uint8).cpu().numpy().data
        for at in range(0, len(data), block_bytes):
            expected = blake3.blake3(data[at : at + block_bytes]).digest()
            require(next(digests).tobytes() == expected, "hash_blocks equals the blake3 package")
    return Contender(OURS, lambda: lambda: sf.ops.hash_blocks(model.weights, None, block_bytes))


def _peer(name: str, model: Model, digest: Callable[[memoryview], object]) -> Contender:
    """Peers get all the bytes in one piece, joined beforehand. From a GPU they must copy it to pinned memory."""

    def prepare() -> Call:
        joined = model.joined().view(torch.uint8)
        if model.device == "cpu":
            return lambda: digest(joined.numpy().data)
        pinned = torch.empty(len(joined), dtype=torch.uint8, pin_memory=True)
        return lambda: digest(pinned.copy_(joined).numpy().data)

    return Contender(name, prepare)


def _sha256(data: memoryview) -> object:
    step = -(-len(data) // torch.get_num_threads())
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return list(pool.map(lambda at: hashlib.sha256(data[at : at + step]).digest(), range(0, len(data), step)))


def hash_blocks(model: Model) -> Iterator[Contender]:
    yield _ours(model, 65536)
    yield _peer("blake3, all cores", model, lambda data: blake3.blake3(data, max_threads=blake3.blake3.AUTO).digest())
    yield _peer("hashlib SHA-256, all cores", model, _sha256)


def hash_blocks_4k(model: Model) -> Iterator[Contender]:
    def loop(data: memoryview) -> object:
        return [blake3.blake3(data[at : at + 4096]).digest() for at in range(0, len(data), 4096)]

    yield _ours(model, 4096)
    yield _peer("blake3 loop", model, loop)
