import math
import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import cloned, lenet, same_bits
from torch import nn

import srdw_fast as sf
from srdw_fast.attacks import FoldBatchNorm, Permute


def timm_model(name, **options):
    return pytest.importorskip("timm").create_model(name, **options)


def transformer(kind, head, **options):
    library = pytest.importorskip("transformers")
    sizes = {"num_hidden_layers": 2, "hidden_size": 24, "num_attention_heads": 4, "vocab_size": 50}
    return getattr(library, kind + head)(getattr(library, f"{kind}Config")(**sizes, **options))


def resnet():
    models = pytest.importorskip("torchvision.models")
    return models.ResNet(models.resnet.Bottleneck, [2, 1, 1, 1], 10, groups=2, width_per_group=4)


def settled(model):
    """Norms start as the identity and biases as zero, which would hide a mistake."""
    with torch.no_grad():
        for tensor in model.state_dict().values():
            if tensor.ndim == 1 and tensor.is_floating_point():
                tensor.add_(torch.rand_like(tensor) / 4)
    return model.eval()


def assert_same_outputs(one, other, inputs):
    with torch.no_grad():
        before, after = (getattr(output, "logits", output) for output in (one(inputs), other(inputs)))
    assert (after - before).norm() < 1e-5 * before.norm()


IMAGES, TOKENS = torch.randn(3, 3, 48, 48), torch.randint(50, (3, 11))
NETWORKS = {
    "LeNet": (lenet, torch.randn(3, 1, 32, 32)),
    "torchvision ResNet": (resnet, IMAGES),
    "timm ResNet": (lambda: timm_model("test_resnet"), IMAGES),
    "EfficientNet": (lambda: timm_model("test_efficientnet"), IMAGES),
    "ViT": (lambda: timm_model("test_vit"), IMAGES),
    "GPT-2": (lambda: transformer("GPT2", "LMHeadModel", bos_token_id=0, eos_token_id=0), TOKENS),
    "Llama": (lambda: transformer("Llama", "ForCausalLM", intermediate_size=40, num_key_value_heads=2), TOKENS),
    "torch's encoder": (
        lambda: nn.Sequential(nn.Linear(16, 16), nn.TransformerEncoderLayer(16, 2, 40), nn.Linear(16, 3)),
        torch.randn(5, 2, 16),
    ),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_permuting_moves_the_matrices_and_keeps_the_outputs(name):
    build, inputs = NETWORKS[name]
    model = settled(build())
    before, permuted = cloned(model), Permute(1)(model)
    assert_same_outputs(model, permuted, inputs)
    assert same_bits(cloned(model), before)
    for name, new in permuted.state_dict().items():
        assert new.ndim < 2 or not torch.equal(new, before[name]), name


def test_the_residual_stream_moves_and_the_seed_decides():
    model = settled(resnet())
    one, same, other = (Permute(seed)(model).fc.weight for seed in (1, 1, 2))
    assert torch.equal(one, same) and not torch.equal(one, other)
    assert torch.equal(one.sort(1).values, model.fc.weight.sort(1).values)


class Between(nn.Module):
    def __init__(self, work, width=12, read=12):
        super().__init__()
        self.work, self.first, self.second = work, nn.Linear(5, 9), nn.Linear(9, width)
        self.last = nn.Linear(read, 3)

    def forward(self, inputs):
        return self.last(self.work(self.second(self.first(inputs).tanh())))


@pytest.mark.parametrize(
    ("work", "read", "moves"),
    [
        (lambda x: x.cumsum(1), 12, False),
        (lambda x: x * torch.arange(12), 12, False),
        (lambda x: x.roll(1, 1), 12, False),
        (lambda x: x[:, 2:7], 5, False),
        (lambda x: torch.cat([x, x.relu()], 1), 24, False),
        (lambda x: nn.functional.pad(x, (1, 0)), 13, False),
        (lambda x: x.chunk(2, 1)[0] * x.chunk(2, 1)[1].sigmoid(), 6, True),
        (lambda x: nn.functional.group_norm(x, 3), 12, True),
        (lambda x: x.view(-1, 3, 4).amax(2), 3, True),
    ],
)
def test_units_whose_place_matters_stay_while_others_move(work, read, moves):
    model = Between(work, read=read)
    with warnings.catch_warnings(record=True, action="always") as told:
        permuted = Permute(3)(model)
    assert_same_outputs(model, permuted, torch.randn(4, 5))
    assert not torch.equal(permuted.first.weight, model.first.weight)
    assert torch.equal(permuted.second.bias, model.second.bias) != moves
    assert any("'last.weight'" in str(warning.message) for warning in told) != moves


@given(st.lists(st.integers(1, 4), min_size=2, max_size=4), st.randoms(use_true_random=False))
def test_any_reshaping_of_the_units_keeps_the_outputs(sizes, chooser):
    order, other = chooser.sample(range(1, len(sizes) + 1), len(sizes)), chooser.sample(sizes, len(sizes))

    def work(x):
        return x.view(-1, *sizes).permute(0, *order).reshape(-1, *other).softmax(-1).flatten(1)

    model = Between(work, math.prod(sizes), math.prod(sizes))
    with warnings.catch_warnings(action="ignore"):
        assert_same_outputs(model, Permute()(model), torch.randn(4, 5))


@pytest.mark.parametrize("keep_layers", [False, True])
@pytest.mark.parametrize("name", ["torchvision ResNet", "timm ResNet", "EfficientNet"])
def test_folding_keeps_the_outputs(name, keep_layers):
    model = settled(NETWORKS[name][0]())
    folded = FoldBatchNorm(keep_layers)(model)
    assert_same_outputs(model, folded, IMAGES)
    norms = [layer for layer in folded.modules() if isinstance(layer, nn.BatchNorm2d)]
    assert bool(norms) == keep_layers == (folded.state_dict().keys() == model.state_dict().keys())
    assert all(torch.allclose(norm.weight**2, norm.running_var + norm.eps) for norm in norms)


class Bypassed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 6))
        self.norm = nn.BatchNorm1d(6)

    def forward(self, inputs):
        hidden = self.layers(inputs)
        return hidden + self.norm(hidden)


def test_a_norm_that_shares_its_input_is_left():
    with pytest.warns(UserWarning, match="1 of 2 batch norms .* 'norm'"):
        folded = FoldBatchNorm()(model := settled(Bypassed()))
    assert_same_outputs(model, folded, torch.randn(3, 4))


@pytest.mark.parametrize(
    ("attack", "model", "message"),
    [
        (Permute(), nn.Linear(4, 4), "no unit"),
        (Permute(), Between(lambda x: x * torch.tensor(x[0].tolist()[0])), "changed the model's outputs"),
        (Permute(), nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(50, 2)), "give an example"),
        (Permute(example=torch.ones(3)), lenet(), "fails on the example"),
        (FoldBatchNorm(), lenet(), "no batch norm"),
        (FoldBatchNorm(), nn.Sequential(nn.Linear(3, 3), nn.ReLU(), nn.BatchNorm1d(3)), "can be folded"),
    ],
)
def test_what_cannot_be_done_is_refused(attack, model, message):
    with pytest.raises(sf.InputError, match=message):
        attack(model)
