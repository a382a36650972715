"""Each file is refused with a message or read harmlessly, in a process whose memory is capped."""

import io
import json
import os
import pickle
import subprocess
import sys
import zipfile
import zlib

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save

import srdw_fast as sf
from srdw_fast.checkpoints import Checkpoint
from srdw_fast.stored import receipt as receipts

CAPPED = """
import json, resource, sys
import torch, srdw_fast as sf
resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
for model, receipt in json.loads(sys.argv[1]):
    try:
        print(sf.verify_checkpoint(model, sf.Key(bytes(range(32))), receipt).verdict)
    except sf.InputError as error:
        print(ascii(str(error)))
"""


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def safetensors(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def tensor(shape, end):
    return {"dtype": "F32", "shape": shape, "data_offsets": [0, end]}


def pickled(value, **settings):
    torch.save(value, buffer := io.BytesIO(), **settings)
    return buffer.getvalue()


def compressed(data):
    with (
        zipfile.ZipFile(io.BytesIO(data)) as source,
        zipfile.ZipFile(out := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as target,
    ):
        for name in source.namelist():
            target.writestr(name, source.read(name))
    return out.getvalue()


def test_hostile_files_are_refused_under_a_memory_cap(tmp_path, key):
    ran, cycle, laughs, one = tmp_path / "ran", {}, [torch.ones(1)], json.dumps(tensor([1], 4))
    cycle["self"] = cycle
    for _ in range(30):
        laughs = [laughs] * 10
    files = [
        ("inconclusive", pickled({"w": RunsCode(ran)})),
        ("inconclusive", pickled({"w": RunsCode(ran)}, _use_new_zipfile_serialization=False)),
        ("did not write", pickle.dumps(RunsCode(ran), 2)),
        ("inconclusive", pickled({"w": np.array([RunsCode(ran)])})),
        ("inconclusive", pickled(cycle)),
        ("entries", pickled({"w": laughs})),
        ("far more than the file holds", pickled({"w": torch.ones(1).expand(1 << 20, 1 << 20)})),
        ("compressed archive", compressed(pickled({"w": torch.zeros(5 << 22)}))),
        ("cut off", pickled({"w": torch.zeros(9000)})[:20000]),
        ("claims a header", (1 << 60).to_bytes(8, "little") + b"{}"),
        ("cut off inside", (1 << 20).to_bytes(8, "little") + b"{}"),
        ("cut off", safetensors({"w": tensor([1 << 38], 1 << 40)}, bytes(16))),
        ("not a valid", safetensors({"w": tensor([1 << 40, 1 << 40], 16)}, bytes(16))),
        ("not a valid", safetensors({"a": tensor([4], 16), "b": tensor([4], 16)}, bytes(16))),
        ("not a valid", safetensors({"w": tensor([-4], 16)}, bytes(16))),
        ("not a valid", safetensors(f'{{"w": {one}, "w": {one}}}'.encode(), bytes(4))),
        ("not a valid", safetensors(b'{"w":' + b"[" * 100000)),
        ("dimensions", safetensors({"w": tensor([1] * 1000, 4)}, bytes(4))),
        ("empty", b""),
        ("neither", b"<!DOCTYPE html><title>403</title>"),
    ]
    cases = []
    for number, (cause, data) in enumerate(files):
        (tmp_path / f"{number}.bin").write_bytes(data)
        cases.append((cause, str(tmp_path / f"{number}.bin"), None))
    for number, shard in enumerate(["../0.bin", str(tmp_path / "0.bin"), "..", 7]):
        (folder := tmp_path / f"index{number}").mkdir()
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": shard}}))
        cases.append(("not a file in its own folder", str(folder), None))
    (tmp_path / "loop").mkdir()
    (tmp_path / "loop" / "again").symlink_to(".")
    (tmp_path / "pipe").mkdir()
    os.mkfifo(tmp_path / "pipe" / "model.safetensors")
    cases += [("loops", str(tmp_path / "loop"), None), ("special file", str(tmp_path / "pipe"), None)]

    # Only the key's holder can make a receipt or record that is decompressed at all.
    deflater, zeros = zlib.compressobj(), bytes(1 << 24)
    start, again = (deflater.compress(zeros) + deflater.flush(zlib.Z_FULL_FLUSH) for _ in range(2))
    body = receipts._HEAD.pack(b"SRDWRCPT", 1, False, key.id) + key.encrypt("receipt", start + again * 1000)
    (tmp_path / "bomb").write_bytes(body + receipts._checksum(body))
    cases.append(("inflates past", str(tmp_path / "0.bin"), str(tmp_path / "bomb")))

    arguments = json.dumps([case[1:] for case in cases])
    result = subprocess.run([sys.executable, "-c", CAPPED, arguments], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    assert [
        (case, line) for case, line in zip(cases, result.stdout.splitlines(), strict=True) if case[0] not in line
    ] == []
    assert not ran.exists()


SAMPLES = [save({"a": torch.ones(3, 2), "b": torch.arange(4)}), pickled({"a": torch.ones(3, 2), "n": {"b": 1}})]


@settings(max_examples=300)
@given(st.sampled_from(SAMPLES), st.lists(st.tuples(st.integers(0, 400), st.integers(0, 255)), max_size=3))
def test_a_damaged_file_is_read_or_refused(tmp_path, key, sample, changes):
    data = bytearray(sample)
    for at, value in changes:
        data[at % len(data)] = value
    (tmp_path / "model").unlink(missing_ok=True)
    (tmp_path / "model").write_bytes(data)
    try:
        assert sf.verify_checkpoint(tmp_path / "model", key).verdict == "inconclusive"
    except sf.InputError as error:
        assert changes, error


@pytest.mark.parametrize("dtype", ["bool", "uint16", "int8", "complex64", "float8_e4m3fn", "float8_e5m2", "bfloat16"])
def test_dtypes_are_named_as_torch_names_them(tmp_path, dtype):
    tensors = {"t": torch.zeros(4, 6, dtype=getattr(torch, dtype)), "scalar": torch.tensor(3)}
    (tmp_path / "model").write_bytes(save(tensors))
    read = Checkpoint(tmp_path / "model").tensors()
    assert {name: (t.dtype, t.shape) for name, t in read.items()} == {n: (t.dtype, t.shape) for n, t in tensors.items()}
