"""The customer's check of a model in memory."""

from pathlib import Path

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file
from torch import nn

import srdw_fast as sf

KEY = sf.Key(bytes(range(32)))
PUBLIC = KEY.public_pem()
SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}


def as_published(model, folder, rename, extra):
    """Saved as old releases of transformers saved the models that are still on the hub."""
    for parameter in model.parameters():
        parameter.data.normal_()
    model.save_pretrained(folder)
    state = {rename(name): tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(state | extra, folder / "model.safetensors", {"format": "pt"})
    sf.sign(folder, KEY, "Acme")
    return folder


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return as_published(
        tf.BertForPreTraining(tf.BertConfig(vocab_size=512, max_position_embeddings=8, **SIZES)),
        tmp_path_factory.mktemp("bert"),
        lambda name: name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"),
        {"bert.embeddings.position_ids": torch.arange(8)[None]},
    )


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    return as_published(
        tf.GPT2LMHeadModel(tf.GPT2Config(vocab_size=128, n_positions=128, n_embd=64, n_layer=2, n_head=2)),
        tmp_path_factory.mktemp("gpt2"),
        lambda name: name.removeprefix("transformer."),
        {f"h.{layer}.attn.bias": torch.ones(1, 1, 8, 8).tril() for layer in range(2)},
    )


def check(model, folder):
    return sf.verify_signature(model, PUBLIC, f"{folder}.sig")


@pytest.mark.parametrize(
    ("name", "kind", "unchecked"),
    [
        ("bert", "BertForPreTraining", "config.json"),
        ("bert", "BertForMaskedLM", "bert.pooler.dense.weight"),
        ("bert", "BertModel", "cls.predictions.bias"),
        ("gpt2", "GPT2LMHeadModel", "transformer.h.0.attn.bias"),
        ("gpt2", "GPT2Model", "h.1.attn.bias"),
    ],
)
def test_a_model_is_intact_after_loading(request, name, kind, unchecked):
    model = getattr(tf, kind).from_pretrained(folder := request.getfixturevalue(name))
    report = sf.verify_signature(model, PUBLIC, licensee="Acme")
    assert report.intact and unchecked in report.unchecked
    untied = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for form in (model.state_dict(), untied, nn.ModuleDict({"module": model})):
        assert check(form, folder).changes == ()


def test_layers_that_loading_renames_are_paired(tmp_path):
    model = tf.ViTModel(tf.ViTConfig(image_size=8, patch_size=4, **SIZES))
    model = tf.ViTModel.from_pretrained(folder := as_published(model, tmp_path / "vit", str, {}))
    assert check(model, folder).intact
    name, weight = list(model.named_parameters())[8]
    weight.data.view(-1)[0] += 1
    assert [change.tensor for change in check(model, folder).changes] == [name]


def swap(model):
    own = model.bert.encoder.layer[0].attention.self
    own.query.weight, own.key.weight = own.key.weight, own.query.weight


def tie_elsewhere(model):
    model.cls.predictions.decoder.weight = nn.Parameter(model.cls.predictions.decoder.weight.data + 1)


@pytest.mark.parametrize(
    ("change", "found"),
    [
        (swap, "attention.self.key.weight modified"),
        (tie_elsewhere, "decoder.weight modified"),
        (lambda m: m.bert.embeddings.LayerNorm.bias.data[3:4].add_(1e-6), "embeddings.LayerNorm.bias modified"),
        (lambda m: m.bert.embeddings.position_ids.zero_(), "position_ids modified"),
        (lambda m: m.half(), "word_embeddings.weight modified"),
        (lambda m: m.bert.encoder.layer.pop(1), "layer.1.output.dense.weight missing"),
        (lambda m: m.bert.encoder.layer.append(m.bert.encoder.layer[0]), "layer.2.output.dense.weight added"),
        (lambda m: setattr(m.cls.predictions.transform.dense, "bias", None), "transform.dense.bias missing"),
        (lambda m: setattr(m.cls.predictions, "transform", nn.Identity()), "transform.dense.weight missing"),
        (lambda m: m.bert.register_parameter("gate", nn.Parameter(torch.ones(1))), "bert.gate added"),
    ],
)
def test_nothing_that_changes_behaviour_passes(bert, change, found):
    change(model := tf.BertForMaskedLM.from_pretrained(bert))
    for form in (model,) if "position_ids" in found else (model, model.state_dict()):
        assert any(f"{change.tensor} {change.kind}".endswith(found) for change in check(form, bert).changes)


def test_what_loading_leaves_out_or_makes_up_is_a_change(bert, gpt2):
    assert not check(tf.BertModel.from_pretrained(bert, num_hidden_layers=1), bert).intact
    assert not check(tf.BertForMaskedLM.from_pretrained(bert, num_hidden_layers=1), bert).intact
    assert not check(tf.BertForSequenceClassification.from_pretrained(bert), bert).intact
    (model := tf.BertForPreTraining.from_pretrained(bert)).bert.pooler = None
    assert not check(model, bert).intact and not check(model.state_dict(), bert).intact
    (model := tf.GPT2LMHeadModel.from_pretrained(gpt2)).lm_head = nn.Identity()
    assert not check(model, gpt2).intact
    (model := tf.GPT2LMHeadModel.from_pretrained(gpt2)).lm_head.weight = model.transformer.wpe.weight
    assert not check(model, gpt2).intact and not check(model.state_dict(), gpt2).intact


def test_one_weight_is_located_on_each_device(key, tmp_path, device):
    model = nn.Sequential(nn.Conv2d(64, 64, 3), nn.BatchNorm2d(64), nn.Linear(8, 8))
    done = sf.protect_checkpoint(model, key, "Acme", tmp_path / "out.safetensors")
    model.load_state_dict(load_file(done.output))
    model.to(device, memory_format=torch.channels_last)
    assert sf.verify_signature(model, PUBLIC, done.signature.read_bytes()).intact
    model[0].weight.data[40, 0, 0, 0] += 1
    assert check(model, done.output).changes == (sf.Change("0.weight", "modified", 16384, 32768),)


def test_one_of_several_parts(tmp_path):
    model, other, head = nn.Linear(128, 128), nn.Linear(128, 128), nn.Linear(128, 2)
    saved = {"model": model.state_dict(), "ema": other.state_dict(), "head": head.state_dict()}
    torch.save(saved, path := tmp_path / "both.pt")
    sf.sign(path, KEY)
    for one, left in ((model, "ema"), (other, "model")):
        assert check(one, path).intact and left in check(one, path).unchecked
    model.bias.data += 1
    assert [change.tensor for change in check(model, path).changes] == ["bias"]


def test_an_old_signature_and_clear_refusals():
    vectors = Path(__file__).parents[1] / "vectors"
    state = load_file(vectors / "1/marked.safetensors")
    assert check(state, vectors / "1/marked.safetensors").intact
    assert not check({}, vectors / "1/marked.safetensors").intact
    with pytest.raises(sf.InputError, match="give `signature`"):
        sf.verify_signature(state, PUBLIC)
    with pytest.raises(sf.InputError, match="bytes, not tensors"):
        check(state, vectors / "signed/export.bin")
