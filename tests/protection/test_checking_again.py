"""What is kept from one check of a copy to the next never stands in for its weights."""

import gc
import weakref

import pytest
import torch
from samples import cloned, flip

import srdw_fast as sf
from srdw_fast.matching import alignment

SECRET = bytes(range(1, 33))


def weights():
    generator = torch.Generator().manual_seed(0)
    shapes = {"a": (512, 768), "b": (512, 768), "c": (512, 768), "bias": (9,)}
    return {name: torch.randn(shape, generator=generator) / 20 for name, shape in shapes.items()}


@pytest.fixture(scope="module")
def marked():
    sf.protect(model := weights(), sf.Key(SECRET), "Acme", max_change=0.2)
    return model


def test_each_check_reads_the_tensors_that_it_is_given(marked):
    key = sf.Key(SECRET)
    first = sf.verify(marked, key)
    assert first.intact and sf.verify(cloned(marked), key) == first
    for name in ("b", "bias"):
        flip((other := cloned(marked))[name], 5, 12)
        assert [change.tensor for change in sf.verify(other, key).changes] == [name]
    swapped = marked | {"b": marked["c"], "c": marked["b"]}
    assert {change.tensor for change in sf.verify(swapped, key).changes} == {"b", "c"}
    assert not sf.verify(marked | {"bias": marked["bias"].view(3, 3)}, key).intact
    assert sf.verify(marked, key) == first and not sf.verify(marked, sf.Key(bytes(32))).owned


def test_neither_the_key_nor_a_tensor_is_kept_alive(marked):
    key, model = sf.Key(SECRET), cloned(marked)
    assert sf.verify(model, key).intact
    held = weakref.ref(key), weakref.ref(model["a"].untyped_storage())
    del key, model
    gc.collect()
    assert [one() for one in held] == [None, None]


@pytest.mark.parametrize(("noise", "spread", "fitted"), [(0.2, 0, False), (0.2, 0.2, True), (0, 0.2, True)])
def test_only_scales_are_fitted_and_noise_is_read_as_it_lies(noise, spread, fitted):
    torch.manual_seed(0)
    original = weights()["a"]
    suspect = original * (1 + noise * torch.randn_like(original)) * (spread * torch.randn(768)).exp()
    (found,) = alignment.unmoved(sf.Weights(suspect).read(), dict(enumerate(sf.Weights(original).read()))).values()
    assert found.unscaled != fitted
