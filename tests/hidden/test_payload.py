import pytest
from hypothesis import given
from hypothesis import strategies as st

import srdw_fast as sf
from srdw_fast.hidden import Payload, pack, unpack


@given(st.integers(0, 2**16 - 1), st.integers(0, 2**14 - 1))
def test_round_trip(number, validation):
    assert unpack(pack(number, 30, validation)) == Payload(number, validation)


@given(st.text("01", min_size=15, max_size=64))
def test_any_bits_parse_and_pack_again(bits):
    payload = unpack(bits)
    assert pack(payload.number, len(bits), payload.validation) == bits


def test_frozen_vector():
    assert pack(17, 30, 5) == "000000000001000100000010010111"


def test_any_one_wrong_bit_fails_the_check():
    value = int(pack(17, 30), 2)
    assert all(unpack(f"{value ^ 1 << place:030b}").validation for place in range(30))


@pytest.mark.parametrize("arguments", [(2**16, 30), (-1, 30), (0, 14), (0, 30, 2**14), (1.0, 30)])
def test_what_does_not_fit_is_refused(arguments):
    with pytest.raises(sf.InputError):
        pack(*arguments)
