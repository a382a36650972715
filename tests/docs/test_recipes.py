"""Runs the programs in docs/guide/recipes.md as they stand."""

import json
import subprocess
import sys
from http.client import HTTPConnection
from pathlib import Path

import pytest
import torch
from docs.pages import ROOT, blocks
from safetensors.torch import load_file, save_file

import srdw_fast as sf

TRAINER, FSDP, SERVER = (block.text for block in blocks(ROOT / "docs/guide/recipes.md"))
pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def owner(key, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    key.save("owner.key")
    monkeypatch.setenv("OWNER_KEY", Path("owner.key").read_text())
    Path("owner.key.pub").write_bytes(key.public_pem())


@pytest.fixture
def model():
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 2}
    return BertForSequenceClassification(BertConfig(vocab_size=512, **sizes))


def test_trainer(key, model):
    pytest.importorskip("accelerate")
    train_set = [{"input_ids": torch.randint(512, (8,)), "labels": at % 2} for at in range(16)]
    exec(TRAINER, {"model": model, "train_set": train_set})
    assert sorted(path.name for path in Path("acme").iterdir()) == ["config.json", "model.safetensors"]
    marked = type(model).from_pretrained("acme")
    assert sf.verify(marked, key).message == "Acme"
    assert sf.verify_signature(marked, "owner.key.pub", licensee="Acme", product="Sentiment 2").intact


def test_fsdp_on_two_ranks(key):
    Path("train.py").write_text(FSDP)
    ranks = ["--nproc-per-node", "2", "--standalone", "--local-addr", "127.0.0.1"]
    subprocess.run([sys.executable, "-m", "torch.distributed.run", *ranks, "train.py"], check=True, timeout=300)
    state = load_file("acme.safetensors")
    assert state["0.weight"].shape == (512, 512) and sf.verify(state, key).intact
    assert sf.verify_signature(state, "owner.key.pub", "acme.safetensors.sig", product="Ranker 3").intact


def test_server(key, model, monkeypatch):
    model.save_pretrained("trained")
    for licensee in ("Acme", "Globex"):
        sf.protect_checkpoint("trained", key, licensee, licensee.lower(), product="Sentiment 2")
    Path("serve.py").write_text(SERVER)
    with subprocess.Popen([sys.executable, "serve.py", "acme", "0"], stdout=subprocess.PIPE, text=True) as server:
        try:
            client = HTTPConnection("127.0.0.1", int(server.stdout.readline().split()[-1]), timeout=60)
            client.request("POST", "/", "[1, 2, 3]")
            assert len(json.load(client.getresponse())) == 2
        finally:
            server.kill()

    state = load_file("acme/model.safetensors")
    save_file(state | {"classifier.bias": state["classifier.bias"] + 1}, "acme/model.safetensors", {"format": "pt"})
    monkeypatch.setattr("http.server.HTTPServer", lambda *_: pytest.fail("the server started"))
    for folder, cause in (("acme", "classifier.bias"), ("globex", "not 'Acme'")):
        monkeypatch.setattr(sys, "argv", ["serve.py", folder, "0"])
        with pytest.raises(SystemExit, match=f"Refusing to start.*{cause}"):
            exec(SERVER, {})
