import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import srdw_fast as sf
from srdw_fast.stored import key_file


def test_a_saved_key_is_private_and_is_never_replaced(tmp_path):
    key, path = sf.Key.generate(), tmp_path / "owner.key"
    key.save(path)
    assert path.stat().st_mode & 0o777 == 0o600
    with pytest.raises(sf.InputError, match="already exists"):
        sf.Key.generate().save(path)
    assert sf.Key.load(path) == key != sf.Key.generate()
    assert list(tmp_path.iterdir()) == [path]
    assert json.loads(path.read_text())["secret"] not in repr(key)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_key_that_an_editor_saved_again_loads(tmp_path, key, encoding):
    key.save(path := tmp_path / "key")
    path.write_text(path.read_text().replace("\n", "\r\n"), encoding)
    assert sf.Key.load(path) == key


@pytest.mark.parametrize("passphrase", [None, "open sesame"])
@given(st.integers(0, 360), st.binary(max_size=4), st.integers(0, 4))
def test_a_damaged_key_file_never_gives_another_key(
    tmp_path_factory, monkeypatch, key, passphrase, at, inserted, removed
):
    monkeypatch.setattr(key_file, "COST", 10)
    key.save(path := tmp_path_factory.mktemp("key") / "key", passphrase)
    data = path.read_bytes()
    at %= len(data)
    path.write_bytes(data[:at] + inserted + data[at + removed :])
    try:
        assert sf.Key.load(path, passphrase) == key
    except sf.InputError as error:
        assert str(path) in str(error)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (sf.Key(bytes(32)).public_pem(), "public key"),
        (b"[" * 4000, "not a key"),
        (bytes(5000), "larger than"),
        (b'{"format": "srdw-fast key", "version": 3}', "upgrade"),
    ],
    ids=["public", "nested", "large", "newer"],
)
def test_other_files_are_refused(tmp_path, content, cause):
    (tmp_path / "key").write_bytes(content)
    with pytest.raises(sf.InputError, match=cause):
        sf.Key.load(tmp_path / "key")
