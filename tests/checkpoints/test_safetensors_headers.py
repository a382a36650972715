import hashlib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save, save_file
from samples import network

import srdw_fast as sf
from srdw_fast.checkpoints import Checkpoint
from srdw_fast.checkpoints.formats import stated_hashes


def stated(tensors):
    """As the tools that train Stable Diffusion write them."""
    draft = save(tensors, {"ss_name": "é"})
    body = draft[8 + int.from_bytes(draft[:8], "little") :]
    return {
        "ss_name": "é",
        "sshs_model_hash": hashlib.sha256(body).hexdigest(),
        "sshs_legacy_hash": hashlib.sha256(draft[0x100000:0x110000]).hexdigest()[:8],
        "modelspec.hash_sha256": "0x" + hashlib.sha256(body).hexdigest(),
        "checksum": "md5:" + hashlib.md5(body).hexdigest().upper(),
        "short": hashlib.sha256(body).hexdigest()[:12],
        "base_model_hash": "ab" * 32,
    }


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_file(tensors := network(512), "m.safetensors", stated(tensors))
    return Path("m.safetensors")


def test_stated_hashes_are_true_of_each_copy_and_are_restored(model, key):
    sf.protect_checkpoint(model, key, "Acme", "out.safetensors")
    sf.issue(model, key, ["Acme", "Globex"], "release")
    copies = [Path("out.safetensors"), *Path("release").rglob("*.safetensors")]
    assert len(copies) >= 3
    for path in copies:
        assert safe_open(path, "pt").metadata() == stated(load_file(path)) != safe_open(model, "pt").metadata()
        assert Checkpoint(path).settings() == Checkpoint(model).settings()
    sf.restore_checkpoint("out.safetensors", key, "back.safetensors")
    assert Path("back.safetensors").read_bytes() == model.read_bytes()


def test_settings_are_the_metadata_that_says_something_else(model):
    assert Checkpoint(model).settings().keys() == {"ss_name", "base_model_hash"}
    save_file(network(64), model, {"format": "pt", "lm_head": "body.2.weight"})
    assert Checkpoint(model).settings() == {}


@given(st.from_regex(stated_hashes.HASH, fullmatch=True))
def test_a_hash_keeps_its_spelling(value):
    other = stated_hashes.restated(value, "0f" * 64)
    assert len(other) == len(value)
    assert stated_hashes.restated(other, stated_hashes.HASH.fullmatch(value)[2].lower()) == value
