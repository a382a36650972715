"""The allowance for the fingerprint, and the long payload. tests/vectors/2 is frozen: never regenerate it."""

import hashlib
import random
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from samples import cloned, lenet, network, same_bits

import srdw_fast as sf
from srdw_fast.marks.fingerprint import payloads

pytestmark = pytest.mark.filterwarnings("ignore::srdw_fast.ReceiptRequiredWarning")

PAYLOAD = random.Random(0).randbytes(300)
VECTOR = Path(__file__).parents[1] / "vectors" / "2" / "marked.safetensors"
ORIGINAL = "7c9e606a6b00c3ec470115477ef7f3b2404a2b910ac812049151f251b14b93de"


def noisy(model, share):
    return {
        name: t + share * t.std() * torch.randn_like(t) if t.dim() > 1 and len(t) else t for name, t in model.items()
    }


def test_an_allowance_lets_a_small_model_hold_the_message(key):
    original = cloned(lenet())
    cost = sf.fingerprint_cost(original, key)
    assert 0.04 < cost.least < cost.full
    sf.protect(model := cloned(original), key, "Acme", max_change=0.99 * cost.least)
    assert sf.verify(noisy(model, 0.1), key).message is None
    for allowance in (cost.least, cost.full):
        receipt = sf.protect(model := cloned(original), key, "Acme", max_change=allowance)
        assert sf.verify(noisy(model, 0.1), key).message == "Acme"
        change = (model["7.weight"] - original["7.weight"]).norm() / original["7.weight"].norm()
        assert change == pytest.approx(allowance, rel=0.15)
        assert receipt.open(key).notes == {}
        sf.restore(model, key, receipt)
        assert same_bits(model, original)


def test_colluders_are_named_at_a_reduced_strength(key):
    model, names = network(512), [f"Licensee {number}" for number in range(100)]
    first, second = (cloned(model) for _ in sf.marked_copies(model, key, names[:2], max_change=0.035))
    mean = {name: (first[name] + second[name]) / 2 for name in model}
    assert sorted(suspect.name for suspect in sf.trace(mean, key, names).licensees) == names[:2]


def test_the_payload_outlives_attacks_and_the_original_returns(key):
    original, other = network(), sf.Key(bytes(32))
    edit = sf.Edit("body.2.weight", range(0, 50_000, 50), torch.randn(1000) * 0.1)
    receipt = sf.protect(model := cloned(original), key, "Acme", max_change=0.06, payload=PAYLOAD, edits=[edit])
    assert "payload" in receipt.open(key).marks
    assert torch.allclose(model[edit.tensor].flatten()[:50_000:50], edit.values, rtol=1e-6, atol=0)
    sf.protect(stolen := cloned(model), other, "Thief", payload=PAYLOAD[::-1])
    new_head = model | {"head.weight": torch.randn(1000, 1024)}
    for suspect in (model, stolen, new_head, noisy(model, 0.2), sf.attacks.Prune(0.5, "tensor")(model)):
        assert sf.read_payload(suspect, key) == PAYLOAD
    assert sf.verify(noisy(model, 0.2), key).message == "Acme"
    assert sf.payload_error_rate(model, key, PAYLOAD) == 0
    assert sf.read_payload(ruined := noisy(model, 0.6), key) is None
    assert 0.02 < sf.payload_error_rate(ruined, key, PAYLOAD) < 0.4
    assert sf.read_payload(model, other) is sf.read_payload(original, key) is None
    assert sf.payload_error_rate(original, key, PAYLOAD) == pytest.approx(0.5, abs=0.04)
    sf.restore(model, key)
    assert same_bits(model, original)


@settings(max_examples=8, deadline=None, derandomize=True)
@given(
    st.sampled_from([1, 125, 126, 269, 270]).flatmap(lambda size: st.binary(min_size=size, max_size=size)),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
)
def test_payloads_at_the_edges_of_blocks(payload, dtype):
    key, weight = sf.Key(bytes(32)), torch.randn(384, 384, generator=torch.Generator().manual_seed(0)) * 0.01
    original = {"a": weight.to(dtype), "tied": weight.to(dtype, copy=True)}
    receipt = sf.protect(model := cloned(original), key, "Acme", max_change=0.2, payload=payload)
    assert sf.read_payload(model, key) == payload
    sf.restore(model, key, receipt)
    assert same_bits(model, original)


def test_blocks_of_two_payloads_do_not_make_a_third(key, monkeypatch):
    first, second = (payloads.phases(key, payload) for payload in (PAYLOAD, PAYLOAD[::-1]))
    monkeypatch.setattr(payloads, "phases", lambda *_: [first[0], *second[1:]])
    with pytest.raises(sf.InputError, match="payload did not read back"):
        sf.protect(network(512), key, "Acme", max_change=0.1, payload=PAYLOAD)


def test_a_refusal_says_what_would_fit(key):
    original = network(512)
    allowance = sf.fingerprint_cost(original, key, 269).least
    with pytest.raises(sf.InputError, match=r"at most 269 bytes do; it needs 0\.0\d+"):
        sf.protect(model := cloned(original), key, "Acme", max_change=allowance, payload=PAYLOAD)
    assert same_bits(model, original)
    sf.protect(model, key, "Acme", max_change=allowance, payload=PAYLOAD[:269])
    assert sf.read_payload(model, key) == PAYLOAD[:269]


@pytest.mark.parametrize(
    "bad",
    [{"max_change": value} for value in (-0.1, 4, float("nan"), "0.1", True)]
    + [{"payload": value} for value in (b"", "text", bytes(4097))],
)
def test_bad_options(key, bad):
    with pytest.raises(sf.InputError, match=next(iter(bad))):
        sf.protect(lenet(), key, "Acme", **bad)


@pytest.mark.parametrize("payload", [None, PAYLOAD[:20]])
def test_issued_copies_keep_the_allowance_and_payload(tmp_path, key, payload):
    save_file(model := cloned(lenet()), tmp_path / "original.safetensors")
    options = {"max_change": 0.25, "payload": payload}
    done = sf.protect_checkpoint(tmp_path / "original.safetensors", key, "Acme", tmp_path / "m.safetensors", **options)
    (row,) = sf.issue(done.output, key, ["Ann"], tmp_path / "out", receipt=done.receipt).written
    sf.protect(model, key, "Ann", **options)
    assert same_bits(load_file(tmp_path / "out" / row.copy), model)


def test_the_frozen_vector(tmp_path, key):
    assert sf.read_payload(VECTOR, key) == bytes(range(200))
    assert sf.payload_error_rate(VECTOR, key, bytes(range(200))) == 0
    report, contents = sf.verify_checkpoint(VECTOR, key), sf.Receipt.load(f"{VECTOR}.receipt").open(key)
    assert (report.verdict, report.message) == ("intact", "Acme")
    assert (contents.directory.version, contents.record.max_change) == (2, 0.15)
    sf.restore_checkpoint(VECTOR, key, tmp_path / "original", f"{VECTOR}.receipt")
    assert hashlib.sha256((tmp_path / "original").read_bytes()).hexdigest() == ORIGINAL
