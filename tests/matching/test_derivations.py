"""Derived models are traced with the original, and the same derivation of the unmarked model is never owned."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import srdw_fast as sf
from srdw_fast.attacks import (
    CutChannels,
    NewEmbedding,
    Noise,
    Permute,
    Quantise,
    Resize,
    Rotate,
    Slice,
    Upcycle,
    apply,
)
from srdw_fast.marks import names
from srdw_fast.matching.locators import by_units
from srdw_fast.matching.locators.interface import Search
from srdw_fast.protection.recognition import resembles
from srdw_fast.transfer.networks import skd_student

transformers = pytest.importorskip("transformers")
NAMES = [f"Licensee {number}" for number in range(50)]
KEY = sf.Key(bytes(range(32)))


def llama(seed):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 4, "vocab_size": 600}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=8, num_key_value_heads=4, tie_word_embeddings=True)
    model = transformers.LlamaForCausalLM(config).eval()
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data.uniform_(0.5, 2)
    return model


def with_copy(original):
    sf.protect(marked := copy.deepcopy(original), KEY, NAMES[7])
    return original, marked


@pytest.fixture(scope="module")
def llamas():
    return with_copy(llama(0))


def entries(model):
    return names.in_order(sf.Weights(model).read())[0]


def check(original, marked, derive, how):
    trace = sf.trace(derive(marked), KEY, NAMES, original=original)
    assert [one.name for one in trace.licensees] == [NAMES[7]] and trace.report.owned
    assert any(how in match.how for match in trace.report.matches)
    control = sf.trace(derive(original), KEY, NAMES, original=original)
    assert control.report.verdict == "unmarked" and not control.licensees
    return trace.report


DERIVATIONS = {
    "rotated": ([Rotate(), Quantise(6)], "rotated", 0.95),
    "rotated and cut": ([Rotate(), Resize(units=0.75), Permute()], "rotated, rows permuted, fewer rows", 0.7),
    "rotated, new embedding": ([Rotate(), NewEmbedding()], "basis of 128", 0.5),
    "sliced": ([Slice(0.25)], "basis of 96", 0.4),
    "cut": ([Resize(0.75, 0.75, 0.5, 0.75), Noise(0.05)], "fewer rows, fewer columns", 0.35),
    "grown": ([Resize(1.5, 1.5, 1.5, 1.5)], "more rows, more columns", 0.95),
    "experts": ([Upcycle(3), Noise(0.05)], "permuted", 0.95),
}


@pytest.mark.parametrize("derivation", DERIVATIONS)
def test_a_derived_language_model_is_traced(llamas, derivation):
    attacks, how, coverage = DERIVATIONS[derivation]
    assert coverage < check(*llamas, lambda model: apply(model, *attacks), how).coverage <= 1


@pytest.mark.parametrize(
    ("attacks", "how"),
    [([Permute()], "rows permuted, columns permuted"), ([CutChannels(0.25), Permute()], "fewer columns")],
)
def test_a_flattened_convolution_is_followed_into_its_linear_layer(attacks, how):
    check(*with_copy(skd_student().eval()), lambda model: apply(model, *attacks, Noise(0.03)), how)


@settings(max_examples=10)
@given(st.integers(0, 2**32 - 1), st.integers(64, 200), st.integers(0, 40), st.booleans())
def test_any_units_that_are_kept_go_back_to_their_places(seed, kept, added, stacked):
    generator = torch.Generator().manual_seed(seed)
    original, rows = torch.randn(200, 96, generator=generator), torch.randperm(200, generator=generator)[:kept]
    suspect = torch.cat([original[rows], torch.randn(added, 96, generator=generator)])
    suspect *= torch.randn(len(suspect), 1, generator=generator).exp()
    suspect = torch.stack([suspect, suspect.flip(0)]) if stacked else suspect
    (found,) = by_units.locate(Search(entries({"b": suspect}), wanted={0: None}, original=entries({"a": original})))
    assert len(found.sources) == 1 + stacked and found.share == pytest.approx(kept / 200, abs=0.015)
    torch.testing.assert_close(torch.from_numpy(found.values)[rows], original[rows], atol=0.2, rtol=0)


@pytest.mark.parametrize("attack", [Rotate(), Slice(0.25), Resize(0.75, 0.75)])
def test_no_basis_or_choice_of_units_makes_a_stranger_fit(llamas, attack):
    report = sf.verify(attack(llama(1)), KEY, original=llamas[0])
    assert (report.verdict, report.matches) == ("inconclusive", ())


@pytest.mark.slow
def test_the_bound_holds_for_wrong_keys_after_a_fitted_basis(llamas):
    original, suspect = (
        {name: tensor for name, tensor in model.state_dict().items() if "0.mlp" in name}
        for model in (llamas[0], Slice(0.25)(llamas[1]))
    )
    reports = [sf.verify(suspect, sf.Key(seed.to_bytes(32)), original=original) for seed in range(30)]
    assert all(len(report.matches) == 3 for report in reports)
    assert sum(report.p_value < 0.1 for report in reports) <= 3


@pytest.mark.slow
@pytest.mark.parametrize("attack", [Rotate(), Slice(0), Resize(0.75, 0.75)])
def test_a_thief_who_derives_an_original_does_not_win_a_dispute(llamas, attack):
    original, marked = llamas
    forged, thief = attack(marked), sf.Key(bytes(32))
    sf.protect(stolen := copy.deepcopy(forged), thief, "Thief")
    assert sf.settle(stolen, sf.Claim(KEY, original), sf.Claim(thief, forged)).owner == "first"


def test_a_fitted_basis_lends_a_noisy_forgery_no_resemblance():
    """The noise is slight enough for the fit, and most of it lies in directions that were scaled down."""
    original = {"weight": torch.randn(400, 256)}
    basis = torch.linalg.qr(torch.randn(256, 256)).Q * torch.where(torch.arange(256) < 64, 1, 0.3)
    exact, noisy = ({"weight": original["weight"] @ basis + size * torch.randn(400, 256)} for size in (0.01, 0.3))
    assert sf.verify(noisy, KEY, original=original).matches
    assert resembles(entries(exact), entries(original)) and not resembles(entries(noisy), entries(original))


@pytest.mark.slow
@pytest.mark.parametrize("odd", [float("nan"), float("inf"), 1e38, 0.0])
@pytest.mark.parametrize("attack", [Rotate(), Slice(0.25)])
def test_odd_values_spoil_nothing_else(llamas, attack, odd):
    state = attack(llamas[1]).state_dict()
    for tensor in state.values():
        tensor.view(-1)[::5001] = odd
    state["model.layers.0.mlp.up_proj.weight"].fill_(odd)
    assert sf.verify(state, KEY, original=llamas[0]).owned
