"""Small inputs that would take a great deal of memory."""

import io
import struct
import tracemalloc
import zlib

import msgpack
import pytest
from PIL import Image

import srdw_fast as sf
from srdw_fast.stored import packing


def peak_until_refused(read, cause):
    tracemalloc.start()
    try:
        with pytest.raises(sf.InputError, match=cause):
            read()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_an_idx_file_that_declares_a_gigabyte(tmp_path):
    (tmp_path / "idx").write_bytes(struct.pack(">4I", 0x803, 1024, 1024, 1024) + bytes(9))
    read = sf.srdw.open_dataset
    assert peak_until_refused(lambda: read(tmp_path / "idx"), "holds 9") < 1 << 22


def test_millions_of_values_in_a_few_kilobytes():
    row = b"\xdc\xff\xff" + b"\xc0" * 0xFFFF
    data = zlib.compress(b"\xdc\x00\x80" + row * 0x80)
    assert peak_until_refused(lambda: packing.unpack(data), "far more values") < 1 << 25  # they would take 64 MiB


def test_a_long_list_of_tensors_is_no_bomb():
    rows = [[[f"layers.{number}.bias"], True, "float32", [8, 8], 16384, None, []] for number in range(100_000)]
    assert packing.unpack(packing.pack(rows)) == rows


def test_a_key_sample_far_larger_than_it_declares():
    Image.new("1", (9000, 9000)).save(picture := io.BytesIO(), "PNG")
    with pytest.raises(sf.InputError, match="not 8x8 pixels"):
        sf.srdw.KeySamples.from_bytes(msgpack.packb([1, 10, 1, 8, 8, [0.0], [1.0], [picture.getvalue()]]))
