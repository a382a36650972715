import zlib
from dataclasses import replace

import msgpack
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import cloned, same_bits

import srdw_fast as sf
from srdw_fast.stored import packing
from srdw_fast.stored.record import Record

SLOT = "srdw-fast max_change"
KEY = sf.Key(bytes(32))


def model():
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(256, 512, generator=generator) / 20 for name in "abc"}


@pytest.fixture(scope="module")
def contents():
    return sf.protect(model(), KEY, "Acme", max_change=0.2).open(KEY)


def fields_of(record):
    return packing.unpack(record.to_bytes())


@given(
    notes=st.dictionaries(st.sampled_from([SLOT, "namesake", "z"]), st.sampled_from([b"", b"0.3", b"-1", b"\xff"])),
    max_change=st.sampled_from([0.04, 0.0]) | st.floats(0, 0.3),
    excluded=st.sets(st.integers(0, 2)).map(sorted).map(tuple),
)
def test_notes_allowance_and_exclusions_come_back_apart(contents, notes, max_change, excluded):
    data = replace(contents.record, notes=notes, max_change=max_change, excluded=excluded).to_bytes()
    back = Record.from_bytes(data, contents.directory)
    assert (back.notes, back.max_change, back.excluded) == (notes, max_change, excluded)
    assert back.to_bytes() == data


def test_the_optional_fields_are_stored_only_when_used(contents):
    fields = fields_of(contents.record)
    assert fields["notes"] == {SLOT: b"0.2"} and fields.keys().isdisjoint({"excluded", "namesake"})
    assert fields_of(replace(contents.record, max_change=0.04))["notes"] == {}


@pytest.mark.parametrize("max_change", [0.04, 0.2])
def test_a_note_named_like_the_allowance_is_only_a_note(max_change):
    original = model()
    receipt = sf.protect(marked := cloned(original), KEY, "Acme", max_change=max_change, notes={SLOT: b"0.3"})
    assert (receipt.open(KEY).notes, receipt.open(KEY).record.max_change) == ({SLOT: b"0.3"}, max_change)
    sf.restore(marked, KEY, receipt)
    assert same_bits(marked, original)


@pytest.mark.parametrize(
    "wrong",
    [
        *({"excluded": numbers} for numbers in ([3], [-1], [1, 1], [2, 0], ["a"], [True], 1)),
        {"namesake": "text"},
        *({"notes": {SLOT: text}} for text in (b"nan", b"-1", b"much")),
    ],
    ids=str,
)
def test_a_malformed_field_is_refused(contents, wrong):
    fields = msgpack.unpackb(zlib.decompress(contents.fields["record"]), strict_map_key=False)
    with pytest.raises(sf.InputError, match="malformed"):
        Record.from_bytes(zlib.compress(msgpack.packb(fields | wrong)), contents.directory)
