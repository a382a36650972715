import itertools
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import srdw_fast as sf
from srdw_fast.srdw import KeyReport


@given(st.integers(1, 5), st.integers(2, 5), st.data())
def test_the_p_value_is_the_share_of_labellings_that_match_as_well(total, classes, data):
    answers = data.draw(st.lists(st.integers(0, classes - 1), min_size=total, max_size=total))
    matches = data.draw(st.integers(0, total))
    labellings = np.array(list(itertools.product(range(classes), repeat=total)))
    share = ((labellings == answers).sum(1) >= matches).mean()
    assert KeyReport(matches, total, classes).p_value == pytest.approx(share)


def test_the_verdict_at_its_threshold_and_beyond_floats():
    assert [KeyReport(k, 40, 10).owned for k in (19, 20)] == [False, True]
    assert [KeyReport(n, n, 10).owned for n in (8, 9)] == [False, True]
    huge = KeyReport(1000, 1000, 21843)
    assert huge.log10_p == pytest.approx(-1000 * math.log10(21843))
    assert huge.p_value > 0


@pytest.mark.parametrize("batch_size", [1, 5])
@pytest.mark.parametrize(
    "form",
    [
        lambda logits: logits.bfloat16(),
        lambda logits: logits.softmax(1).numpy(),
        lambda logits: logits.tolist(),
        lambda logits: list(logits),
        lambda logits: (logits, None),
        lambda logits: {"logits": logits},
        lambda logits: SimpleNamespace(logits=logits),
        lambda logits: logits.argmax(1),
        lambda logits: logits.argmax(1, keepdim=True),
        lambda logits: logits.argmax(1).tolist(),
    ],
)
def test_any_form_of_answer(marked, key, form, batch_size):
    report = sf.srdw.verify(lambda batch: form(marked.model(batch)), key, marked.receipt, batch_size=batch_size)
    assert report.matches == 12


def test_a_service_that_takes_pictures(marked, key, tmp_path):
    def service(pictures):
        return marked.model(torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2).contiguous() / 255)

    marked.receipt.save(tmp_path / "receipt")
    assert sf.srdw.verify(service, key, tmp_path / "receipt", pil=True).matches == 12


def test_a_module_in_training_mode_is_left_as_it_was(marked, key, contents):
    marked.model.train().dropout.eval()
    before = contents(marked.model)
    assert sf.srdw.verify(marked.model, key, marked.receipt).matches == 12
    assert (marked.model.norm.training, marked.model.dropout.training) == (True, False)
    assert contents(marked.model) == before


def test_no_constant_answer_is_owned(marked, key):
    reports = [sf.srdw.verify(lambda batch, c=c: [c] * len(batch), key, marked.receipt) for c in range(-1, 11)]
    assert sum(report.matches for report in reports) == 12
    assert not any(report.owned for report in reports)


@pytest.mark.parametrize(
    "predict",
    [None, lambda b: None, lambda b: ["cat"] * len(b), lambda b: b, lambda b: [1], lambda b: torch.rand(len(b))],
)
def test_answers_that_cannot_be_read_are_refused(marked, key, predict):
    with pytest.raises(sf.InputError, match="predict must"):
        sf.srdw.verify(predict, key, marked.receipt)


@pytest.mark.filterwarnings("ignore::srdw_fast.ReceiptRequiredWarning")
def test_another_key_or_a_plain_receipt_is_refused(marked, model, key):
    with pytest.raises(sf.InputError, match="not with this key"):
        sf.srdw.verify(marked.model, sf.Key(bytes(32)), marked.receipt)
    plain = sf.protect(model, key, "Acme")
    with pytest.raises(sf.InputError, match="no key samples"):
        sf.srdw.verify(model, key, plain)
    with pytest.raises(sf.InputError, match="no core"):
        sf.srdw.verify_core(model, key, plain)
