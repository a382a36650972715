import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from srdw_fast.marks import chance

CODES = np.array(list(itertools.product([-1, 1], repeat=10)))


@given(st.lists(st.integers(-1000, 1000), min_size=10, max_size=10), st.integers(0, 1023))
def test_the_bounds_are_never_below_the_exact_chance(readings, which):
    readings = np.array(readings)
    sums = CODES @ readings
    exact = math.log10((sums >= sums[which]).mean())
    plain = chance.hoeffding(sums, np.square(readings).sum())[which]
    assert exact - 1e-9 <= chance.correlation(readings, CODES[which])[1] <= plain + 1e-9


def test_a_perfect_match_nearly_reaches_one_in_two_to_the_count():
    assert chance.correlation(np.ones(512), np.ones(512))[1] == pytest.approx(-512 * math.log10(2), abs=0.01)


@pytest.mark.parametrize("matches", range(1, 7))
def test_coincidences_bound_the_binomial_tail(matches):
    tail = sum(math.comb(6, k) * 7 ** (6 - k) for k in range(matches, 7)) / 8**6
    assert math.log10(tail) - 1e-9 <= chance.coincidences(matches, 6, 3) <= math.log10(tail) + 0.5
