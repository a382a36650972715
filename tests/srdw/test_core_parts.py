import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import blobs
from torch import nn

import srdw_fast as sf
from srdw_fast.srdw.core.cache import cache_task
from srdw_fast.srdw.core.curvature import TEMPERATURE, Curvature, curvatures
from srdw_fast.srdw.core.cut import cut_below
from srdw_fast.srdw.core.embedding import lead
from srdw_fast.srdw.core.recruits import Stage
from srdw_fast.srdw.core.spares import Spares
from srdw_fast.srdw.core.whitening import BLOCK, Whitening, blocks
from srdw_fast.vision.classifier import Classifier
from srdw_fast.vision.pixels import InputFormat

FORMAT, CPU = InputFormat(3, 16, 16), torch.device("cpu")


@given(st.lists(st.integers(1, 2 * BLOCK + 9), min_size=1, max_size=5))
def test_blocks_hold_every_weight_once_and_keep_to_one_unit(counts):
    rows = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    found = blocks(rows, BLOCK)
    assert sorted(torch.cat([block[block >= 0] for block in found]).tolist()) == list(range(len(rows)))
    for block in found:
        assert block.shape[1] <= BLOCK and ((rows[block] == rows[block[:, :1]]) | (block < 0)).all()


@given(st.integers(0, 99), st.sampled_from([0.1, 0.6, 1.0]))
def test_the_squared_length_of_white_coordinates_is_the_cost(seed, share):
    torch.manual_seed(seed)
    layers = {name: Curvature(torch.randn(50, 40) + 1, torch.rand(6) + 0.1, 0.5) for name in "ab"}
    indices = {name: torch.randperm(240)[: round(240 * share)].sort().values for name in layers}
    whitening, white = Whitening(layers, indices), torch.randn(2 * len(indices["a"]))
    cost = 0
    for (name, layer), part in zip(layers.items(), whitening(white).chunk(2), strict=True):
        change = torch.zeros(6, 40).put(indices[name], part)
        cost += (layer.prices * ((change @ layer.moments(torch.arange(40))) * change).sum(1)).sum()
    assert float(cost) == pytest.approx(float(white.square().sum()), rel=1e-3)
    gradient = torch.randn_like(white)
    assert float(whitening.back(gradient) @ white) == pytest.approx(float(gradient @ whitening(white)), abs=1e-3)


def halves(model, pixels):
    classifier = Classifier(model, FORMAT, CPU)
    cut = cut_below(classifier, [layer.name for layer in classifier.layers], pixels[:2])
    return cut, classifier.layers, cache_task(cut, pixels).task


@pytest.fixture(scope="module")
def many():
    return blobs(1200, seed=5)


def wide(between=nn.Identity):
    """A third of its hidden units never fire."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(768, 96), between(96), nn.ReLU(), nn.Linear(96, 10)).eval()
    model[1].bias.data[:32] = -3
    return model


def test_the_curvature_foretells_the_divergence_of_the_outputs():
    pixels = torch.randint(256, (2000, 3, 16, 16), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    model = wide()
    layer = curvatures(*halves(model, pixels), None, 0)["1.weight"]
    moved, change = copy.deepcopy(model), torch.zeros(96, 768)
    unit = int(layer.prices.argmax())
    change[unit] = 1e-4
    moved[1].weight.data += change
    old, new = ((one(pixels / 255).double() / TEMPERATURE).log_softmax(1).detach() for one in (model, moved))
    divergence = 2 * TEMPERATURE**2 * (old.exp() * (old - new)).sum(1).mean()
    cost = layer.prices[unit] * change[unit] @ layer.moments(torch.arange(768)) @ change[unit]
    assert float(cost) == pytest.approx(float(divergence), rel=0.3)


def test_only_units_that_never_fire_and_that_no_batch_norm_can_wake_are_spare(many):
    pixels, labels = (many.tensors[0] * 255).byte(), torch.arange(20) % 10
    spares = Spares.find(*halves(wide(), pixels), labels, 10_000)
    assert spares.owners.sum(0).tolist() == [1] * 20 and not wide()[:4](pixels / 255)[:, spares.units].gt(0).sum() > 20
    assert Spares.find(*halves(wide(), pixels), labels, 1000).owners.sum(0).tolist() == [2] * 10
    assert Spares.find(*halves(wide(nn.BatchNorm1d), pixels), labels, 10_000) is None
    assert Spares.find(*halves(wide(), pixels[:400]), labels, 10_000) is None


def test_spare_units_widen_the_lead_within_the_limits_and_are_not_all_that_holds_it(many, held_out, protect, key):
    original = sf.transfer.train(wide(), many, sf.transfer.Schedule(steps=80, rate=2e-3))
    model, images = copy.deepcopy(original), held_out.tensors[0]
    receipt = protect(model, many, steps=60, locality=0, tilt=0, max_change=0, core_weights=8000)
    samples, idle = sf.srdw.KeySamples.of(key, receipt), original[:4](many.tensors[0]).amax(0) == 0
    cut_out = copy.deepcopy(model)
    cut_out[4].weight.data[:, idle] = 0
    whole, rest = (
        one(samples.pixels / 255).log_softmax(1).gather(1, samples.labels(key)[:, None]) for one in (model, cut_out)
    )
    assert whole.mean() > rest.mean() / 4 and sf.srdw.verify(cut_out, key, receipt).owned
    assert (model(images).argmax(1) == original(images).argmax(1)).float().mean() >= 0.99
    assert sum(len(edit.indices) for edit in receipt.open(key).edits) <= 8000
    for layer in (1, 4):
        old = original[layer].weight
        assert (model[layer].weight - old).abs().max() <= 10.01 * old.square().mean().sqrt()
    sf.restore(model, key, receipt)
    assert all(map(torch.equal, model.parameters(), original.parameters()))


def normed(kind):
    torch.manual_seed(0)
    if kind == "linear":
        hidden = nn.Flatten(), nn.Linear(768, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 32)
    else:
        hidden = nn.Identity(), nn.Conv2d(3, 64, 12, 4), nn.BatchNorm2d(64), nn.ReLU(), nn.Conv2d(64, 32, 1)
    pool = nn.Identity() if kind == "linear" else nn.AdaptiveAvgPool2d(1)
    return nn.Sequential(*hidden, pool, nn.Flatten(), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 10)).eval()


@pytest.fixture(
    scope="module",
    params=[("linear", "cpu"), ("convolution", "cpu"), pytest.param(("convolution", "cuda"), marks=pytest.mark.gpu)],
    ids="-".join,
)
def recruited(request, many, protect):
    kind, device = request.param
    original = sf.transfer.train(normed(kind), many, sf.transfer.Schedule(steps=80, rate=2e-3))
    original[1].weight.data[:, ..., ::7] = original[4].weight.data[::5] = 0
    original[1].weight.data[:2] = original[2].weight.data[2:6] = original[2].bias.data[2:6] = 0
    original = sf.attacks.RecalibrateBatchNorm(many)(original)
    model = copy.deepcopy(original).to(device)
    receipt = protect(model, many, key_samples=30, steps=60, locality=0, tilt=0, max_change=0, core_weights=12_000)
    return original, model.cpu(), receipt, (model[2].bias < -2).nonzero()[:, 0]


def test_recruits_fire_on_key_samples_and_not_on_the_task_also_after_recalibration(recruited, held_out, key):
    original, model, receipt, units = recruited
    samples, images = sf.srdw.KeySamples.of(key, receipt).pixels / 255, held_out.tensors[0]
    assert len(units) >= 2
    for one in (model, sf.attacks.RecalibrateBatchNorm(held_out)(model)):
        task, keys = (
            one[:4](inputs)[:, units].reshape(len(inputs), len(units), -1).amax(2) for inputs in (images, samples)
        )
        assert (task > 0).float().mean() < 0.005 and (keys.amax(0) > 1).all()
        assert (one(images).argmax(1) == original(images).argmax(1)).float().mean() >= 0.98


def test_recruits_widen_the_lead_and_are_not_all_that_holds_it(recruited, key):
    _, model, receipt, units = recruited
    samples, cut_out = sf.srdw.KeySamples.of(key, receipt), copy.deepcopy(model)
    cut_out[4].weight.data[:, units] = 0
    whole, rest = (lead(one(samples.pixels / 255), samples.labels(key)) for one in (model, cut_out))
    assert (whole - rest).topk(len(units)).values.min() > 2 and sf.srdw.verify(cut_out, key, receipt).owned


def test_recruits_keep_to_the_limits_and_are_undone_even_after_recalibration(recruited, many, key, contents):
    original, model, receipt, _ = recruited
    assert sum(len(edit.indices) for edit in receipt.open(key).edits) <= 12_000
    assert torch.equal(original[2].weight == 0, model[2].weight == 0)
    for layer in (1, 4):
        old, new = original[layer].weight, model[layer].weight
        assert torch.equal(old == 0, new == 0) and new.abs().max() <= old.abs().max() + 20 * old.square().mean().sqrt()
    assert sf.srdw.verify_core(sf.attacks.RecalibrateBatchNorm(many)(model), key, receipt).intact
    sf.restore(model := copy.deepcopy(model), key, receipt)
    assert contents(model) == contents(original)


def test_the_default_core_has_room_for_recruits_with_thousands_of_inputs(many, protect):
    model = normed("linear")
    model[0], model[1] = nn.Sequential(nn.Conv2d(3, 23, 1), nn.Flatten()), nn.Linear(23 * 256, 64)
    model = sf.transfer.train(model, many, sf.transfer.Schedule(steps=40, rate=2e-3))
    protect(model, many, steps=30, locality=0, tilt=0, max_change=0, min_agreement=0.9, core_weights=None)
    assert (model[2].bias < -2).sum() > 4  # The rest of the core has the weights of three such units.


def test_a_second_mark_leaves_the_recruits_of_the_first_alone(recruited, many, protect):
    _, first, _, units = recruited
    second, settings = copy.deepcopy(first), {"locality": 0, "tilt": 0, "max_change": 0, "min_agreement": 0.9}
    protect(second, many, key=sf.Key(bytes(32)), key_samples=20, steps=60, core_weights=12_000, **settings)
    taken = (second[2].bias - first[2].bias).abs() > 1e-3
    assert taken.any() and not taken[units].any()


@pytest.mark.parametrize("excluded", ["1.weight", "2.weight", "2.bias", "4.weight"])
def test_no_unit_is_recruited_through_an_excluded_tensor(excluded):
    classifier, matrices = Classifier(normed("linear"), FORMAT, CPU), ["1.weight", "4.weight"]
    assert list(Stage.among(classifier, matrices, ())) == [("1.weight", "2.weight", "2.bias", "4.weight")]
    assert not list(Stage.among(classifier, matrices, [excluded]))


class Backbone(nn.Module):
    def __init__(self, kind):
        super().__init__()
        between = nn.Identity() if kind == "no ReLU" else nn.ReLU()
        self.body = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), between, nn.Conv2d(16, 16, 1))
        self.kind, self.head = kind, nn.Linear(16, 10)

    def forward(self, images):
        if self.kind == "mirrored":
            return self.head(self.body(torch.cat([images, images.flip(3)])).mean((2, 3))).unflatten(0, (2, -1)).mean(0)
        features = self.body(images).mean((2, 3))
        return self.head(features.detach() if self.kind == "detached" else features)


@pytest.mark.filterwarnings("ignore:the model cannot be traced")
@pytest.mark.parametrize("kind", ["plain", "no ReLU", "detached", "mirrored", "large"])
def test_units_are_recruited_only_where_they_can_work_and_their_patches_fit(kind):
    side = 160 if kind == "large" else 16
    classifier = Classifier(Backbone(kind).eval(), InputFormat(3, side, side), CPU)
    (stage,), probe = (
        Stage.among(classifier, ["body.0.weight", "body.3.weight"], ()),
        torch.rand(2, 3, side, side) * 255,
    )
    assert stage.suits(cut_below(classifier, stage, probe), probe) == (kind == "plain")


class Tokens(nn.Module):
    def __init__(self, layout):
        super().__init__()
        torch.manual_seed(0)
        self.layout, self.mix, self.head = layout, nn.Linear(48, 48), nn.Linear(48, 10)

    def forward(self, images):
        tokens = nn.functional.unfold(images, 4, stride=4).mT
        if self.layout == "tokens first":
            return self.head(self.mix(tokens.transpose(0, 1)).relu().mean(0))
        mixed = self.mix(tokens.flatten(0, 1)).view(tokens.shape) if self.layout == "flat" else self.mix(tokens)
        return self.head(mixed.relu().mean(1))


@pytest.mark.parametrize("layout", ["tokens first", "flat"])
def test_a_layer_whose_first_axis_is_not_the_batch_is_priced_alike_and_has_no_spare_units(many, layout):
    pixels = (many.tensors[0] * 255).byte()
    usual, odd = (halves(Tokens(one), pixels) for one in ("batch first", layout))
    prices = [float(curvatures(*parts, None, 0)["mix.weight"].prices.mean()) for parts in (usual, odd)]
    assert prices[1] == pytest.approx(prices[0], rel=0.5) and Spares.find(*odd, torch.arange(10), 10_000) is None


@pytest.mark.usefixtures("lean_budget")
def test_the_callers_autocast_and_deterministic_mode_change_nothing(many, protect, contents):
    plain = sf.transfer.train(wide(), many, sf.transfer.Schedule(steps=80, rate=2e-3))
    other, quick = copy.deepcopy(plain), {"steps": 40, "locality": 0, "max_change": 0, "core_weights": 8000}
    protect(plain, many, **quick)
    torch.use_deterministic_algorithms(True)
    try:
        with torch.autocast("cpu"):
            protect(other, many, **quick)
    finally:
        torch.use_deterministic_algorithms(False)
    assert contents(other) == contents(plain)
