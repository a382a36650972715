import contextlib
from dataclasses import replace

import msgpack
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import srdw_fast as sf
from srdw_fast.srdw import InputFormat, KeySamples


def ramp(count=200, channels=1):
    pixels = (torch.arange(count * channels * 8 * 9) % 251).byte().view(count, channels, 8, 9)
    return KeySamples(pixels, InputFormat(channels, 8, 9), 10)


FROZEN = bytes.fromhex(
    "98010a01080991cb000000000000000091cb3ff000000000000091c44b89504e470d0a1a0a0000000d4948445200000009000000080800"
    "0000000ea68a690000001249444154789c63646084014e18838502160017a7009a3342a7780000000049454e44ae426082"
)
FROZEN_WITH_LOGITS = bytes.fromhex(
    "99020a01080991cb000000000000000091cb3ff000000000000091c44b89504e470d0a1a0a0000000d4948445200000009000000080800"
    "0000000ea68a690000001249444154789c63646084014e18838502160017a7009a3342a7780000000049454e44ae426082c41480c400c3"
    "00c100be00b80038003e004100438044"
)


def test_a_frozen_set_and_its_labels(key):
    samples = KeySamples.from_bytes(FROZEN)
    assert torch.equal(samples.pixels, ramp(1).pixels)
    assert (samples.format, samples.classes) == (InputFormat(1, 8, 9), 10)
    assert replace(ramp(6), classes=1000).labels(key).tolist() == [418, 284, 598, 809, 370, 567]


def test_a_frozen_set_with_logits_and_its_labels(key):
    samples = KeySamples.from_bytes(FROZEN_WITH_LOGITS)
    assert torch.equal(samples.pixels, ramp(1).pixels) and torch.equal(samples.logits, torch.arange(10)[None] - 4.5)
    assert KeySamples.from_bytes(FROZEN).logits is None
    assert replace(ramp(6), logits=torch.arange(60).view(6, 10) / 4).labels(key).tolist() == [7, 8, 7, 9, 8, 7]


def test_a_claimant_cannot_fit_the_logits_to_the_labels(key):
    samples = replace(ramp(), logits=torch.zeros(200, 10))
    fitted = replace(samples, logits=-torch.eye(10)[samples.labels(key)])
    assert 5 < (fitted.labels(key) == samples.labels(key)).sum() < 40


def test_any_change_draws_all_labels_afresh(key):
    samples = ramp()
    touched = samples.pixels.clone()
    touched[-1, 0, 0, 0] ^= 1
    others = [
        replace(samples, pixels=touched).labels(key),
        replace(samples, pixels=samples.pixels.flip(0)).labels(key).flip(0),
        replace(samples, format=InputFormat(1, 8, 9, mean=(1e-9,))).labels(key),
        samples.labels(sf.Key(bytes(32))),
    ]
    assert all(5 < (labels == samples.labels(key)).sum() < 40 for labels in others)


def test_matches_are_binomial_even_when_all_samples_are_equal():
    samples = KeySamples(torch.zeros(40, 1, 8, 8, dtype=torch.uint8), InputFormat(1, 8, 8), 10)
    labels = torch.stack([samples.labels(sf.Key(seed.to_bytes(32))) for seed in range(1000)])
    matches = (labels == 3).sum(1).double()
    assert matches.mean() == pytest.approx(4, abs=0.2)
    assert matches.var() == pytest.approx(3.6, abs=0.5)
    assert ((labels.flatten().bincount() - 4000).square() / 4000).sum() < 28  # chi-squared, 9 degrees: p = 0.001


@given(st.sampled_from([1, 3]), st.integers(8, 20), st.integers(8, 20), st.integers(2, 30000))
def test_storage_is_exact(key, channels, height, width, classes):
    pixels = torch.randint(256, (3, channels, height, width), dtype=torch.uint8)
    samples = KeySamples(pixels, InputFormat(channels, height, width, (0.1307,), (1,)), classes)
    read = KeySamples.from_bytes(samples.to_bytes())
    assert torch.equal(read.pixels, pixels)
    assert torch.equal(read.labels(key), samples.labels(key))


@given(
    st.sampled_from([FROZEN, FROZEN_WITH_LOGITS]),
    st.integers(0, len(FROZEN_WITH_LOGITS)),
    st.integers(0, 4),
    st.binary(max_size=4),
)
def test_damage_gives_an_input_error_or_a_valid_set(data, start, removed, inserted):
    with contextlib.suppress(sf.InputError):
        samples = KeySamples.from_bytes(data[:start] + inserted + data[start + removed :])
        assert samples.pixels.shape[1:] == samples.format.shape
        assert samples.logits is None or samples.logits.shape == (len(samples), samples.classes)


def test_a_later_format_is_named():
    with pytest.raises(sf.InputError, match="format is 3"):
        KeySamples.from_bytes(msgpack.packb([3, "anything"]))
