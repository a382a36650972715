"""Files of each stored format's version 1. They must open in every later release: never regenerate them."""

import hashlib
from pathlib import Path

import numpy as np
import pytest

import srdw_fast as sf
from srdw_fast.forensics.examining import parts_of
from srdw_fast.marks import codes, names
from srdw_fast.marks.fingerprint import pattern
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.protection.recognition import compare

FOLDER = Path(__file__).parent / "vectors" / "1"
MODEL, RECEIPT = FOLDER / "marked.safetensors", FOLDER / "marked.safetensors.receipt"
MESSAGE = "Müller & Söhne"
ORIGINAL = "5b8b9f16f9ecf4664d55f4ea794145e3d6189b11677a31a835872adf586bc886"
COMMITMENT = "srdw-fast commitment 1 3929e3207da72fcca4b687ed193c0d89541453946b9c8d650feadc871a160af9"


def test_key(key):
    assert sf.Key.load(FOLDER / "test.key") == key
    assert key.id.hex() == "370299aec1b28be8"
    assert key.derive("seal").hex() == "4ecbb24cddc81a5069950c7d9e41c8de877e28d418e8559d48159f11121f2b54"
    assert key.public_pem() == (FOLDER.parent / "signed/test.key.pub").read_bytes()
    assert key.public_pem().endswith((FOLDER / "test.key.pub").read_bytes())


def test_message_code(key):
    assert np.packbits(codes.encode(key, b"Acme") < 0).tobytes().hex() == (
        "5b213849aa5d8e67c61893c34e7ea8df50e9bbfe309331d5c211385d43a1e27b"
        "d7dce9501b22a8f27a7e8d17a910cf7b66f6a3f4494abae372e324c5f4ccf9c4"
    )


def test_marks(key, device):
    report = sf.verify_checkpoint(MODEL, key)
    assert (report.verdict, report.message) == ("intact", MESSAGE)
    assert [(found.mark, round(found.log10_p)) for found in report.evidence] == [
        ("fingerprint", -50),
        ("digits", -76),
        ("seal", -289),
    ]
    entries = names.in_order(parts_of(MODEL)[""].read())[0]
    sums = pattern.read(entries, key, pattern.slots(entries)).sums
    assert hashlib.sha256(sums).hexdigest() == "7f92430ab70abc0c52c34cb8d5bf97dd1c6d90759fc7c7dacb2691c43b8eb509"


def test_the_weights_of_a_large_models_matrices(key):
    shapes = [(50000, 768), (3072, 768), (768, 3072), (3072, 768), (768, 768), (100, 768), (1, 197, 768)]
    entries = [Entry.of_array("", "float32", shape, 4, np.empty(0)) for shape in shapes]
    found = {number: (slot.rank, slot.weight) for number, slot in pattern.slots_by_shape(entries).items()}
    assert found == {0: (0, 253), 1: (0, 1024), 2: (0, 1024), 3: (1, 1024), 4: (0, 256), 6: (0, 65)}


@pytest.mark.parametrize("receipt", [None, RECEIPT])
def test_record_and_commitment(tmp_path, key, receipt):
    sf.restore_checkpoint(MODEL, key, tmp_path / "original", receipt)
    assert hashlib.sha256((tmp_path / "original").read_bytes()).hexdigest() == ORIGINAL
    assert sf.verify_checkpoint(tmp_path / "original", key, RECEIPT).verdict == "unmarked"
    assert sf.check_commitment(COMMITMENT, tmp_path / "original", key, RECEIPT)


def test_receipt(key):
    contents = sf.Receipt.load(RECEIPT).open(key)
    assert (contents.message, contents.notes, contents.attachments) == (MESSAGE, {"n": b"note"}, {"a": b"attachment"})
    assert [(edit.tensor, edit.indices.tolist()) for edit in contents.edits] == [("bias", [2])]
    assert contents.record.fingerprint.slots.keys() == {0, 1}
    assert compare(parts_of(MODEL)[""].read(), key, contents.reference).coverage == 1


def test_manifest_and_ledger(key):
    assert sf.verify_signature(MODEL, FOLDER / "test.key.pub").intact
    found = sf.trace(MODEL, key, FOLDER / "ledger.csv")
    assert [suspect.name for suspect in found.licensees] == [MESSAGE]
    assert found.licensees[0].log10_p < -16  # by its copy code: the message alone gives less


@pytest.mark.parametrize("name", ["3/marked", "1/twice.pt"], ids=["an inventory", "one dictionary under two entries"])
def test_checkpoints_of_several_parts(key, tmp_path, name):
    model, receipt = FOLDER.parent / name, FOLDER.parent / f"{name}.receipt"
    owners = [sf.verify_checkpoint(model, key, given) for given in (None, receipt)]
    assert all(report.intact for report in (*owners, sf.verify_signature(model, FOLDER / "test.key.pub")))
    assert owners[0].unchecked == () or name == "1/twice.pt"
    sf.restore_checkpoint(model, key, tmp_path / "original", receipt)
    assert not sf.verify_checkpoint(tmp_path / "original", key).owned
