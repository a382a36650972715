"""Small jobs run on one thread, so these are large enough to be shared out."""

import numpy as np
import torch
from samples import cloned, same_bits

import srdw_fast as sf
from srdw_fast.ops import elements, fingerprint, hashing, low_bits, survey
from srdw_fast.ops.tensors.table import Span


def everything(tensors):
    entries = sf.Weights(tensors).entries
    spans = [Span(entry, entry.format, 5, 4096) for entry in entries]
    tagged = [Span(entry, entry.format, 5, tile_bytes=2048, bits=64) for entry in entries]
    fingerprint.shift_fingerprint(spans, np.arange(fingerprint.BINS) % 50)
    sf.ops.embed_digits(tensors, "01101", 2, repeat=True)
    for tensor in tensors:
        tensor.grad = tensor * 2
    sf.ops.MaskedAdam(tensors, [tensor > 0 for tensor in tensors]).step()
    bits, runs = low_bits.exchange_low_bits(tagged, 1)
    results = [bits, hashing.hash_tiles(tagged, bytes(32), runs), sf.ops.extract_digits(tensors, None, 2)]
    results += [*fingerprint.read_fingerprint(spans), [own.negatives for own in survey.survey(entries)]]
    results += elements.find_faint([Span(entry, entry.format, 0, 116) for entry in entries])
    results.append(elements.gather(entries, np.arange(0, 2**21, 11)))
    for amount, scope in ((0.2, "tensor"), (0.7, "global")):
        results += sf.ops.prune(tensors, amount, scope, return_masks=True).values()
    return results


def test_the_thread_count_changes_no_result():
    tensors = [(torch.randn(1100, 1000) * 0.03).to(dtype) for dtype in (torch.float32, torch.bfloat16)]
    twins, threads = cloned(tensors), torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        alone = everything(tensors)
        torch.set_num_threads(3)
        shared = everything(twins)
    finally:
        torch.set_num_threads(threads)
    assert same_bits(tensors, twins) and all(map(np.array_equal, alone, shared))
