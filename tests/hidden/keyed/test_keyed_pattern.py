import hashlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import srdw_fast as sf
from srdw_fast.hidden.codec.colour import TO_YCBCR
from srdw_fast.hidden.codec.tiles import spread
from srdw_fast.hidden.keyed import decoding, pattern, trellis
from srdw_fast.ops import pictures

messages = st.integers(0, 2**64 - 1).map("{:064b}".format)
keys = st.binary(min_size=32, max_size=32).map(sf.Key)


@given(keys, messages, st.integers(0, 63))
def test_the_cipher_is_undone_and_one_wrong_bit_spoils_the_whole_word(key, bits, place):
    word = pattern.encipher(key, bits)
    assert pattern.decipher(key, word) == bits
    word[place] ^= 1
    assert sum(a != b for a, b in zip(pattern.decipher(key, word), bits, strict=True)) > 8


@given(messages, st.integers(0, 7), st.integers(0, 999))
def test_any_three_neighbouring_bands_correct_noise(bits, first, seed):
    word = np.array(list(bits), int)
    soft = np.zeros((10, 64))
    soft[first : first + 3] = (trellis.encode(word) + np.random.default_rng(seed).normal(0, 0.6, (10, 64)))[first:][:3]
    assert (trellis.decode(soft) == word).all()


@given(keys, messages, st.integers(0, 7), st.tuples(st.floats(0, 64), st.floats(0, 64)))
def test_a_tile_is_read_at_any_place_and_either_way_up(key, bits, turn, shift):
    layout, word = pattern.Layout.of(key), pattern.encipher(key, bits)
    moved = layout.waves(word) * np.exp(2j * np.pi / 64 * pattern.WAVES @ shift)
    tile = pattern.tiles_of(torch.from_numpy(moved)[None])[0].numpy()
    seen = np.fft.fft2(np.rot90(tile.T if turn > 3 else tile, turn))[tuple(pattern.WAVES.T)]
    match = decoding.best_match(layout, seen[None])
    assert (match.word == word).all() and match.agreement == pytest.approx(1)


def test_wrong_keys_pass_part_of_the_check_as_often_as_chance_says(key):
    """All 32 bits cannot be tested by counting, so four are. 400 draws put the count within 10 to 45, but for 1e-3."""
    waves = pattern.Layout.of(key).waves(pattern.encipher(key, sf.hidden.pack(17, 64)))
    others = [sf.Key(index.to_bytes(32)) for index in range(1, 401)]
    words = [pattern.decipher(other, pattern.Layout.of(other).likeliest_word(waves)) for other in others]
    assert 10 <= sum(word.startswith("0000") for word in words) <= 45
    assert {sf.hidden.KeyedReading(word, 1).number() for word in words} == {None}


@given(st.integers(0, 2**32 - 1), st.sampled_from([*range(18), *range(50, 64)]))
def test_each_of_the_32_bits_of_the_check_counts(number, place):
    bits = sf.hidden.pack(number, 64)
    assert sf.hidden.KeyedReading(bits, 1).number() == number
    assert sf.hidden.KeyedReading(bits[:place] + "10"[int(bits[place])] + bits[place + 1 :], 1).number() is None


def test_the_waves_are_frozen(key):
    waves = pattern.Layout.of(key).waves(pattern.encipher(key, sf.hidden.pack(4_000_000_017, 64)))
    frozen = np.c_[pattern.WAVES, waves.real, waves.imag].astype(np.int8)
    assert hashlib.sha256(frozen.tobytes()).hexdigest()[:16] == "ce8820b736a3cca6"


@pytest.mark.parametrize("side", [64, 192])
def test_the_kernel_adds_a_large_tile_as_torch_does(side):
    pixels, tile, gains = (
        torch.randint(256, (1, 3, 200, 530)).byte(),
        torch.randn(1, 1, side, side),
        torch.rand(1, 1, 25, 67),
    )
    expected = (pixels + spread(tile, 9 * gains, 200, 530)).round().clamp(0, 255)
    error = (pictures.add_repeats(pixels, tile, 9 * gains) - expected).abs()
    assert error.max() <= 1 and error.mean() < 0.002


def test_a_large_fold_of_one_channel_sums_to_the_small_one():
    pixels = torch.randint(256, (2, 3, 270, 300)).byte()
    large = pictures.sum_repeats(pixels, TO_YCBCR[:1], 16, 64).view(2, 2, 4, 16, 4, 16).sum((2, 4))
    torch.testing.assert_close(large, pictures.sum_repeats(pixels, TO_YCBCR, 16)[:, :, 0], atol=1e-4, rtol=0)
