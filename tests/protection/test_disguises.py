import itertools

import pytest
import torch
from samples import cloned, with_matrices

import srdw_fast as sf

NAMES = [f"Licensee {number}" for number in range(500)]
WIDTH = 512


def chain():
    """Layers that feed one another, with a fused matrix and convolutions."""
    shapes = [
        (WIDTH, 3, 7, 7),
        (WIDTH, WIDTH, 3, 3),
        (WIDTH, WIDTH),
        (WIDTH, WIDTH),
        (3 * WIDTH, WIDTH),
        (100, 3 * WIDTH),
    ]
    return {f"layer{n}": torch.randn(shape) * 0.03 for n, shape in enumerate(shapes)}


def anonymous(model):
    return {f"{9 - n}": tensor for n, tensor in enumerate(model.values())}


def permuted(model, signs=True):
    """Each layer's outputs are shuffled and rescaled, and the next layer's inputs to match."""
    model, layers = cloned(model), list(model)
    for first, second in itertools.pairwise(layers):
        order, scale = torch.randperm(len(model[first])), torch.randn(len(model[first])).exp()
        scale *= torch.randint(2, scale.shape) * 2 - 1 if signs else 1
        model[first] = (model[first].movedim(0, -1)[..., order] * scale).movedim(-1, 0).contiguous()
        model[second] = (model[second].movedim(1, -1)[..., order] / scale).movedim(-1, 1).contiguous()
    return model


DISGUISES = {
    "reordered": lambda m: {"a": m["layer3"], "b": m["layer2"], "c": m["layer4"]},
    "transposed": lambda m: {name: tensor.flatten(1).t() for name, tensor in m.items()},
    "split": lambda m: dict(zip("qkv", m["layer4"].chunk(3), strict=True)) | {"x": m["layer2"].t()},
    "fused": lambda m: {"all": torch.cat([m["layer3"], torch.randn(WIDTH, WIDTH), m["layer2"]]), "y": m["layer4"].t()},
    "fused sideways": lambda m: {"all": torch.cat([m["layer3"].t(), m["layer2"].t()], 1), "y": m["layer4"].t()},
    "extended": lambda m: {name: torch.cat([t, torch.randn_like(t[:7])]) for name, t in m.items()},
    "cut down": lambda m: {name: tensor[:-9] for name, tensor in m.items()},
    "folded": lambda m: {name: (t.flatten(1) * torch.randn(len(t), 1)).t() for name, t in m.items()},
}


@pytest.mark.parametrize("disguise", DISGUISES)
def test_the_receipt_sees_through_a_disguise(key, disguise):
    original = chain()
    receipt = sf.protect(marked := cloned(original), key, NAMES[7])
    suspect, innocent = (anonymous(DISGUISES[disguise](sf.attacks.Quantise(8)(m))) for m in (marked, original))
    report = sf.verify(suspect, key, receipt)
    assert report.evidence[0].log10_p < -20 and report.coverage > 0.25
    assert {match.tensor for match in report.matches} == suspect.keys()
    assert [found.name for found in sf.trace(suspect, key, NAMES, receipt).licensees] == [NAMES[7]]
    assert sf.verify(innocent, key, receipt).verdict == "unmarked"
    assert not sf.trace(innocent, key, NAMES, receipt).licensees


@pytest.mark.parametrize("rename", [dict, anonymous, lambda m: m | {"layer3": m["layer3"].t()}])
def test_the_original_undoes_permuted_and_rescaled_units(key, rename):
    original = chain()
    receipt = sf.protect(marked := cloned(original), key, NAMES[7])
    suspect, innocent = (
        rename(permuted(with_matrices(m, lambda t: t + 0.004 * torch.randn_like(t)))) for m in (marked, original)
    )
    assert sf.verify(suspect, key, receipt).verdict == "inconclusive"
    report = sf.verify(suspect, key, original=original)
    assert (report.verdict, report.message, report.coverage) == ("changed", NAMES[7], 1)
    assert [found.name for found in sf.trace(suspect, key, NAMES, original=original).licensees] == [NAMES[7]]
    assert sf.verify(innocent, key, original=original).verdict == "unmarked"


def test_a_disguise_that_keeps_the_signs_is_inconclusive_until_the_original_is_given(key):
    receipt = sf.protect(marked := cloned(original := chain()), key, "Acme")
    suspect = with_matrices(marked, lambda t: t.flatten(1) * (3 * torch.randn(t[0].numel())).exp())
    assert sf.verify(suspect, key, receipt).verdict == "inconclusive"
    assert sf.verify(suspect, key, original=original).message == "Acme"


def test_a_wrong_original_does_not_spoil_the_receipt(key):
    receipt = sf.protect(marked := chain(), key, "Acme")
    assert sf.verify(DISGUISES["transposed"](marked), key, receipt, chain()).message == "Acme"


def test_an_unrelated_model_matches_nothing(key):
    receipt = sf.protect(cloned(original := chain()), key, "Acme")
    for known in ({"receipt": receipt}, {"original": original}):
        report = sf.verify(chain(), key, **known)
        assert (report.verdict, report.matches, report.coverage) == ("inconclusive", (), 0)


def test_matching_does_not_depend_on_the_key_so_wrong_keys_stay_at_chance(key):
    original = {name: tensor for name, tensor in chain().items() if name in ("layer2", "layer3")}
    sf.protect(marked := cloned(original), key, "Acme")
    suspect = DISGUISES["transposed"](marked)
    reports = [sf.verify(suspect, sf.Key(seed.to_bytes(32)), original=original) for seed in range(40)]
    assert {report.matches for report in reports} == {sf.verify(suspect, key, original=original).matches}
    assert sum(report.p_value < 0.1 for report in reports) <= 4


def test_one_matrix_is_enough_with_the_original(key):
    sf.protect(marked := cloned(original := chain()), key, NAMES[7])
    report = sf.verify({"only": marked["layer2"].half()}, key, original=original)
    assert report.message == NAMES[7] and report.coverage < 0.2


@pytest.mark.parametrize("strength", [0, 0.1, 1])
def test_the_original_gives_back_the_message_of_a_mark_of_any_strength(key, strength):
    """Less the original's, a lean mark has the best pilot and only a part of its message."""
    original = chain()
    cost = sf.fingerprint_cost(original, key)
    allowance = 1.1 * cost.least + strength * (cost.full - cost.least)
    sf.protect(marked := cloned(original), key, NAMES[7], max_change=allowance)
    suspect = permuted(sf.attacks.Quantise(10)(marked))
    assert sf.verify(suspect, key, original=original).message == NAMES[7]
