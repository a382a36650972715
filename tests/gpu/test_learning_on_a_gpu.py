"""Transfer learning, the attacks and the SRDW pipeline, with the model on a GPU."""

import copy

import pytest
import torch
from samples import cloned, same_bits
from torch.utils.data import TensorDataset

import srdw_fast as sf
from srdw_fast.transfer import Schedule, accuracy

pytestmark = pytest.mark.gpu

SHORT = Schedule(steps=3, batch=8, rate=1e-3)
EXACT = ["prune:0.4", "cast:float16", "permute"]
ROUNDED = ["quantise:4", "fold"]
OTHERS = [
    *("noise:0.1", "overwrite", "recalibrate", "fine-tune:steps=3", "fine-tune:steps=3,optimiser=sgd"),
    *(
        "adapt:dann,steps=3",
        "adapt:mdda,steps=3",
        "adapt:rfa,steps=3",
    ),
    *("new-head:steps=40", "distil:steps=40,rate=3e-3"),
]


def devices(model):
    return {tensor.device for tensor in model.state_dict().values()}


@pytest.mark.parametrize("spec", EXACT + ROUNDED + OTHERS)
def test_an_attack_gives_a_changed_working_model_on_the_same_gpu(model, trained, source, target, gpu, spec):
    attack = sf.attacks.parse(spec, source, target)
    attacked = attack(model)
    assert same_bits(cloned(model), cloned(trained)) and not same_bits(cloned(attacked), cloned(trained))
    assert devices(attacked) == {gpu} and accuracy(attacked, target) > 0.8
    if spec in EXACT:
        assert same_bits(cloned(attacked), cloned(attack(model.cpu())))
    elif spec in ROUNDED:
        torch.testing.assert_close(cloned(attacked.cpu()), cloned(attack(model.cpu())))


def test_preprocessing_changes_the_answers_a_little(model, target, gpu):
    attacked, images = sf.attacks.Preprocess(jpeg=50, noise=2, blur=1)(model), target.tensors[0].to(gpu)
    assert not torch.equal(attacked(images), model(images)) and accuracy(attacked, target) > 0.8


def test_averaging_with_a_model_on_the_cpu(model, classifier, gpu):
    other = classifier()
    averaged = sf.attacks.Average([other])(model)
    torch.testing.assert_close(averaged[4].weight, (model[4].weight + other[4].weight.to(gpu)) / 2)


@pytest.mark.parametrize("student_is_far", [False, True])
@pytest.mark.parametrize("method", ["skd", "rfa", "distil"])
def test_a_student_learns_from_a_teacher_on_another_device(
    model, classifier, source, target, gpu, method, student_is_far
):
    student, teacher = (classifier().to(gpu), model.cpu()) if student_is_far else (classifier(), model)
    schedule = Schedule(steps=25, batch=32, rate=5e-3)
    taught = {
        "skd": lambda: sf.transfer.skd(student, teacher, source, schedule),
        "rfa": lambda: sf.transfer.rfa(student, source, target, schedule, teacher),
        "distil": lambda: sf.attacks.Distil(source, student, schedule)(teacher),
    }[method]()
    assert len(devices(taught)) == 1 and accuracy(taught, target) > 0.5


def test_several_sources_that_lie_on_the_gpu(model, source, target, gpu):
    source, target = (TensorDataset(*(tensor.to(gpu) for tensor in data.tensors)) for data in (source, target))
    adapted = sf.transfer.mdda(model, [source, target], target, SHORT)
    assert devices(adapted) == {gpu} and accuracy(adapted, target) > 0.8


@pytest.mark.usefixtures("spare_the_emulator")
def test_key_samples_are_planted_carried_and_removed(model, key, source, target, gpu, tmp_path):
    settings = sf.srdw.Settings(vae_steps=10, steps=120, core_weights=3000, batch_norm_share=0.01, core_layers=3)
    picture, adapted = tmp_path / "samples.png", []
    first = sf.srdw.protect(model, key, "Acme", source, target, 12, settings=settings, picture=picture)
    assert devices(model) == {gpu} and picture.exists() and sf.srdw.verify_core(model, key, first).intact
    assert sf.srdw.verify(model, key, first).owned and sf.srdw.verify(model.cpu(), key, first).owned

    def adapt(restored):
        adapted.append(sf.transfer.train(restored, target, SHORT))
        return copy.deepcopy(adapted[0])

    carried, second = sf.srdw.carry(model, key, first, adapt, source, settings=settings, device=gpu)
    assert sf.srdw.verify(carried, key, first).owned and not sf.srdw.verify(adapted[0], key, first).owned
    coreless = copy.deepcopy(carried).to(gpu)
    assert sf.srdw.restore_core(coreless, key, second) and not sf.srdw.verify(coreless, key, second).owned
    sf.restore(carried.to(gpu), key, second)
    assert same_bits(cloned(carried), cloned(adapted[0]))
