import blake3
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import misaligned, raw

import srdw_fast as sf

KEY = bytes(range(32))
# On and beside each boundary of a message block, a chunk, a vector of chunks and a block of threads.
LENGTHS = [1, 3, 4, 63, 64, 65, 1023, 1024, 1025, 2048, 2049, 3072, 4097, 8191, 16384, 17409, 65535, 65536, 65537]


def oracle(tensors, key, block_bytes):
    data = [raw(tensor).numpy().tobytes() for tensor in tensors if tensor.numel()]
    blocks = [own[at : at + block_bytes] for own in data for at in range(0, len(own), block_bytes)]
    return b"".join(blake3.blake3(block, key=key).digest() for block in blocks)


def noise(length, device):
    return torch.randint(256, (length,), dtype=torch.uint8).to(device)


@pytest.mark.parametrize("key", [None, KEY])
@pytest.mark.parametrize("block_bytes", [1024, 1025, 4096, 5000, 65536])
def test_equals_blake3_at_every_boundary(device, key, block_bytes):
    tensors = [misaligned(noise(length, device), by) for by, length in enumerate(LENGTHS)]
    digests = sf.ops.hash_blocks(tensors, key, block_bytes)
    assert digests.device.type == device
    assert digests.cpu().numpy().tobytes() == oracle(tensors, key, block_bytes)


@pytest.mark.parametrize("length", [2**18, 2**18 + 1, 3 * 2**18, 2**20, 2**20 + 1, 2**21, 3 * 2**20 + 5, 2**22 + 1024])
def test_blocks_of_several_subtrees(device, length):
    tensors = [noise(length, device), noise(100, device)]
    assert sf.ops.hash_blocks(tensors, KEY, 2**30).cpu().numpy().tobytes() == oracle(tensors, KEY, 2**30)


@given(st.lists(st.integers(0, 9000), max_size=40), st.integers(1024, 6000))
def test_any_lengths(device, lengths, block_bytes):
    tensors = [noise(length, device) for length in lengths]
    assert sf.ops.hash_blocks(tensors, None, block_bytes).cpu().numpy().tobytes() == oracle(tensors, None, block_bytes)


def test_any_dtype_and_layout_in_logical_order(device):
    base = torch.randn(6, 8, 3, 3, device=device)
    tensors = [
        base.to(memory_format=torch.channels_last),
        base[:, 0, 0].t(),
        base.to(torch.float8_e4m3fn),
        base > 0,
        torch.tensor(7, device=device),
        torch.empty(0, 3, device=device),
        torch.complex(base, base).conj(),
    ]
    expected = oracle([tensor.resolve_conj() for tensor in tensors], None, 65536)
    assert sf.ops.hash_blocks(tensors).cpu().numpy().tobytes() == expected


@pytest.mark.parametrize("key", [None, KEY])
def test_the_twin_equals_blake3(key):
    tensors = [noise(length, "cpu") for length in (0, 1, 64, 1024, 1025, 5121, 13000)]
    assert sf.reference.hash_blocks(tensors, key, 6000).numpy().tobytes() == oracle(tensors, key, 6000)


@pytest.mark.parametrize(
    "arguments", [{"key": b"short"}, {"key": "k" * 32}, {"block_bytes": 1023}, {"block_bytes": 2e3}]
)
def test_bad_arguments(arguments):
    with pytest.raises(sf.InputError, match=next(iter(arguments))):
        sf.ops.hash_blocks([torch.ones(3)], **arguments)
