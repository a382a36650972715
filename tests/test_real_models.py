"""The README's examples, and real libraries' ways of saving. The first need the Hugging Face hub."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import timm
import torch
import transformers
from samples import cloned, same_bits

import srdw_fast as sf

README = (Path(__file__).parents[1] / "README.md").read_text()


def test_the_readmes_python(resnet50):
    (example,) = re.findall(r"```python\n(.*?)```", README, re.DOTALL)
    exec(example, scope := {})
    assert scope["report"].intact and scope["report"].evidence[0].log10_p < -100
    assert same_bits(cloned(scope["model"]), cloned(timm.create_model("resnet50.a1_in1k", pretrained=True)))


def test_the_readmes_commands(resnet50):
    (example,) = (block for block in re.findall(r"```sh\n(.*?)```", README, re.DOTALL) if "keygen" in block)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    result = subprocess.run(["bash", "-ec", example], env=os.environ | {"PATH": path}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "Traced to Acme" in result.stdout
    assert Path("original/model.safetensors").read_bytes() == (resnet50 / "model.safetensors").read_bytes()
    (copy,) = Path("release/copies").glob("globex-*/")
    assert sf.verify(timm.create_model(f"local-dir:{copy}", pretrained=True), sf.Key.load("owner.key")).intact


@pytest.mark.parametrize("shard_size", ["4MB", "1GB"])
def test_a_transformers_model_loads_as_before_and_survives_a_round_trip(tmp_path, key, shard_size):
    config = transformers.GPT2Config(vocab_size=3000, n_embd=384, n_head=6, n_layer=2, n_positions=64)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "model", max_shard_size=shard_size)
    sf.protect_checkpoint(tmp_path / "model", key, "Acme", tmp_path / "marked")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "marked")
    assert loaded.lm_head.weight is loaded.transformer.wte.weight and sf.verify(loaded, key).intact

    transformers.AutoModel.from_pretrained(tmp_path / "marked").save_pretrained(tmp_path / "body")
    report = sf.verify_checkpoint(tmp_path / "body", key)
    others = {(change.tensor, change.kind) for change in report.changes if change.kind != "renamed"}
    assert report.message == "Acme" and len(report.changes) > len(others)
    assert others == {("config.json", "modified"), ("generation_config.json", "missing")}
    sf.restore_checkpoint(tmp_path / "body", key, tmp_path / "restored")
    pair = (transformers.AutoModel.from_pretrained(tmp_path / name) for name in ("restored", "model"))
    assert same_bits(*map(cloned, pair))

    loaded.resize_token_embeddings(3010, mean_resizing=False)
    del loaded.transformer.h[0]
    suspect = {
        name.replace(".weight", ".base_layer.weight"): t.to(torch.bfloat16) for name, t in loaded.state_dict().items()
    }
    found = sf.trace(suspect, key, ["Acme", "Other"], tmp_path / "marked.receipt")
    assert [one.name for one in found.licensees] == ["Acme"]
