"""The owner's check of a marked folder that transformers has loaded."""

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file
from torch import nn

import srdw_fast as sf

KEY = sf.Key(bytes(range(32)))


@pytest.fixture(scope="module")
def marked(tmp_path_factory):
    """Saved as old releases of transformers saved the models that are still on the hub."""
    torch.manual_seed(0)
    place = tmp_path_factory.mktemp("bert")
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    model = tf.BertForPreTraining(tf.BertConfig(vocab_size=2048, max_position_embeddings=8, **sizes))
    model.save_pretrained(place / "model")
    state = load_file(path := place / "model/model.safetensors")
    state = {name.replace("Norm.weight", "Norm.gamma"): tensor.clone() for name, tensor in state.items()}
    save_file(state | {"bert.embeddings.position_ids": torch.arange(8)[None]}, path, {"format": "pt"})
    return sf.protect_checkpoint(place / "model", KEY, "Acme", place / "out").output


@pytest.mark.parametrize(
    ("kind", "unchecked"),
    [
        ("BertForPreTraining", "config.json"),
        ("BertForMaskedLM", "bert.pooler.dense.weight"),
        ("BertModel", "cls.predictions.bias"),
    ],
)
def test_loading_is_no_change(marked, kind, unchecked):
    model = getattr(tf, kind).from_pretrained(marked)
    for form in (model, model.state_dict(), sf.Weights(model), nn.ModuleDict({"module": model})):
        report = sf.verify(form, KEY)
        assert (report.verdict, report.message, report.changes) == ("intact", "Acme", ())
        assert unchecked in report.unchecked
    assert any(name.endswith("position_ids") for name in sf.verify(model.state_dict(), KEY).unchecked)
    assert sf.verify(model, KEY, f"{marked}.receipt").intact


@pytest.mark.parametrize(
    ("change", "found"),
    [
        (lambda m: m.embeddings.LayerNorm.weight.data[3:4].add_(1e-6), "embeddings.LayerNorm.weight modified"),
        (lambda m: m.encoder.layer[1].output.dense.weight.data[5, 5:6].neg_(), "1.output.dense.weight modified"),
        (lambda m: m.embeddings.position_ids.zero_(), "position_ids modified"),
        (lambda m: setattr(m.pooler.dense, "bias", None), "pooler.dense.bias missing"),
        (lambda m: m.register_parameter("gate", nn.Parameter(torch.ones(1))), "gate added"),
    ],
)
def test_a_real_change_is_the_only_one_reported(marked, change, found):
    change(model := tf.BertModel.from_pretrained(marked))
    report = sf.verify(model, KEY)
    assert report.verdict == "changed"
    assert [f"{change.tensor} {change.kind}".endswith(found) for change in report.changes] == [True]


def test_a_layer_that_loading_leaves_out_is_a_change(marked):
    assert sf.verify(tf.BertModel.from_pretrained(marked, num_hidden_layers=1), KEY).verdict == "changed"


def test_a_file_gets_no_allowance(marked, tmp_path):
    state = load_file(marked / "model.safetensors")
    del state["bert.embeddings.position_ids"]
    save_file(state, tmp_path / "model.safetensors", {"format": "pt"})
    assert sf.verify(tmp_path / "model.safetensors", KEY).verdict == "changed"
