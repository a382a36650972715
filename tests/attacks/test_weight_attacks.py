import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import cloned, lenet, same_bits
from torch import nn

import srdw_fast as sf
from srdw_fast.attacks import Average, Cast, Noise, Overwrite, Permute, Preprocess, Prune, Quantise, apply


def tied():
    model = nn.Sequential(nn.Embedding(300, 64), nn.LayerNorm(64), nn.Linear(64, 64), nn.Linear(64, 300))
    model[3].weight = model[0].weight
    return model


@pytest.mark.parametrize(
    "attack",
    [Prune(0.5), Quantise(4), Cast("bfloat16"), Noise(0.1), Average([tied()]), Overwrite(sf.Key(bytes(32)))],
    ids=lambda attack: type(attack).__name__,
)
def test_modules_and_mappings_fare_alike_keep_their_ties_and_leave_the_input_alone(attack):
    model = tied()
    before = cloned(model)
    module, mapping = attack(model), attack(model.state_dict())
    assert same_bits(mapping, dict(module.state_dict())) and not same_bits(mapping, before)
    assert module[3].weight is module[0].weight and mapping["3.weight"] is mapping["0.weight"]
    assert model.training and not module.training
    for tensor in (*mapping.values(), *module.state_dict().values()):
        tensor.fill_(7)
    assert same_bits(cloned(model), before)


@pytest.mark.parametrize("scope", ["global", "tensor"])
def test_pruning_zeroes_the_smallest_of_the_matrices_only(scope):
    before = lenet().state_dict()
    after, names = Prune(0.6, scope)(before), [name for name in before if name.endswith("weight")]
    for group in [names] if scope == "global" else [[name] for name in names]:
        old, new = (torch.cat([state[name].flatten() for name in group]).abs() for state in (before, after))
        assert (new == 0).sum() == round(0.6 * len(old)) and old[new == 0].max() <= old[new != 0].min()
    assert torch.equal(after["0.bias"], before["0.bias"])


@given(st.integers(2, 8), st.integers(1, 5), st.integers(1, 400))
def test_quantised_rows_have_few_levels_and_move_half_a_step_at_most(bits, rows, columns):
    old = torch.randn(rows, columns) * torch.logspace(-4, 4, rows)[:, None]
    new, levels = Quantise(bits)({"w": old})["w"], 2 ** (bits - 1) - 1
    assert all(len(row.unique()) <= 2 * levels + 1 for row in new)
    assert ((new - old).abs().amax(1) <= 0.501 * old.abs().amax(1) / levels).all()


def test_noise_has_its_share_and_follows_its_seed_in_any_order():
    state = {"a": torch.randn(200, 200) * 5, "b": torch.randn(200, 200) * 0.01}
    noisy = Noise(0.2, 1)(state)
    added = [(noisy[name] - old) / old.norm() for name, old in state.items()]
    assert [float(noise.norm()) for noise in added] == pytest.approx([0.2, 0.2], rel=0.02)
    assert abs(torch.cosine_similarity(added[0].flatten(), added[1].flatten(), 0)) < 0.05
    assert same_bits(Noise(0.2, 1)(dict(reversed(state.items()))), noisy)
    assert not same_bits(Noise(0.2, 2)(state), noisy)


def test_averages_and_casts_leave_integers_alone():
    copies = [{"w": torch.full((2, 2), value), "steps": torch.tensor(int(value))} for value in (1.0, 2.0, 6.0)]
    result = apply(copies[0], Average(copies[1:]), Cast(torch.float16))
    assert same_bits(result, {"w": torch.full((2, 2), 3.0).half(), "steps": torch.tensor(1)})


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (lambda: Prune(40), "from 0 to 1"),
        (lambda: Quantise(1), "bits must be"),
        (lambda: Noise(float("nan")), "share must be"),
        (lambda: Cast(torch.int8), "dtype must be"),
        (lambda: Preprocess(), "at least one"),
        (lambda: Average(lenet()), "a list"),
        (lambda: Average([tied()])(lenet()), "no '0.weight' of shape"),
        (lambda: Prune(0.1)({"bias": torch.ones(3)}), "no matrix"),
        (lambda: Prune(0.1)("model.pt"), "does not exist"),
        (lambda: Prune(0.1)([]), "not a list"),
        (lambda: Permute()(lenet().state_dict()), "can be run"),
        (lambda: apply(lenet(), Prune), "an object such as"),
    ],
)
def test_bad_input_is_refused(work, message):
    with pytest.raises(sf.InputError, match=message):
        work()
