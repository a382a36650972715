import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import srdw_fast as sf
from srdw_fast.stored import packing


@given(st.lists(st.integers(0, 2**64 - 1)))
def test_arrays_pack_and_unpack(values):
    assert packing.unpack(packing.pack({3: np.array(values, np.uint64)}))[3].tolist() == values


@given(st.binary(max_size=60))
def test_any_bytes_unpack_or_are_refused(data):
    for candidate in (data, packing.zlib.compress(data)):
        try:
            value = packing.unpack(candidate)
        except sf.InputError:
            continue
        assert packing.plain(packing.unpack(packing.pack(value))) == packing.plain(value)


def test_inflation_stops_at_the_limit():
    with pytest.raises(sf.InputError, match="inflates past"):
        packing.inflate(packing.zlib.compress(bytes(10**7)), 1000)
