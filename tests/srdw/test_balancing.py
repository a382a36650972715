from unittest.mock import Mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import srdw_fast as sf
from srdw_fast.marks.fingerprint.planning import Cost
from srdw_fast.protection.applying.options import Options
from srdw_fast.srdw import KeyReport
from srdw_fast.srdw.allowance import allowance
from srdw_fast.srdw.balancing import Attempt, balanced
from srdw_fast.srdw.close_calls import expected_changes
from srdw_fast.srdw.costs import Costs, Excess
from srdw_fast.srdw.samples.looks import roughness, roughness_limits, smoothed
from srdw_fast.srdw.sizing import Sizing

CHEAP, DEAR = None, Excess("3 changed")


@pytest.mark.parametrize(
    ("outcomes", "kept"),
    [
        ([(40, CHEAP)], 0),
        ([(30, CHEAP)], 0),  # the last samples are worth neither predictions nor the tilt
        ([(40, DEAR), (40, DEAR), (15, CHEAP)], 2),
        ([(40, DEAR)] * 5, 4),
        ([(40, DEAR), (30, DEAR), (3, CHEAP)], 1),  # backing off never gives up the verdict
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
    assert tried == sorted(set(tried), reverse=bool(outcomes[0][1]))


def drawn(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(("classes", "size"), [(2, 0.05), (2, 0.5), (10, 0.03), (10, 1.0), (100, 0.03)])
def test_a_thousand_images_foretell_the_changes_among_many(classes, size):
    logits, shifts = 2 * drawn(60_000, classes), size * drawn(60_000, classes, seed=1)
    counted = float(((logits + shifts).argmax(1) != logits.argmax(1)).float().mean())
    found = torch.tensor(list(map(expected_changes, logits.split(1000), shifts.split(1000))))
    assert float(found.mean()) == pytest.approx(counted, rel=0.12) and found.std() < 0.2 * counted


def test_shifts_of_classes_that_no_held_out_image_has_in_play_still_count():
    logits, shifts = 2 * drawn(20_000, 200), drawn(20_000, 200, seed=1) * (torch.arange(200) < 8) / 2
    counted = float(((logits + shifts).argmax(1) != logits.argmax(1)).float().mean())
    held = (logits.topk(5).indices >= 8).all(1).nonzero()[:30, 0]
    assert expected_changes(logits[held], shifts[held]) < counted / 10
    assert expected_changes(logits[held], shifts[held], logits[:2000]) == pytest.approx(counted, rel=0.5)


def test_a_model_that_is_sure_of_every_image_is_not_believed():
    logits, shifts = 12 * torch.eye(10).repeat(50, 1), 0.2 * drawn(500, 10)
    assert expected_changes(logits, shifts) > 3 * expected_changes(logits, shifts, wary=False) > 0


@pytest.mark.parametrize(
    ("changed", "lead", "harms"),
    [(0, 1, None), (7, 1, False), (8, 1, True), (8, 0.02, True), (100, 0.002, False), (100, 0.1, False)],
)
def test_changes_harm_when_they_are_beyond_chance_unless_the_model_only_guesses(changed, lead, harms):
    logits, shifts = torch.tensor([[2.2, 0]] * 100), torch.zeros(100, 2)
    logits[:changed, 0], shifts[:changed, 1] = lead, 2 * lead
    excess = Costs(None, [], None, 0.98)._held_out_excess(logits, shifts)
    assert (excess and excess.harms) == harms


@pytest.mark.parametrize(("shift", "ties", "too_dear"), [(0.01, 3, False), (0.35, 0, True)])
def test_the_shifts_and_not_the_luck_of_the_count_decide(shift, ties, too_dear):
    leads = torch.cat([torch.full((ties,), 0.001), torch.linspace(0.2, 10, 100 - ties)])
    logits, shifts = torch.stack([leads, 0 * leads], 1), torch.tensor([0, shift]).expand(100, 2)
    assert ((logits + shifts).argmax(1) == 1).sum() == (ties or 2)
    assert bool(Costs(None, [], None, 0.98)._held_out_excess(logits, shifts)) == too_dear


@pytest.mark.parametrize(
    ("cost", "slope", "payload", "images", "expected"),
    [
        (Cost(0.01, 0.02), 1, None, 16, 0.04),
        (Cost(0.01, 0.02), 30, None, 500, 0.013),
        (Cost(0.01, 0.02), 70, None, 500, 0.01 / 2.6),  # the message goes last
        (Cost(0.01, 0.02), 70, b"kept", 500, 0.013),
        (Cost(0.05, 0.1), 1, None, 500, 0.13),
        (Cost(0.05, 0.1), 5, None, 500, 0.065),
        (Cost(0.05, 0.1), 8, None, 500, 0.065),
        (Cost(0.05, 0.1), 1, None, 100, 0.05 / 1.3),
    ],
)
def test_the_fingerprint_is_as_strong_as_the_predictions_can_bear(cost, slope, payload, images, expected):
    found = allowance(Options(payload=payload), cost, images, lambda change, _: slope * change)
    assert found.max_change == pytest.approx(expected)


def test_a_small_model_that_cannot_bear_the_message_keeps_a_lighter_fingerprint(caplog):
    found = allowance(Options(), Cost(0.06, 0.1), 500, lambda change, _: 0.7 if change >= 0.06 else 0.3)
    assert 0.059 < found.max_change < 0.06 and "holds no message" in caplog.text


@pytest.mark.parametrize(("slope", "images"), [(30, 500), (1, 100)])
def test_a_payload_that_may_cost_too_much_is_refused(slope, images):
    with pytest.raises(sf.InputError, match=r"set max_change to 0\.065"):
        allowance(Options(payload=b"terms"), Cost(0.05, 0.1), images, lambda change, _: slope * change)


def test_grey_images_get_the_same_limits_in_three_channels():
    grey = torch.randint(256, (20, 1, 8, 8), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(roughness_limits(grey.expand(-1, 3, -1, -1), 1), roughness_limits(grey, 1))


@given(st.floats(0, 99), st.floats(0, 99))
def test_smoothing_takes_off_only_what_is_over_the_limits(brightness, colour):
    pixels = 255 * torch.rand(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    limits = torch.tensor([brightness, colour])
    expected = roughness(pixels).minimum(limits)
    torch.testing.assert_close(roughness(smoothed(pixels, limits)), expected, atol=0.01, rtol=0)


def test_shifts_that_fall_on_the_classes_in_play_are_not_thinned_out_by_other_images():
    logits = 2 * drawn(20_000, 200)
    shifts = 0.05 * drawn(20_000, 200, seed=1) * (logits >= logits.topk(3).values[:, -1:])
    counted = float(((logits + shifts).argmax(1) != logits.argmax(1)).float().mean())
    assert expected_changes(logits[:200], shifts[:200], logits[200:2000]) == pytest.approx(counted, rel=0.35)


@pytest.mark.parametrize(
    ("changed", "every_class", "multiple"),
    [(0.01, True, 1), (0.022, False, 0.5), (0.00625, True, 1.6), (0.00625, False, 1), (0.001, True, 2), (0, True, 1)],
)
def test_the_tilt_is_brought_to_its_share_on_held_out_images(changed, every_class, multiple):
    forecast = Mock(logits=[torch.zeros(1000, 10)], **{"changes.return_value": changed})
    assert Sizing(forecast, None, 0.02, None).fitting({}, 0.01, every_class) == pytest.approx(multiple)
