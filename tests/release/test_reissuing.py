"""A copy that was shipped and deleted is made again with the same bytes, by any Python and any later release."""

import shutil
import zlib
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import srdw_fast as sf

VECTORS = Path(__file__).parents[1] / "vectors"


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def delete(folder, pattern):
    for path in folder.glob(pattern):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


@pytest.mark.parametrize("with_signature", [False, True])
def test_under_another_zlib(key, tmp_path, monkeypatch, with_signature):
    (model := tmp_path / "model").mkdir()
    save_file({f"layers.{n}.weight": torch.randn(256, 256) * 0.03 for n in range(24)}, model / "model.safetensors")
    (model / "config.json").write_text("{}")
    (tmp_path / "key.pub").write_bytes(key.public_pem())
    first = sf.issue(model, key, ["Acme"], release := tmp_path / "release")
    before = contents(copy := release / first.written[0].copy)
    delete(release / "copies", "acme*" if with_signature else copy.name)
    compress = zlib.compress
    monkeypatch.setattr(zlib, "compress", lambda data, _: compress(data, 1))
    assert len(sf.issue(model, key, ["Acme", "Globex"], release).written) == 2
    assert contents(copy) == before and sf.verify_signature(copy, tmp_path / "key.pub").intact
    assert [found.name for found in sf.trace(copy, key, first.ledger).licensees] == ["Acme"]

    delete(release / "copies", "acme*" if with_signature else copy.name)
    (model / "config.json").write_text("[]")
    with pytest.raises(sf.InputError, match="files have changed"):
        sf.issue(model, key, ["Acme", "Initech"], release)
    assert list(release.glob("copies/initech*")) and not copy.exists()


def test_a_release_of_a_checkpoint_that_was_saved_and_grouped_otherwise_goes_on(key, tmp_path):
    release = shutil.copytree(VECTORS / "1/release-of-a-pickle", tmp_path / "release")
    (copy,) = release.glob("copies/*.pt")
    sf.restore_checkpoint(copy, key, tmp_path / "model.pt", next(release.glob("receipts/*")))
    copy.unlink()
    done = sf.issue(tmp_path / "model.pt", key, ["Acme", "Globex"], release)
    for row in done.written:
        assert sf.verify_signature(release / row.copy, VECTORS / "1/test.key.pub").intact
        assert [found.name for found in sf.trace(release / row.copy, key, done.ledger).licensees] == [row.licensee]
    assert len(done.written) == 2


def test_a_folder_that_has_no_inventories(key, tmp_path):
    release = shutil.copytree(VECTORS / "1/release", tmp_path / "release")
    (copy,) = (path for path in release.glob("copies/*") if path.is_dir())
    before, report = contents(release / "copies"), sf.verify_checkpoint(copy, key)
    assert (report.intact, report.unchecked) == (True, ("config.json",))
    assert sf.verify_signature(copy, VECTORS / "1/test.key.pub").intact
    sf.restore_checkpoint(copy, key, tmp_path / "model", next(release.glob("receipts/*")))
    delete(release / "copies", "*")
    sf.issue(tmp_path / "model", key, ["Acme"], release)
    assert contents(release / "copies") == before
    (new,) = sf.issue(tmp_path / "model", key, ["Acme", "Globex"], release).written
    assert sf.verify_checkpoint(release / new.copy, key).unchecked == ()
