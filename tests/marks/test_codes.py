import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import srdw_fast as sf
from srdw_fast.marks import codes, names


@given(st.binary(max_size=24), st.sets(st.integers(0, 511), max_size=16))
def test_a_message_survives_sixteen_wrong_bits(key, message, wrong):
    readings = codes.encode(key, message).astype(float)
    readings[list(wrong)] *= -1
    assert codes.short_message(codes.decode(key, readings)) == message


def test_faint_wrong_bits_count_as_erasures(key):
    readings = codes.encode(key, b"Acme").astype(float)
    readings[: 8 * 24 : 8] *= -0.1
    assert codes.short_message(codes.decode(key, readings)) == b"Acme"


def test_noise_and_other_keys_decode_to_nothing(key):
    assert codes.decode(sf.Key(bytes(32)), codes.encode(key, b"Acme")) is None
    assert not any(codes.decode(key, noise) for noise in np.random.default_rng(0).normal(size=(20, 512)))


@pytest.mark.parametrize(
    ("given_names", "plain"),
    [
        (["module._orig_mod.module.a", "module._orig_mod.module.b"], ["a", "b"]),
        (["a._orig_mod.w", "b"], ["a.w", "b"]),
        (["module.w", "w"], ["module.w", "w"]),
        (["_orig_mod.w", "w"], ["_orig_mod.w", "w"]),
    ],
)
def test_wrappers_prefixes_go_unless_names_would_collide(given_names, plain):
    assert list(names.plain_names(given_names).values()) == plain
