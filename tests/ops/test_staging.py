"""Runs the Python that serves a GPU, without one: entries claim to be on cuda:0, and host memory stands in for it."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from samples import cloned, same_bits
from torch.overrides import TorchFunctionMode

import srdw_fast as sf
from srdw_fast.ops.optimising.masked_step import Slot
from srdw_fast.ops.tensors.entry import HOST
from srdw_fast.ops.tensors.table import Segment


class CudaIsCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if kwargs.get("device") == "cuda:0":
            kwargs["device"] = "cpu"
        kwargs.pop("pin_memory", None)
        return function(*args, **kwargs)


@pytest.fixture
def staged(monkeypatch):
    """Lists the stream of each launch that took the GPU's path."""
    launches, run, span = [], Segment.run, Slot.span

    def on_host(kernel, where, *arguments):
        if where[4] != HOST:
            launches.append(where[5])
        kernel((*where[:4], HOST, 0, 1), *arguments)

    monkeypatch.setattr(
        Segment, "run", lambda self, kernel, *arguments: run(self, partial(on_host, kernel), *arguments)
    )
    monkeypatch.setattr(Slot, "span", lambda self: replace(span(self), entry=replace(span(self).entry, device=0)))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: SimpleNamespace(cuda_stream=7))
    with CudaIsCpu():
        yield launches
    assert set(launches) == {7}


def placed(tensors, devices):
    weights = sf.Weights(tensors)
    for entry, device in zip(weights.entries, devices, strict=True):
        entry.device = device
    return weights


@pytest.mark.parametrize("devices", [(0, 0, 0), (0, HOST, 0)])
def test_public_operations(staged, devices):
    tensors = [torch.randn(count) * 0.05 for count in (20000, 7, 3000)]
    twins, weights = cloned(tensors), placed(tensors, devices)
    outcomes = []
    for own in (weights, twins):
        sf.ops.embed_digits(own, "01101", repeat=True)
        sf.ops.embed_digits(own, [1, 0] * 10010)
        masks = sf.ops.prune(own, 0.3, "tensor" if HOST in devices else "global", return_masks=True)
        outcomes.append([sf.ops.extract_digits(own), sf.ops.hash_blocks(own), *masks.values()])
    assert same_bits(*outcomes) and same_bits(tensors, twins)
    tensors[2][5] = twins[2][5] = torch.nan
    with pytest.raises(sf.InputError, match="element 5 of float32 tensor '2'"):
        sf.ops.embed_digits(weights, "1", repeat=True)
    assert same_bits(tensors, twins)


def test_an_optimisers_step(staged):
    params, masks = [torch.randn(50), torch.randn(5, 5)], [torch.rand(50) < 0.5, torch.ones(5, 5, dtype=torch.bool)]
    twins = cloned(params)
    for home, own in ((sf.ops, params), (sf.reference, twins)):
        own[0].grad, own[1].grad = own[0] + 1, own[1].t() + 1
        home.MaskedAdam(own, masks).step()
    torch.testing.assert_close(params, twins)


@pytest.mark.filterwarnings("ignore::srdw_fast.ReceiptRequiredWarning")
@pytest.mark.parametrize("devices", [(0, 0, 0), (0, HOST, 0)])
def test_protection(staged, devices):
    tensors = {"a": torch.randn(1024, 1024) * 0.05, "b": torch.randn(700, 900) * 0.05, "c": torch.randn(64)}
    original, twins, key = cloned(tensors), cloned(tensors), sf.Key.generate()
    weights = placed(tensors, devices)
    receipt = sf.protect(weights, key, "Acme")
    sf.protect(twins, key, "Acme")
    assert same_bits(tensors, twins) and sf.verify(weights, key).intact
    sf.restore(weights, key, receipt)
    assert same_bits(tensors, original)
