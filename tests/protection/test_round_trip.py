import os
import signal

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import cloned, lenet, misaligned, network, same_bits, with_specials
from torch import nn

import srdw_fast as sf
from srdw_fast import _native
from srdw_fast.protection.applying import plate

MESSAGE = "Acme / licensee 17"


def round_trip(model, key, message=MESSAGE, **settings):
    """Checks the whole job, and gives the marked tensors and the receipt."""
    original = cloned(model)
    receipt = sf.protect(model, key, message, **settings)
    marked = cloned(model)
    for report in (sf.verify(model, key), sf.verify(model, key, receipt)):
        assert (report.owned, report.intact, report.message, report.changes) == (True, True, message, ())
    assert same_bits(cloned(model), marked) and not same_bits(marked, original)
    sf.restore(model, key, receipt if receipt.required else None)
    assert same_bits(cloned(model), original)
    assert not sf.verify(model, key).owned and not sf.verify(model, key, receipt).owned
    return marked, receipt


def test_each_dtype(key, dtype):
    marked, receipt = round_trip(network(dtype=dtype), key)
    assert receipt.required == (dtype == torch.float16)
    assert sf.verify(marked, key).evidence[0].log10_p < -100


def test_every_back_end_writes_the_same_bytes(key, device, dtype):
    original = network(384, dtype)
    ours = {name: tensor.to(device, copy=True) for name, tensor in original.items()}
    marked, receipt = round_trip(ours, key)
    assert "fingerprint" in receipt.open(key).marks
    _native.use_host_backend("baseline")
    assert sf.protect(original, key, MESSAGE) == receipt
    assert same_bits(marked, original)
    _native.use_host_backend(_native.host_backends()[0])


def test_order_wrappers_and_layout_do_not_change_the_bytes(key):
    plain = network()
    other = {f"module._orig_mod.{name}": misaligned(tensor) for name, tensor in reversed(plain.items())}
    other["module._orig_mod.body.0.weight"] = plain["body.0.weight"].to(memory_format=torch.channels_last)
    assert sf.protect(plain, key, MESSAGE) == sf.protect(other, key, MESSAGE)
    assert same_bits(list(plain.values()), list(other.values())[::-1])
    round_trip(nn.Sequential(nn.Conv2d(256, 512, 3)).to(memory_format=torch.channels_last), key)


def test_zeros_signs_and_values_that_are_not_normal_never_change(key, dtype):
    original = {"odd": with_specials((2048, 1500), dtype, "cpu"), "sparse": network(dtype=dtype)["body.2.weight"]}
    original["sparse"] *= torch.rand(1024, 1024) > 0.9
    marked, _ = round_trip(original, key)
    for name, before in original.items():
        fixed = ~before.isfinite() | (before.abs() < torch.finfo(dtype).tiny)
        assert same_bits([marked[name][fixed]], [before[fixed]])
        assert torch.equal(marked[name].signbit(), before.signbit())
        assert marked[name][~fixed].isfinite().all() and (marked[name][~fixed].abs() >= torch.finfo(dtype).tiny).all()


def test_masks_scales_and_packed_weights_are_sealed_but_not_marked(key):
    passengers = {
        "mask": torch.ones(1, 1, 1024, 1024).tril(),
        "scales": torch.rand(256, 64) + 0.1,
        "packed": torch.randint(256, (512, 64), dtype=torch.uint8),
        "fp8": torch.randn(128, 128).to(torch.float8_e4m3fn),
        "ternary": torch.randint(-1, 2, (256, 256)) * 0.3,
    }
    marked, _ = round_trip(network() | passengers, key)
    assert same_bits({name: marked[name] for name in passengers}, passengers)


@pytest.mark.parametrize("grid", [torch.float16, torch.bfloat16])
def test_marks_stay_on_the_grid_that_the_weights_really_have(key, grid):
    widened = {name: t.float() if t.dtype == grid else t for name, t in network(dtype=grid).items()}
    marked, _ = round_trip(widened, key)
    assert sf.verify({name: t.to(grid).to(t.dtype) for name, t in marked.items()}, key).intact


def test_tied_weights_are_marked_once_and_either_alias_verifies(key):
    model = network()
    model["a_head"] = model["body.10.weight"]
    marked, _ = round_trip(model, key)
    for dropped in ("a_head", "body.10.weight"):
        saved = {name: tensor.clone() for name, tensor in marked.items() if name != dropped}
        report = sf.verify(saved, key)
        assert report.intact and report.evidence[0].log10_p < -100
        sf.restore(saved, key)
        assert same_bits(saved, {name: model[name] for name in saved})
    sf.restore(marked, key)  # both aliases, no longer tied
    assert same_bits(marked, model)


def test_a_tie_that_saving_undid_can_be_tied_again(key):
    model = network()
    model["lm_head"] = model["body.0.weight"].clone()
    marked, _ = round_trip(model, key)
    assert torch.equal(marked["lm_head"], marked["body.0.weight"])
    assert sf.verify(marked | {"lm_head": marked["body.0.weight"]}, key).intact
    del marked["lm_head"]
    assert [(change.tensor, change.kind) for change in sf.verify(marked, key).changes] == [("lm_head", "missing")]


def test_a_small_model_gets_digits_and_needs_its_receipt(key, dtype):
    with pytest.warns(sf.ReceiptRequiredWarning):
        marked, receipt = round_trip(lenet().to(dtype), key)
    assert receipt.open(key).marks == ["digits", "seal"]
    with pytest.raises(sf.RestoreError, match="needs its receipt"):
        sf.restore(marked, key)


@given(
    st.lists(st.tuples(st.integers(1, 300), st.integers(0, 300)), min_size=0, max_size=5),
    st.text(max_size=40),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16, torch.float64]),
    st.sampled_from([1e-3, 0.05, 30.0]),
    st.sampled_from([2048, 5000, 65536]),
)
def test_any_shapes_scale_and_message(key, shapes, message, dtype, scale, block_bytes):
    model = {f"t{n}": (torch.randn(shape) * scale).to(dtype) for n, shape in enumerate([(150, 170), *shapes])}
    round_trip(model, key, message, seal=sf.SealSettings(block_bytes))


def test_edits_are_made_exactly_and_undone(key):
    model, indices, values = network(), torch.tensor([70000, 5, 900]), torch.tensor([0.5, -1e-4, 0.25])
    edits = [sf.Edit("body.2.weight", indices, values), sf.Edit("head.bias", [3], values[:1])]
    marked, receipt = round_trip(model, key, edits=edits, notes={"n": b"note"}, attachments={"a": b"1"})
    assert torch.equal(marked["body.2.weight"].view(-1)[indices], values) and marked["head.bias"][3] == 0.5
    contents = receipt.open(key)
    assert (contents.notes, contents.attachments) == ({"n": b"note"}, {"a": b"1"})
    assert all(torch.equal(model[old.tensor].view(-1)[old.indices], old.values) for old in contents.edits)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"model": nn.Linear(8, 8)}, "too small"),
        ({"model": {}}, "too small"),
        ({"model": {"w": torch.randn(64, 64)}, "message": os.urandom(400).hex()}, "too small"),
        ({"model": "model.safetensors"}, "give `output`"),
        ({"model": 3}, "expected a module"),
        ({"key": b"secret"}, "must be a Key"),
        ({"message": b"bytes"}, "must be text"),
        ({"message": "x" * 1025}, "limit"),
        ({"message": "\ud800"}, "Unicode"),
        ({"edits": [sf.Edit("absent", [0], torch.ones(1))]}, "absent"),
        ({"edits": [sf.Edit("head.bias", [20], torch.ones(1))]}, "from 0 to 19"),
        ({"edits": [sf.Edit("head.bias", [1, 1], torch.ones(2))]}, "twice"),
        ({"seal": sf.SealSettings(chunks={"absent": 2})}, "absent"),
    ],
)
def test_refusals_change_nothing(key, arguments, cause):
    arguments = {"model": network(256), "key": key, "message": MESSAGE} | arguments
    before = None if isinstance(arguments["model"], str | int) else cloned(arguments["model"])
    with pytest.raises(sf.InputError, match=cause):
        sf.protect(**arguments)
    assert before is None or same_bits(cloned(arguments["model"]), before)


def test_a_model_with_this_keys_mark_is_refused_even_under_other_names(key):
    sf.protect(model := network(), key, MESSAGE)
    for marked in (model, {f"net.{name}": tensor for name, tensor in model.items()}):
        with pytest.raises(sf.InputError, match="already bears"):
            sf.protect(marked, key, "again")


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_an_interrupt_or_a_failure_at_the_last_step_leaves_the_original(key, monkeypatch, error):
    def failing(*arguments, **options):
        if error is MemoryError:
            raise error
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(plate.Plate, "read_back", failing)
    model = network()
    model["twin"] = model["body.2.weight"].clone()
    original = cloned(model)
    with pytest.raises(error):
        sf.protect(model, key, MESSAGE, edits=[sf.Edit("head.bias", [0], torch.ones(1))])
    assert same_bits(model, original)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGALRM])
def test_a_handler_that_raises_as_the_press_returns_leaves_the_original(key, monkeypatch, request, number):
    earlier = signal.signal(number, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(number, earlier))
    monkeypatch.setattr(plate, "press", lambda *given, press=plate.press: (press(*given), signal.raise_signal(number)))
    model = cloned(original := network(256))
    with pytest.raises(KeyboardInterrupt):
        sf.protect(model, key, MESSAGE)
    assert same_bits(model, original) and signal.getsignal(number) is signal.default_int_handler


def test_tags_that_were_not_written_are_noticed_and_the_original_is_left(key, monkeypatch):
    monkeypatch.setattr(plate, "press", lambda *arguments, press=plate.press: press(*arguments[:-1]))
    model = cloned(original := network(256))
    with pytest.raises(sf.InputError, match="seal did not read back"):
        sf.protect(model, key, MESSAGE)
    assert same_bits(model, original)
