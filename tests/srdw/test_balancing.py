from unittest.mock import Mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from srdw_fast.marks.fingerprint.planning import Cost
from srdw_fast.protection.applying.options import Options
from srdw_fast.srdw import KeyReport, allowance
from srdw_fast.srdw.balancing import Attempt, balanced
from srdw_fast.srdw.core.conditioning import BLOCK, _blocks
from srdw_fast.srdw.costs import Costs, Excess
from srdw_fast.srdw.samples.looks import roughness, roughness_limits, smoothed

CHEAP, DEAR, DEARER, HARMFUL = None, Excess("3 changed"), Excess("5 changed"), Excess("16 changed", harms=True)


@pytest.mark.parametrize(
    ("outcomes", "kept"),
    [
        ([(40, CHEAP)], 0),
        ([(40, DEARER), (40, DEAR), (35, CHEAP)], 2),
        ([(40, DEAR), (40, DEAR), (38, CHEAP)], 2),  # where a stricter core does not help, a smaller one may
        ([(40, DEAR), (38, DEAR), (30, DEAR)], 0),
        ([(40, HARMFUL)] * 5 + [(15, DEAR), (12, CHEAP)], 5),  # only harm is worth half of the samples
        ([(40, DEARER), (30, DEAR), (3, CHEAP)], 1),  # backing off never gives up the verdict
        ([(38, CHEAP), (40, CHEAP)], 1),
        ([(38, CHEAP), (38, CHEAP)], 0),  # the tilt is not given up for nothing
        ([(38, CHEAP), (40, DEAR)], 0),  # nor are the last samples worth the model's predictions
        ([(2, CHEAP), (3, DEAR), (30, DEAR)], 2),
    ],
)
def test_the_strongest_mark_within_the_costs_is_kept(outcomes, kept):
    tried = []

    def attempt(strength):
        matches, excess = outcomes[len(tried)]
        tried.append(strength)
        return Attempt(len(tried) - 1, strength, KeyReport(matches, 40, 1000), excess)

    assert (balanced(attempt).result, len(tried)) == (kept, len(outcomes))
    if outcomes[0][1]:
        assert max(tried[1:]) < tried[0] and len(set(tried)) == len(tried)


@pytest.mark.parametrize(
    ("changed", "lead", "harms"),
    [(0, 0.4, None), (7, 0.4, False), (8, 0.4, True), (8, 0.01, True), (100, 0.001, False), (100, 0.05, False)],
)
def test_changes_harm_when_they_are_beyond_chance_unless_the_model_only_guesses(changed, lead, harms):
    beliefs, after = torch.tensor([[1 + lead, 1 - lead]] * 100) / 2, (torch.arange(100) < changed).long()
    beliefs[changed:] = torch.tensor([0.9, 0.1])
    excess = Costs(None, [], None, 0.98)._held_out_excess(beliefs, after)
    assert (excess and excess.harms) == harms


@pytest.mark.parametrize(
    ("excesses", "payload", "expected"),
    [
        ([CHEAP], None, 0.04),
        ([DEAR, DEAR], None, 0.04),
        ([DEARER, DEAR], None, 0.013),
        ([HARMFUL, DEAR, CHEAP], None, 0.0065),
        ([Excess("7 changed", multiple=3.5), DEAR, CHEAP], None, 0.0065),
        ([HARMFUL, HARMFUL], b"kept", 0.013),
    ],
)
def test_a_costly_fingerprint_is_weakened_and_loses_its_message_last(monkeypatch, excesses, payload, expected):
    monkeypatch.setattr(allowance, "_fingerprinted", lambda *_: "a copy")
    costs = Mock(**{"excess_now.side_effect": excesses})
    change = allowance.affordable(None, None, Options(payload=payload), Cost(0.01, 0.02), costs, 0.04)
    assert change == pytest.approx(expected)


@given(st.lists(st.integers(1, 2 * BLOCK + 9), min_size=1, max_size=5))
def test_blocks_hold_every_weight_once_and_keep_to_one_unit(counts):
    rows = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    blocks = _blocks(rows)
    assert blocks[blocks >= 0].tolist() == list(range(len(rows))) and blocks.shape[1] <= BLOCK
    assert ((rows[blocks] == rows[blocks[:, :1]]) | (blocks < 0)).all()


def test_grey_images_get_the_same_limits_in_three_channels():
    grey = torch.randint(256, (20, 1, 8, 8), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(roughness_limits(grey.expand(-1, 3, -1, -1), 1), roughness_limits(grey, 1))


@given(st.floats(0, 99), st.floats(0, 99))
def test_smoothing_takes_off_only_what_is_over_the_limits(brightness, colour):
    pixels = 255 * torch.rand(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    limits = torch.tensor([brightness, colour])
    expected = roughness(pixels).minimum(limits)
    torch.testing.assert_close(roughness(smoothed(pixels, limits)), expected, atol=0.01, rtol=0)
