import copy
import math
from pathlib import Path

import msgpack
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from samples import blobs
from torch import nn
from torch.nn.utils import prune

import srdw_fast as sf
from srdw_fast.srdw import KeyReport, TiltEvidence, loading
from srdw_fast.srdw.tilt import planning
from srdw_fast.srdw.tilt.directions import Directions, digest_of, head_inputs
from srdw_fast.srdw.tilt.planning import plan_tilt
from srdw_fast.srdw.tilt.reading import evidence, readings
from srdw_fast.stored import tilt as layout
from srdw_fast.vision.classifier import Classifier
from srdw_fast.vision.pixels import Images
from srdw_fast.vision.seeding import seeded

VECTOR = Path(__file__).parents[1] / "vectors" / "tilt" / "attachment.bin"
DATA = blobs(600, seed=5)
PIXELS = (255 * DATA.tensors[0]).round().byte()
NOISE = torch.randint(256, (2200, 3, 16, 16), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def classifier_of(model):
    return Classifier(model, sf.srdw.InputFormat(3, 16, 16), torch.device("cpu"))


def planned(model, key, share=0.011):
    classifier = classifier_of(model)
    return plan_tilt(classifier, key, [head_inputs(classifier, PIXELS)], share)


def student_of(teacher, steps):
    torch.manual_seed(0)
    fresh = nn.Sequential(nn.AvgPool2d(2), nn.Flatten(), nn.BatchNorm1d(192), nn.Linear(192, 128), nn.GELU())
    pixels = (255 * blobs(3000, seed=4).tensors[0]).round().byte()
    images = Images(pixels, torch.zeros(3000, dtype=torch.long), sf.srdw.InputFormat(3, 16, 16)).unlabelled()
    schedule = sf.transfer.Schedule(steps=steps, batch=96, rate=2e-2)
    return sf.transfer.skd(fresh.append(nn.Linear(128, 10)), teacher, images, schedule)


def test_a_fresh_student_is_owned_by_the_tilt_alone(marked, original, key):
    student = student_of(marked.model, 700)
    assert not sf.srdw.verify(student, key, marked.receipt).owned
    report = sf.srdw.verify(student, key, marked.receipt, original=original, data=DATA)
    assert report.owned
    assert report.to_dict()["tilt"] == {"z": report.tilt.z, "log10_p": report.tilt.log10_p, "images": 600}


def test_the_bound_holds_for_a_student_of_the_unmarked_teacher(marked, original, key):
    student, directions = student_of(original, 60), Directions.of(key, marked.receipt)
    assert sf.srdw.verify(student, key, marked.receipt, original, DATA).p_value > 1e-3
    leans = readings(directions, head_inputs(classifier_of(original), PIXELS), classifier_of(student).logits(PIXELS))
    found = [evidence(leans, directions.signs(sf.Key(n.to_bytes(32))), 600) for n in range(400)]
    assert np.std([one.z for one in found]) == pytest.approx(1, abs=0.15)
    for level in (0.3, 0.1, 0.01):
        assert np.mean([10**one.log10_p <= level for one in found]) <= level


@given(st.integers(0, 40), st.floats(-50, 0))
def test_the_p_value_pays_for_both_tests(matches, log10_p):
    alone = KeyReport(matches, 40, 10).p_value
    both = KeyReport(matches, 40, 10, TiltEvidence(0.0, log10_p, 100)).p_value
    assert math.isclose(both, min(1, 2 * min(alone, 10**log10_p)))


def test_probabilities_read_as_logits_do_and_odd_answers_prove_nothing(marked, original, key):
    def z(predict):
        return sf.srdw.verify(predict, key, marked.receipt, original, DATA, batch_size=300).tilt.z

    direct = z(marked.model)
    assert direct > 10
    assert z(lambda batch: marked.model(batch).double().softmax(1)) == pytest.approx(direct)
    assert z(lambda batch: marked.model(batch).log_softmax(1)) == pytest.approx(direct, abs=0.01)
    for predict in (
        lambda batch: original(batch).argmax(1),
        lambda batch: original(batch).softmax(1).round(decimals=2),
        lambda batch: [-1] * len(batch),
        lambda batch: torch.zeros(len(batch), 10),
    ):
        assert abs(z(predict)) < 4


def test_what_cannot_be_tested_is_refused(marked, original, key):
    for predict, given_original, data, complaint in [
        (original, original, None, "needs both"),
        (original, marked.model, DATA, "not the unmarked model"),
        (original, original.state_dict(), DATA, "torch.nn.Module"),
        (lambda batch: original(batch)[:, :7], original, DATA, "10 classes"),
        (lambda batch: original(batch) * math.nan, original, DATA, "NaN"),
    ]:
        with pytest.raises(sf.InputError, match=complaint):
            sf.srdw.verify(predict, key, marked.receipt, given_original, data, batch_size=300)


def test_a_suspect_with_other_classes_is_refused_at_its_first_batch(marked, original, key):
    asked = []
    with pytest.raises(sf.InputError, match="10 classes"):
        sf.srdw.verify(
            lambda batch: asked.append(len(batch)) or original(batch)[:, :7], key, marked.receipt, original, DATA
        )
    assert asked == [12, 16]


def test_an_original_that_names_its_network_ignores_the_students(marked, original, key, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text("{}")
    save_file(original.state_dict(), bare := tmp_path / "model.safetensors")
    built = []
    monkeypatch.setattr(loading, "load_classifier", lambda _, architecture: built.append(architecture) or original)
    for stored in (tmp_path, bare):
        sf.srdw.verify(bare, key, marked.receipt, stored, blobs(16, seed=5), architecture="student.py:build")
    assert built == ["student.py:build", None, "student.py:build", "student.py:build"]


@pytest.mark.filterwarnings("ignore::srdw_fast.ReceiptRequiredWarning")
def test_a_receipt_without_a_tilt_verifies_its_key_samples_and_says_so(marked, model, original, key):
    attachments = dict(marked.receipt.open(key).attachments)
    del attachments[layout.ATTACHMENT]
    receipt = sf.protect(model, key, "Acme", attachments=attachments)
    assert sf.srdw.verify(marked.model, key, receipt) == KeyReport(12, 12, 10, None, pytest.approx(-12))
    with pytest.raises(sf.InputError, match="holds no tilt"):
        sf.srdw.verify(marked.model, key, receipt, original, DATA)


def test_the_restored_model_serves_as_the_original(marked, original, key, contents):
    suspect = copy.deepcopy(marked.model)
    sf.restore(marked.model, key, marked.receipt)
    assert contents(marked.model) == contents(original)
    assert sf.srdw.verify(suspect, key, marked.receipt, marked.model, DATA).tilt.log10_p < -9
    assert digest_of(nn.Sequential(marked.model).double()) == digest_of(original)


def test_it_changes_about_the_share_that_was_asked_for(key):
    """An untrained network is unsure of many images, so there are enough changes to count."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.BatchNorm1d(768), nn.Linear(768, 64), nn.Tanh(), nn.Linear(64, 10))
    for _ in range(40):
        model(DATA.tensors[0])
    tilt, images = planned(model.eval(), key, 0.04), blobs(3000, seed=6).tensors[0]
    before = model(images).argmax(1)
    model[4].weight.data.put_(*tilt.added_to({})["4.weight"])
    assert 0.025 < (model(images).argmax(1) != before).float().mean() < 0.055


def test_few_images_do_not_make_the_tilt_large(key):
    """Among 50 axes, some direction avoids every close call of 200 images, and none avoids those of new ones."""
    torch.manual_seed(0)
    model, (images, fresh) = (
        nn.Sequential(nn.Flatten(), nn.Linear(768, 96), nn.Linear(96, 10)),
        NOISE.split([200, 2000]),
    )
    model[1].weight.data -= model[1].weight.data.mean(1, keepdim=True)
    model[2].weight.data *= 100
    classifier = classifier_of(model)
    tilt = plan_tilt(classifier, key, [head_inputs(classifier, images)], 0.011)
    features, logits = head_inputs(classifier, fresh)
    assert ((logits + features @ tilt.change.T).argmax(1) != logits.argmax(1)).float().mean() < 0.025


def test_a_pruned_head_stays_pruned_and_keeps_most_of_its_tilt(model, key, monkeypatch):
    prune.remove(prune.l1_unstructured(model.head, "weight", 0.5), "weight")
    model.head.weight.data[0] = 0
    with seeded(0, torch.device("cpu")):
        sparse = planned(model, key).change
    monkeypatch.setattr(planning, "_sparing", lambda _, change, __: change)
    with seeded(0, torch.device("cpu")):
        dense = planned(model, key).change
    wanted, found = (head_inputs(classifier_of(model), PIXELS)[0] @ change[1:].T for change in (dense, sparse))
    assert not sparse[model.head.weight == 0].any()
    assert (wanted * found).sum() > 0.5 * wanted.square().sum()


def test_it_adds_to_the_core(original, key):
    tilt, core = planned(original, key), {"head.weight": (torch.tensor([3]), torch.tensor([9.0])), "other": None}
    merged = tilt.added_to(core, 0.5)
    expected = original.head.weight.detach().clone().put_(*core["head.weight"]) + tilt.change / 2
    assert merged.keys() == core.keys()
    assert torch.equal(original.head.weight.detach().clone().put_(*merged["head.weight"]), expected)


@pytest.mark.parametrize(
    ("ending", "rows"),
    [
        ([nn.Conv2d(32, 5, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()], 5),
        ([nn.Flatten(), nn.Linear(128, 2, bias=False), nn.LogSoftmax(1)], 2),
        ([nn.Flatten(), nn.Linear(128, 1000)], 64),
        ([nn.Flatten(), nn.Linear(128, 5), nn.Softmax(1)], None),
        ([nn.Conv2d(32, 5, 2), nn.Flatten()], None),
    ],
)
def test_which_heads_can_be_tilted(key, ending, rows):
    tilt = planned(nn.Sequential(nn.Conv2d(3, 32, 8, 8), nn.ReLU(), *ending), key)
    assert (tilt and len(tilt.change)) == rows


def test_a_large_model_gets_a_tilt_that_leaves_room_for_its_record(key, monkeypatch):
    monkeypatch.setattr(planning, "LARGE", 10**5)
    model = nn.Sequential(nn.Conv2d(3, 32, 8, 8), nn.ReLU(), nn.Flatten(), nn.Linear(128, 1000))
    assert 0 < planned(model, key).change.numel() <= sum(p.numel() for p in model.parameters()) / 1000


def test_the_frozen_attachment_gives_its_signs_and_any_change_draws_others(key):
    directions = Directions(data := VECTOR.read_bytes())
    assert (directions.classes, directions.axes[1].tolist(), directions.mixes.shape) == (
        [0, 2],
        [0.5, 0.75],
        (2, 2, 16),
    )
    assert np.packbits(directions.signs(key).numpy() > 0).tobytes().hex() == "19d0de5c"
    assert layout.to_bytes(layout.from_bytes(data)) == data
    other = layout.to_bytes(layout.from_bytes(data)._replace(original=bytes(32)))
    assert not torch.equal(Directions(other).signs(key), directions.signs(key))


@given(st.integers(0, 6), st.none() | st.integers(-1, 200) | st.binary(max_size=8) | st.lists(st.integers(-1, 3)))
def test_a_damaged_attachment_is_read_whole_or_refused(place, value):
    fields = msgpack.unpackb(VECTOR.read_bytes())
    fields[place] = value
    try:
        _, classes, axes, mixes = layout.from_bytes(msgpack.packb(fields))
    except sf.InputError as error:
        assert "the receipt's tilt" in str(error)
    else:
        assert np.isfinite(axes @ mixes).all() and len(mixes) == len(classes)
