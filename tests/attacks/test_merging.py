"""Extraction and merging, against their definitions and against PEFT."""

import pytest
import torch
from safetensors.torch import save_file

import srdw_fast as sf
from srdw_fast.attacks import Extract, ExtractAdapter, MergeAdapter, MergeBase


@pytest.fixture
def base():
    return {"embeddings.weight": torch.randn(50, 40), "layer.weight": torch.randn(60, 40), "layer.bias": torch.ones(60)}


@pytest.fixture
def tuned(base):
    update = (torch.randn(60, 6) * 0.5 ** torch.arange(6)) @ torch.randn(6, 40)
    changed = {name: tensor + (update if name == "layer.weight" else 1) for name, tensor in base.items()}
    return {f"body.{name}": tensor for name, tensor in changed.items()} | {"head.weight": torch.randn(2, 60)}


def test_extraction_keeps_the_best_approximation_of_the_update_whole_or_as_factors(base, tuned):
    state, extracted = torch.get_rng_state(), Extract(base, 2)(tuned)
    left, values, right = torch.linalg.svd(tuned["body.layer.weight"] - base["layer.weight"])
    expected = base["layer.weight"] + left[:, :2] * values[:2] @ right[:2]
    assert torch.allclose(extracted["body.layer.weight"], expected, atol=1e-3)
    assert torch.equal(extracted["body.embeddings.weight"], base["embeddings.weight"])
    assert torch.equal(extracted["head.weight"], tuned["head.weight"]) and torch.equal(state, torch.get_rng_state())
    adapter = ExtractAdapter(base, 2)(tuned)
    assert sorted(adapter) == [f"base_model.model.body.layer.lora_{factor}.weight" for factor in "AB"]
    assert torch.allclose(MergeAdapter(adapter)(base)["layer.weight"], expected, atol=1e-3)


def test_a_merge_with_the_base_keeps_its_share_and_can_be_written_as_text(base, tuned, tmp_path):
    save_file(base, tmp_path / "base.safetensors")
    merged = sf.attacks.parse(f"merge-base:{tmp_path}/base.safetensors,0.25")(tuned)
    assert torch.allclose(merged["body.layer.bias"], torch.full((60,), 1.25))
    assert sf.attacks.parse("extract:owner/base,rank=4") == Extract("owner/base", 4)


def test_a_base_or_an_adapter_that_does_not_fit_is_refused(base, tuned):
    stranger = {"other.weight": torch.randn(60, 40)}
    for attack in (Extract(stranger), MergeBase(stranger), MergeAdapter(stranger), ExtractAdapter(tuned)):
        with pytest.raises(sf.InputError):
            attack(tuned)
    with pytest.raises(sf.InputError, match="no such module"):
        MergeAdapter(ExtractAdapter(base, 2)(tuned))(stranger)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("rslora", [False, True])
def test_an_issued_adapter_of_gpt2_merges_as_peft_merges_it_and_is_traced(key, tmp_path, rslora):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=2, n_embd=256, n_head=2, vocab_size=100, n_positions=16)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder := tmp_path / "base")

    def base():
        return transformers.GPT2LMHeadModel.from_pretrained(str(folder))

    patterns = {"rank_pattern": {"c_fc": 4}, "alpha_pattern": {"h.1.attn.c_proj": 3}, "use_rslora": rslora}
    lora = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, **patterns)
    peft.get_peft_model(base(), lora).save_pretrained(tmp_path / "lora")
    done = sf.issue(tmp_path / "lora", key, ["Acme", "Bolt"], tmp_path / "release")
    copy = done.ledger.parent / done.written[1].copy
    loaded = peft.PeftModel.from_pretrained(base(), copy)
    assert [one.name for one in sf.trace(loaded, key, done.ledger).licensees] == ["Bolt"]
    merged = loaded.merge_and_unload()
    torch.testing.assert_close(MergeAdapter(copy)(base()).state_dict(), merged.state_dict())
    found = sf.trace(merged, key, done.ledger)
    assert [one.name for one in found.licensees] == ["Bolt"]
    assert any("8 of 8 updates" in one.detail for one in found.report.evidence)
