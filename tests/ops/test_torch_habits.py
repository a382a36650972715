"""Calls that torch's users make by habit give torch's result, or are refused."""

import copy

import numpy as np
import pytest
import torch

import srdw_fast as sf
from srdw_fast.attacks.specs import parse


@pytest.mark.parametrize("amount", [1, np.int64(1), True, False, 5])
def test_a_count_is_not_taken_for_a_share(amount):
    weight = torch.ones(4, 4)
    for prune in (sf.ops.prune, sf.reference.prune, lambda weight, amount: sf.attacks.Prune(amount)):
        with pytest.raises(sf.InputError, match="amount"):
            prune(weight, amount)
    with pytest.raises(sf.InputError, match="amount"):
        parse(f"prune:{amount}")
    assert weight.all()


def everything(weight, key):
    weight = weight * 0.5
    weights = sf.Weights({"weight": weight})
    sf.ops.embed_digits(weights, "0110")
    bits, masks = sf.ops.extract_digits(weight, 4), sf.ops.prune(weight, 0.1, return_masks=True)
    for kind in (sf.MaskedAdam, sf.MaskedSGD):
        optimiser = kind([weight], [masks["0"]])
        weight.grad = weight + 1
        optimiser.step()
    receipt = sf.protect({"weight": weight}, key, "Acme")
    marked, message = weight + 0, sf.verify({"weight": weight}, key, receipt).message
    sf.restore({"weight": weight}, key, receipt)
    return message, bits + 0, marked, sf.ops.hash_blocks([weight]), weight * 2


def test_compiled_callers_get_the_same_results(key):
    weight = torch.randn(128, 128, generator=torch.Generator().manual_seed(0)) * 0.05
    message, *compiled = torch.compile(everything, backend="eager")(weight, key)
    assert message == "Acme" and all(map(torch.equal, compiled, everything(weight, key)[1:]))


def stepped(optimiser):
    (param,) = optimiser.param_groups[0]["params"]
    for _ in range(2):
        param.grad = param.detach().sin()
        optimiser.step()
    return param


def pair(theirs, settings, ours):
    plain = theirs([torch.linspace(1, 2, 5)], lr=0.1, **settings)
    masked = ours([stepped(plain).clone()], [torch.ones(5, dtype=torch.bool)])
    return plain, masked


@pytest.mark.parametrize(
    ("theirs", "settings", "ours"),
    [
        (torch.optim.Adam, {"maximize": True}, sf.MaskedAdam),
        (torch.optim.AdamW, {"weight_decay": 0.3}, sf.MaskedAdam),
        (torch.optim.SGD, {"momentum": 0.9, "dampening": 0.5, "weight_decay": 0.3}, sf.MaskedSGD),
        (torch.optim.SGD, {"momentum": 0.9, "nesterov": True, "maximize": True}, sf.MaskedSGD),
    ],
)
def test_a_torch_state_is_continued_as_torch_would(theirs, settings, ours):
    plain, masked = pair(theirs, settings, ours)
    masked.load_state_dict(copy.deepcopy(plain.state_dict()))
    torch.testing.assert_close(stepped(masked), stepped(plain))


@pytest.mark.parametrize(
    ("theirs", "settings", "ours", "cause"),
    [
        (torch.optim.AdamW, {"amsgrad": True}, sf.MaskedAdam, "amsgrad"),
        (torch.optim.Adam, {"weight_decay": 0.3}, sf.MaskedAdam, "decoupled_weight_decay"),
        (torch.optim.NAdam, {}, sf.MaskedAdam, "momentum_decay"),
        (torch.optim.RAdam, {}, sf.MaskedAdam, "another optimiser"),
        (torch.optim.SGD, {"momentum": 0.9}, sf.MaskedAdam, "another optimiser"),
        (torch.optim.Adam, {}, sf.MaskedSGD, "another optimiser"),
        (torch.optim.RMSprop, {"momentum": 0.9}, sf.MaskedSGD, "another optimiser"),
    ],
)
def test_a_state_of_another_rule_is_refused(theirs, settings, ours, cause):
    plain, masked = pair(theirs, settings, ours)
    with pytest.raises(sf.InputError, match=cause):
        masked.load_state_dict(plain.state_dict())
    assert masked.param_groups[0]["lr"] == 1e-3


@pytest.mark.parametrize("settings", [{"amsgrad": True}, {"decoupled_weight_decay": False, "weight_decay": 0.1}])
def test_a_group_of_another_rule_is_refused(settings):
    group, name = {"params": [torch.ones(2)], "masks": [torch.ones(2, dtype=torch.bool)]}, next(iter(settings))
    with pytest.raises(sf.InputError, match=name):
        sf.MaskedAdam([group | settings])
    optimiser = sf.MaskedAdam([group])
    optimiser.param_groups[0].update(settings)
    with pytest.raises(sf.InputError, match=name):
        stepped(optimiser)
