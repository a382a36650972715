"""What stands beside a network's weights does not move them in the pattern, and packed weights are never cleared."""

import pytest
import torch

import srdw_fast as sf
from srdw_fast.marks import digits, names
from srdw_fast.marks.bearers import neighbours
from srdw_fast.marks.fingerprint import pattern, payloads
from srdw_fast.protection.readability import is_readable

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
KEY = sf.Key(bytes(range(32)))


def noise(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed)) * 0.03


def network(seed=0, side=512):
    return {f"layers.{n}.weight": noise(10 * seed + n, side, side) for n in range(4)}


def tuned(model, by=0.01):
    return {
        name: tensor + by * noise(900 + n, *tensor.shape) if (tensor < 0).any() else tensor
        for n, (name, tensor) in enumerate(model.items())
    }


def renamed(model, pattern):
    return {pattern.format(name=name, module=name.removesuffix(".weight")): t.clone() for name, t in model.items()}


def entries(model):
    return names.in_order(sf.Weights.of(model).read())[0]


def half_masks(model):
    return {name: (tensor.abs() > 0.02).float() for name, tensor in model.items()}


NEIGHBOURS = {
    "masks": lambda model: renamed(half_masks(model), "{name}_mask"),
    "masks elsewhere": lambda model: renamed(half_masks(model), "a.{module}"),
    "fisher": lambda model: renamed({name: t.square() for name, t in model.items()}, "{module}.fisher"),
    "scores": lambda model: renamed(network(5, len(model["layers.0.weight"])), "{module}.mask_scores"),
    "moments": lambda model: {f"adam.{n}.exp_avg": noise(70 + n, *t.shape) for n, t in enumerate(model.values())},
    "average": lambda model: renamed(tuned(model, 0.1), "ema.{name}"),
    "average beside": lambda model: renamed(tuned(model, 0.1), "{module}.average"),
    "shadows": lambda model: {f"a.shadow.{n}": t for n, t in enumerate(tuned(model, 0.1).values())},
    "teacher": lambda model: renamed(network(6, len(model["layers.0.weight"])), "a_teacher.{name}"),
    "fresh average": lambda model: renamed(model, "ema.{name}"),
    "copy beside": lambda model: renamed(model, "{module}.average"),
    "untied": lambda model: {"head.weight": model["layers.0.weight"].clone()},
    "adapters": lambda model: {
        "layers.0.lora_A.weight": noise(1, 64, 512),
        "layers.0.lora_B.weight": noise(2, 512, 64),
    },
}


@pytest.fixture(scope="module")
def marked():
    model = network()
    sf.protect(model, KEY, "Acme", payload=b"terms", max_change=0.1)
    return model


@pytest.mark.parametrize("kind", NEIGHBOURS)
def test_a_thief_gains_nothing_by_adding_neighbours(marked, kind):
    suspect = tuned(marked | NEIGHBOURS[kind](marked))
    assert sf.verify(suspect, KEY).message == "Acme"
    assert payloads.read(entries(suspect), KEY) == b"terms"


@pytest.mark.parametrize("kind", NEIGHBOURS)
def test_neighbours_at_marking_may_be_removed(kind):
    model = network()
    model |= NEIGHBOURS[kind](model)
    before = {name: tensor.clone() for name, tensor in model.items()}
    receipt = sf.protect(model, KEY, "Acme", max_change=0.08)
    assert sf.verify(tuned({name: model[name] for name in network()}), KEY).message == "Acme"
    sf.restore(model, KEY, receipt)
    assert all(torch.equal(model[name], tensor) for name, tensor in before.items())


@pytest.mark.parametrize("kind", NEIGHBOURS)
def test_the_digits_outlive_neighbours_too(kind):
    model = network(side=128)
    if kind != "adapters":
        model |= NEIGHBOURS[kind](model)
    sf.protect(model, KEY, "Acme")
    alone = tuned({name: model[name] for name in network(side=128)}, 1e-5)
    for suspect in (alone, alone | NEIGHBOURS[kind](alone)):
        assert sf.verify(suspect, KEY).message == "Acme"


@pytest.mark.parametrize("kind", NEIGHBOURS)
def test_an_unmarked_model_stays_unmarked_under_every_reading(kind):
    model = network(3)
    report = sf.verify(model | NEIGHBOURS[kind](model), KEY)
    assert report.verdict == "unmarked" and report.log10_p > -2


@pytest.mark.parametrize("side", [128, 512])
@pytest.mark.parametrize("kind", ["average", "average beside", "shadows"])
def test_a_running_average_is_marked_by_itself(kind, side):
    model = network(side=side)
    average = NEIGHBOURS[kind](model)
    sf.protect(model | average, KEY, "Acme")
    assert sf.verify(tuned(average, 1e-5), KEY).message == "Acme"


@pytest.mark.parametrize("applied", [True, False])
def test_heavy_masks_may_be_applied_or_thrown_away(applied):
    weights = network()
    masks = {name: (tensor.abs() > 0.038).float() for name, tensor in weights.items()}
    model = renamed(weights, "{name}_orig") | renamed(masks, "{name}_mask")
    sf.protect(model, KEY, "Acme")
    suspect = {name: model[f"{name}_orig"] * (mask if applied else 1) for name, mask in masks.items()}
    assert sf.verify(tuned(suspect, 1e-5), KEY).message == "Acme"


def test_a_mark_placed_by_shapes_alone_still_reads(monkeypatch):
    model = network()
    model |= NEIGHBOURS["fisher"](model)
    original = {name: tensor.clone() for name, tensor in model.items()}

    def one_network(tensors):
        return neighbours.Contents([neighbours.Network(every := list(range(len(tensors))), {}, every)], [], set(), {})

    with monkeypatch.context() as patch:
        patch.setattr(pattern, "sort_out", one_network)
        patch.setattr(digits, "sort_out", one_network)
        sf.protect(model, KEY, "Acme", payload=b"terms", max_change=0.1)
    report = sf.verify(tuned(model), KEY)
    assert report.message == "Acme" and report.evidence[0].detail.endswith(pattern.BY_SHAPE)
    assert payloads.read(entries(tuned(model)), KEY) == b"terms"
    turned = tuned({name: model[name].T.contiguous() for name in network()})
    assert sf.verify(turned, KEY, original=original).message == "Acme"


def test_an_ordinary_model_has_one_placement():
    model = {f"{part}.{n}.{kind}.weight": noise(hash((len(kind), n, at)) % 999, 128, 128)
             for at, (part, kinds) in enumerate({"encoder": ["q", "kk"], "decoder": ["q", "kk", "cross"]}.items())
             for kind in kinds for n in range(2)}  # fmt: skip
    model["encoder.0.kk.weight"] += model["encoder.0.q.weight"] * 2
    expected = pattern.slots_by_shape(entries(model))
    assert pattern.placements(entries(model | {"z.causal": torch.ones(96, 96).tril()})) == {"": expected}


def packed(dtype, shape=None):
    data = torch.randint(256, (256, 128), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    return data.view(dtype).reshape(shape or (256, -1))


@pytest.mark.parametrize("shape", [None, (-1, 1), (-1,)])
@pytest.mark.parametrize(
    "dtype", ["uint8", "int8", "int32", "uint32", "float8_e4m3fn", "bfloat16", "float16", "float32"]
)
def test_packed_weights_are_not_read_whatever_floats_stand_beside_them(dtype, shape):
    shape = shape or ((1, -1) if "float8" not in dtype and "float" in dtype else None)
    model = {"embedding": noise(0, 2000, 256), "head": noise(1, 2000, 256)}
    for n in range(4):
        model |= {f"{n}.weight": packed(getattr(torch, dtype), shape), f"{n}.scales": noise(n, 256, 32).abs()}
    assert not is_readable(entries(model))


def test_an_embedding_that_matches_the_original_does_not_clear_a_packed_body():
    original = network(side=256) | {"embedding": noise(9, 2000, 256)}
    suspect = {name: packed(torch.uint8, (-1, 1)) for name in network()} | {"embedding": original["embedding"]}
    assert sf.verify(suspect, KEY, original=original).verdict == "inconclusive"


def test_adapters_are_told_by_their_shapes():
    adapter = {
        f"{n}.{name}": noise(n, *shape) for n in range(3) for name, shape in [("u", (16, 512)), ("v", (512, 16))]
    }
    assert not is_readable(entries(adapter))
    assert not is_readable(entries(adapter | {"head": noise(0, 1000, 512)}))
    assert is_readable(entries(adapter | {"base": noise(0, 512, 512)}))


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64])
def test_masks_are_not_packed_weights(dtype):
    model = network(side=128)
    assert is_readable(entries(model | {f"{name}_mask": mask.to(dtype) for name, mask in half_masks(model).items()}))
