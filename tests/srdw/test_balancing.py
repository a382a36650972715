import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from srdw_fast.srdw import KeyReport
from srdw_fast.srdw.balancing import Attempt, balanced
from srdw_fast.srdw.core.conditioning import BLOCK, _blocks
from srdw_fast.srdw.samples.looks import roughness, smoothed

CHEAP, DEAR, DEARER = None, "3 changed", "5 changed"


@pytest.mark.parametrize(
    ("outcomes", "kept"),
    [
        ([(40, CHEAP)], 0),
        ([(40, DEARER), (40, DEAR), (35, CHEAP)], 2),
        ([(40, DEAR), (30, DEAR)], 0),
        ([(40, DEARER), (30, DEAR), (10, CHEAP)], 1),  # backing off never gives up the verdict
        ([(38, CHEAP), (40, CHEAP)], 1),
        ([(38, CHEAP), (36, CHEAP)], 0),
        ([(38, CHEAP), (40, DEAR)], 0),  # nor are the last samples worth the model's predictions
        ([(10, CHEAP), (15, DEAR), (30, DEAR)], 2),
    ],
)
def test_the_strongest_mark_within_the_costs_is_kept(outcomes, kept):
    tried = []

    def attempt(strength):
        matches, excess = outcomes[len(tried)]
        tried.append(strength)
        return Attempt(len(tried) - 1, KeyReport(matches, 40, 10), excess)

    assert (balanced(attempt).result, len(tried)) == (kept, len(outcomes))
    if outcomes[0][1]:
        assert tried == sorted(tried, reverse=True)


@given(st.lists(st.integers(1, 2 * BLOCK + 9), min_size=1, max_size=5))
def test_blocks_hold_every_weight_once_and_keep_to_one_unit(counts):
    rows = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    blocks = _blocks(rows)
    assert blocks[blocks >= 0].tolist() == list(range(len(rows))) and blocks.shape[1] <= BLOCK
    assert ((rows[blocks] == rows[blocks[:, :1]]) | (blocks < 0)).all()


@given(st.floats(0, 99), st.floats(0, 99))
def test_smoothing_takes_off_only_what_is_over_the_limits(brightness, colour):
    pixels = 255 * torch.rand(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    limits = torch.tensor([brightness, colour])
    expected = roughness(pixels).minimum(limits)
    torch.testing.assert_close(roughness(smoothed(pixels, limits)), expected, atol=0.01, rtol=0)
