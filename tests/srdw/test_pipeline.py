import copy
import warnings

import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import TensorDataset

import srdw_fast as sf
from srdw_fast.srdw import pipeline
from srdw_fast.srdw.core.embedding import Embedding
from srdw_fast.srdw.costs import Excess
from srdw_fast.srdw.samples.looks import roughness


def test_the_marked_model_is_owned_both_ways_and_restores(marked, original, key, contents):
    report = sf.srdw.verify(marked.model, key, marked.receipt)
    assert (report.owned, report.matches, report.total) == (True, 12, 12)
    assert report.p_value == pytest.approx(1e-12)
    weights = sf.verify(marked.model, key)
    assert (weights.intact, weights.message) == (True, "Acme")
    sf.restore(marked.model, key, marked.receipt)
    assert contents(marked.model) == contents(original)


def test_predictions_on_the_task_are_kept(marked, original, held_out):
    images, labels = held_out.tensors
    before, after = original(images).argmax(1), marked.model(images).argmax(1)
    assert (before == labels).float().mean() > 0.95
    assert (before == after).float().mean() >= 0.99


def test_the_key_samples_are_no_rougher_than_real_images(marked, source, key):
    samples, real = sf.srdw.KeySamples.of(key, marked.receipt).pixels, source.tensors[0] * 255
    assert (roughness(samples) <= roughness(real).amax(0)).all()


def test_the_original_and_independent_models_are_not_owned(marked, original, train, key):
    for model in (original, train(1), train(2)):
        assert sf.srdw.verify(model, key, marked.receipt).p_value > 1e-3


def test_the_core_keeps_to_its_size_and_leaves_batch_norm_alone(marked, original, key):
    edits = marked.receipt.open(key).edits
    assert {edit.tensor for edit in edits} == {"conv.weight", "hidden.weight", "head.weight"}
    assert 2500 < sum(len(edit.indices) for edit in edits) <= 3000 + original.head.weight.numel()  # and the tilt
    for name, tensor in original.norm.state_dict().items():
        assert torch.equal(tensor, marked.model.norm.state_dict()[name])


def test_batch_norm_can_join_and_the_head_can_stay_out(model, original, protect, key):
    receipt = protect(model, batch_norm_share=0.5, head=False, core_weights=6000)
    sizes = {edit.tensor: len(edit.indices) for edit in receipt.open(key).edits}
    assert sizes.get("norm.weight", 0) + sizes.get("norm.bias", 0) == 16
    assert torch.equal(model.head.weight, original.head.weight)
    assert torch.equal(model.norm.running_mean, original.norm.running_mean)
    assert sf.srdw.verify(model, key, receipt).owned


@pytest.mark.usefixtures("lean_budget")
def test_the_callers_state_is_kept_and_does_not_sway_the_result(model, original, protect, contents, tmp_path):
    model.train().norm.eval()
    model.stem.requires_grad_(False)
    model.head.bias.grad = torch.ones(10)
    random_state = torch.get_rng_state()
    with torch.inference_mode():
        first = protect(model, picture=tmp_path / "groups.png")
    assert torch.equal(random_state, torch.get_rng_state())
    assert (model.training, model.dropout.training, model.norm.training) == (True, True, False)
    assert [name for name, p in model.named_parameters() if not p.requires_grad] == ["stem.weight", "stem.bias"]
    assert [name for name, p in model.named_parameters() if p.grad is not None] == ["head.bias"]
    assert len(Image.open(tmp_path / "groups.png").getcolors(1 << 24)) > 1000

    torch.manual_seed(123)
    twin = copy.deepcopy(original)
    assert protect(twin) == first
    assert contents(twin) == contents(model)


@pytest.mark.parametrize(("owner", "stage"), [(Embedding, "_fix_mask"), (pipeline, "require_proof")])
@pytest.mark.usefixtures("lean_budget")
def test_an_interrupt_leaves_the_model_unchanged(model, protect, contents, monkeypatch, owner, stage):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(owner, stage, interrupt)
    before = contents(model.train())
    with pytest.raises(KeyboardInterrupt):
        protect(model)
    assert contents(model) == before
    assert model.training


@pytest.mark.usefixtures("lean_budget")
def test_a_core_that_cannot_learn_is_an_error_and_changes_nothing(model, protect, contents):
    before = contents(model)
    with pytest.raises(sf.srdw.EmbeddingError, match=r"learnt \d of 12"):
        protect(model, core_weights=1, steps=10)
    assert contents(model) == before


@pytest.mark.usefixtures("lean_budget")
def test_a_strength_that_harms_ends_the_pressing_on(model, protect, monkeypatch):
    costs = iter([None, Excess("too dear", harms=True)])
    monkeypatch.setattr(pipeline.Costs, "excess", lambda *_: next(costs))
    with pytest.raises(sf.srdw.EmbeddingError, match="too dear, at the strength that a verdict needs"):
        protect(model, core_weights=1, steps=10)


def test_too_few_keys_are_warned_of_before_any_work(model, protect, monkeypatch):
    monkeypatch.setattr(pipeline, "prepare", None)
    with warnings.catch_warnings(action="error"), pytest.raises(sf.srdw.WeakMarkWarning, match="use 9 or more"):
        protect(model, key_samples=8)


@pytest.mark.usefixtures("lean_budget")
def test_a_cost_that_backing_off_cannot_mend_is_warned_of(model, protect, monkeypatch):
    monkeypatch.setattr(pipeline.Costs, "excess", lambda *_: Excess("too dear"))
    with pytest.warns(sf.srdw.WeakMarkWarning, match="too dear, even after"):
        protect(model)


@pytest.mark.usefixtures("lean_budget")
def test_backing_off_reaches_the_model_and_tells_of_a_weakened_tilt(model, protect, contents, monkeypatch, caplog):
    before, tried, costs = model.head.weight.detach().clone(), [], iter([Excess("dear"), Excess("dear"), None])
    monkeypatch.setattr(pipeline.Costs, "excess", lambda _, marked, __: tried.append(marked) or next(costs))
    protect(model, key_samples=20)
    assert contents(tried[2]) == contents(model)
    assert (model.head.weight - before).norm() < 0.8 * (tried[0].head.weight - before).norm()
    assert "the tilt was cut to 60%" in caplog.text


@pytest.mark.usefixtures("lean_budget")
def test_a_mark_that_harms_the_model_is_refused_and_changes_nothing(model, protect, contents, monkeypatch):
    monkeypatch.setattr(pipeline.Costs, "excess", lambda *_: Excess("too dear", harms=True))
    before = contents(model)
    with pytest.raises(sf.srdw.EmbeddingError, match=r"too dear.*lower min_agreement"):
        protect(model)
    assert contents(model) == before


@pytest.mark.usefixtures("lean_budget")
def test_wrappers_half_precision_and_normalised_data(model, protect, key, source, contents):
    mean, std = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1), torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)
    with torch.no_grad():
        model.stem.bias += (model.stem.weight * mean).sum((1, 2, 3))
        model.stem.weight *= std
    wrapped = nn.DataParallel(model.bfloat16())
    before = contents(wrapped)
    receipt = protect(wrapped, TensorDataset((source.tensors[0] - mean) / std, source.tensors[1]))
    assert sf.srdw.verify(model, key, receipt).matches == 12
    assert sf.srdw.verify_core(wrapped, key, receipt).intact
    sf.restore(wrapped, key, receipt)
    assert contents(wrapped) == before


@pytest.mark.usefixtures("lean_budget")
def test_zeros_stay_zero_and_a_coarse_grid_stays_coarse(model, protect, key):
    prune.l1_unstructured(model.hidden, "weight", 0.3)
    prune.remove(model.hidden, "weight")
    prune.remove(prune.l1_unstructured(model.head, "weight", 0.3), "weight")
    zeros, head_zeros = model.half().float().hidden.weight == 0, model.head.weight == 0
    receipt = protect(model)
    assert torch.equal(model.hidden.weight == 0, zeros) and torch.equal(model.head.weight == 0, head_zeros)
    assert torch.equal(model.hidden.weight.half().float(), model.hidden.weight)
    assert sf.srdw.verify_core(model, key, receipt).intact


@pytest.mark.gpu
def test_on_a_gpu_through_cuda_graphs(model, original, protect, key, contents):
    receipt = protect(model.cuda())
    assert sf.srdw.verify(model, key, receipt).matches == 12
    assert sf.srdw.verify(model.cpu(), key, receipt).matches == 12
    sf.restore(model, key, receipt)
    assert contents(model) == contents(original)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"model": {"weight": torch.zeros(9)}}, "need a torch.nn.Module"),
        ({"model": nn.Conv2d(3, 512, 3)}, "must return logits"),
        ({"model": nn.Linear(99, 99)}, "fails on images of shape"),
        ({"key": b"secret"}, "must be a Key"),
        ({"message": b"bytes"}, "must be text"),
        ({"key_samples": 0}, "from 1 to 1,000"),
        ({"key_samples": 1001}, "from 1 to 1,000"),
        ({"source": []}, "no readable images"),
        ({"source": [(torch.rand(3, 16, 16), 0)] * 5}, "at least 16"),
        ({"source": 7}, "must be a dataset"),
        ({"target": [(torch.rand(3, 20, 20), 0)] * 20}, "target holds an image of shape"),
        ({"settings": sf.srdw.Settings(batch_norm_share=1, core_layers=2)}, "no batch norm follows"),
        ({"picture": __file__}, "already exists"),
        ({"device": "nowhere"}, "device"),
    ],
)
def test_bad_input_is_named(model, key, source, change, complaint):
    with pytest.raises(sf.InputError, match=complaint):
        sf.srdw.protect(**{"model": model, "key": key, "message": "Acme", "source": source, **change})


def test_a_marked_model_is_refused_before_any_work(marked, key):
    with pytest.raises(sf.InputError, match="already bears"):
        sf.srdw.protect(marked.model, key, "Acme", source=None)


@pytest.mark.parametrize(
    "fields", [{"thresholds": (0.8, 0.4)}, {"thresholds": (0.4, 1.1)}, {"margin": float("nan")}, {"steps": 0}]
)
def test_bad_settings_are_named(fields):
    with pytest.raises(sf.InputError, match=next(iter(fields))):
        sf.srdw.Settings(**fields)
