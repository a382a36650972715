"""Naming colluders, on readings that are made from the codes themselves."""

import numpy as np
import pytest

import srdw_fast as sf
from srdw_fast.forensics import decoding
from srdw_fast.marks import codes

KEY = sf.Key(bytes(range(32)))
NAMES = [f"licensee {number}" for number in range(1000)]


@pytest.fixture(scope="module")
def decoder():
    return decoding.Decoder(KEY, NAMES)


def reading(shares, noise=0.02, seed=0):
    def bins(message):
        copy = codes.copy_codes(KEY, [message])[0]
        return np.concatenate([codes.pilot(KEY, "fingerprint"), 1.6 * codes.encode(KEY, message), 0.6 * copy])

    mixed = sum(share * bins(name.encode()) for name, share in shares.items())
    return mixed + noise * np.random.default_rng(seed).standard_normal(1536)


@pytest.mark.parametrize(
    "shares", [[1], [1 / 32] * 32, [1, 1, -1], [3.25, -2.75, 0.25, 0.25], [0.85, 0.05, 0.05, 0.05]], ids=len
)
def test_everybody_whose_copy_went_in_is_named_and_nobody_else(decoder, shares):
    (named,) = decoder.name([reading(dict(zip(NAMES[7::9], shares, strict=False)))])
    assert sorted(named) == sorted(NAMES[7::9][: len(shares)])


def test_the_licensee_of_an_original_that_was_itself_a_copy_is_not_named(decoder):
    assert list(decoder.name([reading({NAMES[1]: 1.1, NAMES[2]: -1})])[0]) == [NAMES[1]]


def test_colluders_outside_the_ledger_frame_nobody_in_it(decoder):
    assert decoder.name([reading({f"stranger {number}": 1 / 8 for number in range(8)}), np.zeros(1536)]) == [{}, {}]


def test_what_is_left_for_a_name_does_not_depend_on_its_code():
    random = np.random.default_rng(0)
    rows = random.choice(np.float32([-1, 1]), (500, 768))
    mixed, other = rows[:12].sum(0), rows.copy()
    other[3] = np.sign(mixed + 0.5)  # the code that would fit best of all
    left = [decoding._fit(own, mixed, np.array([3, 4]))[1][0] for own in (rows, other)]
    assert np.array_equal(*left) and np.corrcoef(left[0], rows[3])[0, 1] > 0.95


def test_an_innocents_scores_stay_under_their_bound_among_colluders():
    random = np.random.default_rng(1)
    rows = random.choice(np.float32([-1, 1]), (600, 768))
    mixed = rows[:16].sum(0) + random.standard_normal(768).astype(np.float32)
    left = decoding._fit(rows, mixed, np.arange(100, 600))[1]
    scores = np.einsum("ij,ij->i", rows[100:], left) / np.linalg.norm(left, axis=1)
    assert 0.9 < scores.std() < 1.1 and np.abs(scores).max() < 4.5


def test_only_the_shortlist_is_fitted_and_it_holds_the_colluders(monkeypatch, decoder):
    monkeypatch.setattr(decoding, "_SHORTLIST", 100)
    assert sorted(decoder.name([reading(dict.fromkeys(NAMES[900:924], 1 / 24))])[0]) == NAMES[900:924]


def test_every_try_and_reading_is_counted(decoder):
    one = reading({NAMES[0]: 1})
    alone, among = decoder.name([one])[0], decoder.name([one, one], tries=50)[0]
    assert among[NAMES[0]] == pytest.approx(alone[NAMES[0]] + 2) and decoder.strongest(one)[0] == NAMES[0]
