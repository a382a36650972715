"""A signature as bytes or text, its outer statement, and a key that is typed where none belongs."""

import json
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import save_model
from torch import nn

import srdw_fast as sf
from srdw_fast.cli import main


@pytest.fixture
def signed(key, tmp_path):
    model = nn.ModuleDict({"wte": nn.Embedding(9, 4), "lm_head": nn.Linear(4, 9, bias=False)})
    model["lm_head"].weight = model["wte"].weight
    save_model(model, str(tmp_path / "model.safetensors"))
    sf.sign(tmp_path / "model.safetensors", key)
    return model, Path(tmp_path, "model.safetensors.sig").read_text()


@pytest.mark.parametrize("form", [str, str.encode, lambda text: bytearray(text.encode())])
def test_a_tied_module_is_intact_whichever_name_was_saved(key, signed, form):
    model, signature = signed
    assert sf.verify_signature(model, key.public_pem(), form(signature)).intact
    model["wte"].weight = nn.Parameter(torch.ones(9, 4))
    assert not sf.verify_signature(model, key.public_pem(), form(signature)).intact


def test_a_bundle_does_not_pass_on_its_manifest_alone(key, signed):
    model, bundle = signed[0], json.loads(signed[1])
    del bundle["verificationMaterial"]["publicKey"]["hint"]
    with pytest.raises(sf.InputError, match="damaged or forged"):
        sf.verify_signature(model, key.public_pem(), json.dumps(bundle))


def test_a_key_given_as_a_stray_argument_is_not_echoed(key, tmp_path):
    key.save(tmp_path / "key")
    text = (tmp_path / "key").read_text()
    result = CliRunner().invoke(main, ["verify", "model", text, "--json"])
    assert result.exit_code == 2 and json.loads(text)["secret"] not in result.output
