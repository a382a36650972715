"""Keys and ledgers are recognised however they were saved."""

import csv
import io
import json
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from hypothesis import given
from hypothesis import strategies as st

import srdw_fast as sf
from srdw_fast import owners
from srdw_fast.files import write_new
from srdw_fast.release.copies.ledger import read_ledger
from srdw_fast.stored.ledger import COLUMNS

KEY = sf.Key(bytes(range(32)))
FIELDS = {"format": "srdw-fast key", "version": 1, "id": KEY.id.hex(), "secret": bytes(range(32)).hex()}
ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"])


def spelt(value, escaped):
    plain = not escaped or not isinstance(value, str)
    return json.dumps(value) if plain else '"' + "".join(f"\\u{ord(char):04X}" for char in value) + '"'


@given(st.permutations(list(FIELDS)), st.integers(0, 60), st.booleans(), ENCODINGS)
def test_a_key_that_loads_is_never_replaced(tmp_path, order, indent, escaped, encoding):
    items = (f"{' ' * indent}{spelt(name, escaped)}:{spelt(FIELDS[name], escaped)}" for name in order)
    (path := tmp_path / "notes.txt").write_bytes(("{" + ",\r\n".join(items) + "}").encode(encoding))
    assert sf.Key.load(path) == KEY
    with pytest.raises(sf.InputError, match="a secret key, which is never replaced"):
        write_new(path, b"", overwrite=True)


def test_a_key_is_recognised_with_any_byte_lost():
    data = json.dumps(FIELDS).encode()
    assert {owners.recognise(data[:at] + data[at + 1 :]) for at in range(len(data))} == {owners.SECRET_KEY}


@pytest.mark.parametrize("form", [PrivateFormat.PKCS8, PrivateFormat.OpenSSH])
def test_other_private_keys_are_recognised(form):
    data = KEY.signing_key.private_bytes(Encoding.PEM, form, NoEncryption())
    for saved in (data, KEY.public_pem() + data, json.dumps({"private_key": data.decode()}).encode()):
        assert owners.recognise(saved) == owners.SECRET_KEY
    assert owners.recognise(b"\xef\xbb\xbf\n" + KEY.public_pem()) == owners.PUBLIC_KEY


@given(st.permutations([*COLUMNS, "paid"]), st.sampled_from(",;\t|"), st.integers(0, 19), ENCODINGS)
def test_a_ledger_is_recognised_as_spreadsheets_save_it(tmp_path, columns, separator, titles, encoding):
    rows = [["Licensee", "export " * 100]] * titles + [map(str.upper, columns)]
    csv.writer(text := io.StringIO(), delimiter=separator).writerows(rows)
    (path := tmp_path / "sheet").write_bytes(text.getvalue().encode(encoding))
    assert owners.owners_file(path) == owners.LEDGER
    assert not encoding.startswith("utf-8") or read_ledger(path, KEY) == []


def test_a_ledger_is_recognised_without_its_heading():
    data = (Path(__file__).parent / "vectors/1/ledger.csv").read_bytes()
    assert owners.recognise(data.split(b"\n", 1)[1]) == owners.LEDGER


@pytest.mark.parametrize(
    "text",
    [
        '{"secret": 3200, "format": 4289}',
        'HEAD = "-----BEGIN PRIVATE KEY-----"',
        "The licensee may copy the model.",
        "",
    ],
)
def test_a_model_s_own_files_are_not_the_owner_s(text):
    assert owners.recognise(text.encode()) is None


@given(st.binary(max_size=200))
def test_any_bytes_get_an_answer(data):
    assert owners.recognise(json.dumps(FIELDS).encode() + data) == owners.SECRET_KEY
