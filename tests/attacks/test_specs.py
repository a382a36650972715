from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import srdw_fast as sf
from srdw_fast.attacks import Adapt, Attack, Average, NewHead, Noise, parse
from srdw_fast.attacks.specs import _FORMS, _TYPES
from srdw_fast.transfer import Schedule

WORDS = st.sampled_from([*_TYPES, "scope", "tensor", "dann", "sgd", "0", "8", "0.5", "-1", "nan", "inf", "9" * 30, ""])
ITEMS = st.one_of(WORDS, st.text(max_size=4), st.tuples(WORDS, WORDS).map("=".join))


@settings(max_examples=400)
@given(st.sampled_from(list(_FORMS)) | st.text(max_size=4), st.lists(ITEMS, max_size=3), st.sampled_from([None, []]))
def test_any_text_is_an_attack_or_is_refused(name, items, data):
    with suppress(sf.InputError):
        assert isinstance(parse(name + ":" * bool(items) + ",".join(items), data, data), Attack)


@given(st.floats(0, 100), st.integers(0, 2**32 - 1))
def test_settings_go_by_place_or_by_name(share, seed):
    texts = (f"noise:{share},{seed}", f"noise:{share},seed={seed}", f"noise:seed={seed},share={share}")
    assert {parse(text) for text in texts} == {Noise(share, seed)}


def test_american_spellings_are_understood():
    assert parse("quantize:8") == parse("quantise:8")
    assert parse("distill", "a") == parse("distil", "a")


def test_schedules_keep_each_attacks_own_defaults():
    schedule = Schedule(steps=5, weight_decay=0.1)
    assert parse("adapt:rfa,steps=5,weight-decay=0.1", "a", "b") == Adapt("rfa", "a", "b", schedule)
    assert parse("new-head:7,steps=5", "a") == NewHead(7, "a", Schedule(steps=5, rate=1e-2))
    assert parse("average:a,seed=1/b") == Average(["a", "seed=1/b"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("purne:0.4", "choose from prune"),
        ("prune", "needs its amount"),
        ("prune:40%", "must be a number"),
        ("prune:0.4,amount=0.5", "twice"),
        ("prune:0.4,", "empty"),
        ("fold:1", "it has none"),
        ("fine-tune", "--data"),
        ("overwrite:key-samples=9", "--data"),
    ],
)
def test_a_mistake_is_named(text, message):
    with pytest.raises(sf.InputError, match=message):
        parse(text)
