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


def plain():
    shapes = {"body.a.weight": (256, 256), "body.attn.bias": (1, 4, 8, 8), "head.0.weight": (9, 9), "head.0.bias": (9,)}
    return {name: torch.randn(shape) / 20 for name, shape in (shapes | {"head.1.weight": (9, 9)}).items()}


def without(state, start, prefix="body."):
    return {name.removeprefix(prefix): tensor for name, tensor in state.items() if not name.startswith(start)}


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_only_what_loading_could_have_done_is_allowed(tmp_path, tmp_path_factory):
    torch.manual_seed(0)
    (tmp_path / "config.json").write_text("{}")
    save_file(never_saved := plain(), tmp_path / "model.safetensors")
    sf.protect(never_saved, KEY, "Acme")
    assert sf.verify(without(never_saved, "head"), KEY).verdict == "changed"
    path = sf.protect_checkpoint(tmp_path, KEY, "Acme", tmp_path_factory.mktemp("out") / "model").output
    signature, state = sf.sign(path, KEY, overwrite=True).signature, load_file(path / "model.safetensors")
    for model, intact in [
        (without(state, "head"), True),
        (state | {"norm.num_batches_tracked": torch.tensor(0)}, True),
        (state | {"norm.num_batches_tracked": torch.randn(9, 9)}, False),
        (without(state, "head.0.bias"), False),
        (without(state, "head.1"), False),
        (without(state, "body.attn.bias", prefix=""), False),
    ]:
        assert sf.verify(model, KEY).intact == sf.verify_signature(model, KEY.public_pem(), signature).intact == intact


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_configuration_that_shortens_a_head_is_a_change(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 512, "num_attention_heads": 2, "num_hidden_layers": 1}
    head = {f"decoder_{name}": size for name, size in (sizes | {"num_hidden_layers": 2}).items()}
    tf.ViTMAEForPreTraining(tf.ViTMAEConfig(image_size=32, **sizes, **head)).save_pretrained(tmp_path / "model")
    marked = sf.protect_checkpoint(tmp_path / "model", KEY, "Acme", tmp_path / "out").output
    for layers, verdict in ((2, "intact"), (1, "changed")):
        model = tf.ViTMAEForPreTraining.from_pretrained(marked, decoder_num_hidden_layers=layers)
        assert sf.verify(model, KEY).verdict == verdict
