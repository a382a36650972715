"""The cached, sparse model against plain autograd on the whole model."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import srdw_fast as sf
from srdw_fast.ops import precision
from srdw_fast.srdw import InputFormat, Settings
from srdw_fast.srdw.core import cache, cut
from srdw_fast.srdw.core.candidates import core_layers
from srdw_fast.srdw.core.sparse import SparseModel
from srdw_fast.vision.classifier import Classifier


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(3, 8, 3, stride=2, dilation=2, padding=1), nn.Linear(8, 10)

    def forward(self, images):
        return self.head(self.conv(images if images.mean() > 0 else -images).relu().mean((2, 3)))


def timm_model(name, **options):
    return lambda: pytest.importorskip("timm").create_model(name, num_classes=10, **options)


def torchvision_resnet():
    resnet = pytest.importorskip("torchvision").models.resnet
    return resnet.ResNet(resnet.BasicBlock, [1, 1, 1, 1], num_classes=10)


def transformers_vit():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.ViTForImageClassification(
        transformers.ViTConfig(image_size=32, patch_size=8, num_labels=10, **sizes)
    )


MODELS = {
    "timm convnext": timm_model("convnext_atto", depths=(1, 1, 1, 1), dims=(8, 16, 32, 64), ls_init_value=1.0),
    "timm swin": timm_model(
        "swin_tiny_patch4_window7_224", img_size=32, window_size=2, embed_dim=16, depths=(1, 2), num_heads=(1, 2)
    ),
    "torchvision resnet": torchvision_resnet,
    "transformers vit": transformers_vit,
    "untraceable": Branching,
}


@pytest.mark.filterwarnings("ignore:the model cannot be traced")
@pytest.mark.parametrize("name", MODELS)
def test_outputs_and_gradients_are_those_of_the_whole_model(name, monkeypatch, capfd):
    for module in (cut, precision):
        monkeypatch.setattr(module, "fast_dtype", lambda _: torch.float32)
    classifier = Classifier(MODELS[name](), InputFormat(3, 32, 32), torch.device("cpu"))
    names = [layer.name for layer in core_layers(classifier, Settings())]
    pixels = torch.randint(256, (5, 3, 32, 32), dtype=torch.uint8)
    halves = cut.cut_below(classifier, names, pixels[:2])
    assert halves.traced == (name != "untraceable")
    assert capfd.readouterr().err == ""
    store, order = cache.FeatureStore(map(halves.features, pixels.split(2)), 5), torch.tensor([4, 0, 2])
    assert halves.traced == all(feature.shape[1:] != pixels.shape[1:] for feature in store[order])

    weights = [classifier.model.get_parameter(name) for name in names]
    stored = replace(halves, stored=names[0] if halves.traced else None)
    for choose in (
        lambda weight: torch.randperm(weight.numel())[:2],  # a gather
        lambda weight: torch.arange(weight[:2].numel()),  # two units
        lambda weight: torch.randperm(weight.numel())[: weight.numel() // 2],  # every unit
    ):
        indices = [choose(weight).sort().values for weight in weights]
        delta = (0.01 * torch.randn(sum(map(len, indices)))).requires_grad_()
        chosen = dict(zip(names, indices, strict=True))
        ours = SparseModel(halves, chosen).with_delta(delta)(store[order])
        short_cut = SparseModel(stored, chosen).with_delta(delta)(cache.cache_task(stored, pixels).task[order])
        moved = {
            f"model.{name}": weight.put(places, part, accumulate=True)
            for name, weight, places, part in zip(
                names, weights, indices, delta.split([*map(len, indices)]), strict=True
            )
        }
        plain = torch.func.functional_call(classifier, moved, classifier.inputs(pixels[order]))
        torch.testing.assert_close([ours, short_cut], [plain, plain], rtol=1e-4, atol=1e-5)
        direction = torch.randn_like(plain)
        expected, *found = (torch.autograd.grad(logits, delta, direction)[0] for logits in (plain, ours, short_cut))
        assert expected.abs().max() > 1e-3
        torch.testing.assert_close(found, [expected, expected], rtol=1e-3, atol=1e-5)


@pytest.mark.usefixtures("lean_budget")
def test_an_untraceable_model_is_still_protected(model, protect, key):
    model.stem.register_forward_pre_hook(lambda _, inputs: inputs if inputs[0].mean() > -9 else None)
    with pytest.warns(UserWarning, match="cannot be traced"):
        receipt = protect(model, untraceable=True)
    assert sf.srdw.verify(model, key, receipt).matches == 12
