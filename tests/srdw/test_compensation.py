import msgpack
import pytest
import torch
from torch import nn

import srdw_fast as sf
from srdw_fast.srdw.core.compensation import NOTE, alignment_error, compensate


def is_original(model, original, edit):
    return torch.equal(*(m.get_parameter(edit.tensor).take(edit.indices) for m in (model, original)))


def test_the_report_of_an_intact_model(marked, original, key):
    report = sf.srdw.verify_core(marked.model, key, marked.receipt)
    assert (report.intact, report.head_intact, report.model_intact) == (True, True, True)
    assert [layer.tensor for layer in report.layers if layer.is_head] == ["head.weight"]
    for layer in report.layers:
        old, new = (model.get_parameter(layer.tensor).detach() for model in (original, marked.model))
        (edit,) = (edit for edit in marked.receipt.open(key).edits if edit.tensor == layer.tensor)
        assert layer.distance == pytest.approx(float((new - old).take(edit.indices).norm()), rel=1e-4)
        assert layer.alignment_error == pytest.approx(alignment_error(layer.distance, float(old.norm())))
    assert (alignment_error(0.5, norm=100), alignment_error(2.5, norm=100)) == (0.5, 1.5)


@pytest.mark.parametrize("classes", [10, 3])
def test_a_frozen_core_under_a_new_head(marked, original, key, contents, classes):
    model = marked.model
    model.head = nn.Linear(64, classes)
    model.stem.bias.data += 1
    wrapped, before = nn.ModuleDict({"backbone": model}), contents(model)
    report = sf.srdw.verify_core(wrapped, key, marked.receipt)
    assert (report.intact, report.head_intact, report.model_intact) == (True, False, False)
    with pytest.raises(sf.RestoreError):
        sf.restore(wrapped, key, marked.receipt)

    assert sf.srdw.restore_core(wrapped, key, marked.receipt) == ["backbone.conv.weight", "backbone.hidden.weight"]
    assert all(is_original(model, original, e) for e in marked.receipt.open(key).edits if e.tensor != "head.weight")
    assert {name for name, data in contents(model).items() if data != before[name]} == {"conv.weight", "hidden.weight"}


def test_restoring_the_core_in_any_layout_removes_the_keys(marked, original, key):
    model = marked.model.to(memory_format=torch.channels_last)
    assert len(sf.srdw.restore_core(model.state_dict(), key, marked.receipt)) == 3
    assert all(is_original(model, original, edit) for edit in marked.receipt.open(key).edits)
    assert not sf.srdw.verify(model.to(memory_format=torch.contiguous_format), key, marked.receipt).owned


def test_a_changed_core_is_named_and_not_restored(marked, key, contents):
    edit = next(edit for edit in marked.receipt.open(key).edits if edit.tensor == "hidden.weight")
    marked.model.hidden.weight.data.view(torch.int32).view(-1)[edit.indices[-1]] ^= 2
    before = contents(marked.model)
    report = sf.srdw.verify_core(marked.model, key, marked.receipt)
    assert not report.intact
    assert [layer.state for layer in report.layers] == ["intact", "modified", "intact"]
    with pytest.raises(sf.RestoreError, match=r"'hidden\.weight' is modified"):
        sf.srdw.restore_core(marked.model, key, marked.receipt)
    assert contents(marked.model) == before
    del marked.model.conv
    assert sf.srdw.verify_core(marked.model, key, marked.receipt).layers[0].state == "missing"


@pytest.mark.parametrize("prefix", ["", "backbone."])
def test_a_few_coarse_values_are_not_taken_for_the_same_in_another_tensor(key, prefix):
    torch.manual_seed(0)
    state = {"a.scale": torch.ones(64), "b.scale": torch.ones(64), "b.weight": torch.randn(64, 64)}
    state = {name: tensor.bfloat16() for name, tensor in (state | {"head.weight": torch.randn(9, 64)}).items()}
    state["a.scale"][5] = 3
    core = {"b.scale": (torch.tensor([5]), torch.tensor([3.0])), "b.weight": (torch.arange(40), torch.randn(40))}
    edits, note = compensate(state, core, "head.weight", key)
    with pytest.warns(sf.ReceiptRequiredWarning):
        receipt = sf.protect(state, key, "Acme", edits=edits, notes={NOTE: note}, max_change=0)
    state = {prefix + name: tensor for name, tensor in state.items()}
    changed = state | {f"{prefix}b.scale": state[f"{prefix}b.scale"] * 2}
    assert not sf.srdw.verify_core(changed, key, receipt).intact
    assert sf.srdw.restore_core(state, key, receipt) == [f"{prefix}b.scale", f"{prefix}b.weight"]
    assert (state[f"{prefix}a.scale"][5], state[f"{prefix}b.scale"][5]) == (3, 1)


def test_a_frozen_note(key):
    state = {"module.w": torch.tensor([[3.0, 0.0], [0.0, 4.0]])}
    edits, note = compensate(state, {"module.w": (torch.tensor([0, 3]), torch.tensor([3.001, 6.0]))}, "module.w", key)
    assert (edits[0].indices.tolist(), edits[0].values.tolist()) == ([3], [6.0])
    digest = bytes.fromhex("ef7fd0cd28fc8cc3ba7b8cc0be7b737286b2bb53f64d4d450ad4e2b495a6573b")
    assert msgpack.unpackb(note) == [1, [["w", [2, 2], False, 2.0, 1.95, "bfloat16", digest]]]


@pytest.mark.parametrize(
    "note",
    [b"", b"\xc1", *map(msgpack.packb, ([], [1], [1, [[7]]], [1, [["absent", [1], False, 0.0, 0.0, "float32", b""]]]))],
)
def test_a_forged_note_is_refused(model, key, note):
    receipt = sf.protect(model, key, "Acme", notes={"srdw core": note})
    with pytest.raises(sf.InputError, match="core is malformed"):
        sf.srdw.verify_core(model, key, receipt)
