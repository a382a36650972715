import pytest
import torch

import srdw_fast as sf
from srdw_fast.attacks import CutChannels, NewEmbedding, Resize, Rotate, Slice, Upcycle, attack_checkpoint, parse

transformers = pytest.importorskip("transformers")
TOKENS = torch.arange(24).view(2, 12)


def decoder(kind="llama", **settings):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "vocab_size": 50, "head_dim": 8}
    config = transformers.AutoConfig.for_model(kind, **sizes, num_attention_heads=4, num_key_value_heads=2, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():
        parameter.data.normal_(parameter.ndim == 1, 0.2)
    return model


def same_outputs(one, other):
    with torch.no_grad():
        return torch.allclose(one(TOKENS).logits, other(TOKENS).logits, atol=2e-3)


@pytest.mark.parametrize("attack", [Rotate(), Slice(0), Resize(1.5, 2, 1.5, 2)])
@pytest.mark.parametrize(
    "settings", [{"tie_word_embeddings": True, "mlp_bias": True}, *({"kind": k} for k in ("mistral", "qwen2", "qwen3"))]
)
def test_the_weights_change_and_the_outputs_do_not(attack, settings):
    model = decoder(**settings)
    before = sf.ops.hash_blocks(model)
    derived = attack(model)
    assert same_outputs(derived, model) and torch.equal(sf.ops.hash_blocks(model), before)
    assert not torch.equal(*(one.model.layers[0].mlp.up_proj.weight for one in (derived, model)))


def test_what_is_cut_is_gone():
    cut = Resize(0.5, 0.5, 0.5, 2 / 3)(decoder())
    layers = cut.model.layers
    assert (len(layers), layers[1].mlp.up_proj.weight.shape, layers[1].self_attn.q_proj.weight.shape) == (
        2,
        (24, 16),
        (16, 16),
    )
    sliced = Slice(0.25)(decoder())
    assert sliced.lm_head.weight.shape == (50, 24)
    assert cut(TOKENS).logits.isfinite().all() and sliced(TOKENS).logits.isfinite().all()


@pytest.mark.parametrize("text", ["rotate:3", "upcycle:3", "resize:units=1.5,layers=2", "new-embedding", "slice:0.25"])
def test_a_derived_checkpoint_is_written_and_loads_unless_it_was_sliced(text, tmp_path):
    (model := decoder(tie_word_embeddings=True)).save_pretrained(tmp_path / "model")
    attack_checkpoint(tmp_path / "model", [parse(text)], tmp_path / "derived")
    if text.startswith("slice"):
        with pytest.raises(sf.InputError, match="SlicedLlama"):
            Rotate()(tmp_path / "derived")
    else:
        derived = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "derived")
        assert same_outputs(derived, model) == (text != "new-embedding")


def test_the_weakest_channels_are_cut(trained, data):
    model = sf.attacks.Noise(0)(trained)
    with torch.no_grad():
        model[0].weight[:4], model[4].weight[:, :64], model[4].weight[:16], model[7].weight[:, :16] = 0, 0, 0, 0
        cut, images = parse("cut-channels:0.25")(model), data.tensors[0]
        assert (cut[0].out_channels, cut[1].num_features, cut[4].weight.shape) == (12, 12, (48, 192))
        torch.testing.assert_close(cut(images), model(images), atol=1e-4, rtol=0)


@pytest.mark.parametrize("attack", [Rotate(), Slice(0.1), Resize(0.5), Upcycle(), NewEmbedding()])
def test_another_kind_of_model_is_refused(trained, attack):
    with pytest.raises(sf.InputError, match="language model"):
        attack(trained)


@pytest.mark.parametrize(
    ("attack", "message"),
    [(CutChannels(0.3), "Resize"), (Upcycle(), "bias"), (Slice(0.1, tokens=TOKENS + 50), "ids from 0 to 49")],
)
def test_what_cannot_be_done_is_named(attack, message):
    with pytest.raises(sf.InputError, match=message):
        attack(decoder("qwen2"))


@pytest.mark.parametrize(("groups", "left"), [(1, 1), (4, 4), (16, 8)])
def test_channels_are_cut_within_groups_unless_each_is_its_own(groups, left):
    convolution = torch.nn.Conv2d
    model = torch.nn.Sequential(convolution(3, 16, 1), convolution(16, 16, 3, groups=groups), convolution(16, 2, 1))
    middle = CutChannels(0.5, torch.rand(1, 3, 4, 4))(model)[1]
    assert (middle.in_channels, middle.out_channels, middle.groups) == (8, 8, left)
