import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import srdw_fast as sf
from srdw_fast.srdw import InputFormat, KeyReport, KeySamples
from srdw_fast.srdw.blackbox import query
from srdw_fast.srdw.samples.scores import score_log10_p

PIXELS = torch.arange(40, dtype=torch.uint8).view(-1, 1, 1, 1).expand(-1, 1, 8, 8).contiguous()
ORIGINAL, NOISE = 3 * torch.randn(2, 40, 10, generator=torch.Generator().manual_seed(0))
SAMPLES = KeySamples(PIXELS, InputFormat(1, 8, 8), 10, ORIGINAL.half().float())


def service(answers):
    return lambda batch: answers[(255 * batch[:, 0, 0, 0]).round().long()]


@given(st.integers(1, 4), st.integers(2, 4), st.integers(0, 999))
def test_the_p_value_of_matches_and_scores_together_bounds_the_share_of_labellings(total, classes, seed):
    logits, original = torch.randn(2, total, classes, generator=torch.Generator().manual_seed(seed))
    found = np.array(
        [
            KeyReport(
                int((logits.argmax(1) == labels).sum()), total, classes, None, score_log10_p(logits, original, labels)
            ).p_value
            for labels in map(torch.tensor, itertools.product(range(classes), repeat=total))
        ]
    )
    assert ((found[:, None] >= found).mean(1) <= found * (1 + 1e-9)).all()


@pytest.mark.parametrize("logits", [ORIGINAL, ORIGINAL + NOISE / 9, NOISE.exp(), 0 * NOISE])
def test_unmarked_models_give_small_p_values_no_more_often_than_chance(logits):
    labellings = torch.randint(10, (400, 40), generator=torch.Generator().manual_seed(1))
    found = np.array([score_log10_p(logits, ORIGINAL, labels) for labels in labellings])
    assert (found < -1).mean() < 0.1 and found.min() > -4


def top_five(logits):
    shares = logits.softmax(1)
    return shares * (shares >= shares.topk(5).values[:, -1:])


@pytest.mark.parametrize(
    "form",
    [
        lambda logits: logits,
        lambda logits: (3 * logits).softmax(1).double(),
        lambda logits: logits.log_softmax(1).bfloat16(),
    ],
)
def test_labels_that_no_longer_win_are_still_read_in_any_form_of_score(key, form):
    worn = ORIGINAL + 2 * torch.eye(10)[SAMPLES.labels(key)] + NOISE / 5 + torch.arange(10.0) / 2
    report = query(service(form(worn)), key, SAMPLES)
    assert report.matches < 15 and report.owned
    assert not query(service(worn.argmax(1)), key, SAMPLES).owned
    assert not query(service(form(worn)), sf.Key(bytes(32)), SAMPLES).owned


def test_the_best_few_scores_still_count(key):
    worn = ORIGINAL + 4 * torch.eye(10)[SAMPLES.labels(key)]
    report = query(service(top_five(worn)), key, SAMPLES)
    assert report.log10_p < replace(report, score_log10_p=None).log10_p - 2


@pytest.mark.parametrize("answers", [NOISE.argmax(1), NOISE[:, :7], NOISE.log(), NOISE / 0])
def test_answers_that_are_not_scores_of_the_classes_are_judged_by_their_matches(key, answers):
    assert query(service(answers), key, SAMPLES).score_log10_p is None


def test_a_receipt_without_logits_gives_the_binomial_p_value(key):
    report = query(service(NOISE), key, replace(SAMPLES, logits=None))
    assert report == KeyReport(report.matches, 40, 10)
