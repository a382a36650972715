import copy

import pytest
import torch
from samples import cloned, same_bits
from torch.utils.data import TensorDataset

import srdw_fast as sf
from srdw_fast.attacks import (
    Adapt,
    Distil,
    FineTune,
    NewHead,
    Overwrite,
    Preprocess,
    Prune,
    RecalibrateBatchNorm,
    apply,
)
from srdw_fast.transfer import Schedule, accuracy

SHORT = Schedule(steps=30, batch=16, rate=3e-3)


def changed(after, before):
    return {name for name, tensor in before.state_dict().items() if not torch.equal(tensor, after.state_dict()[name])}


def test_fine_tuning_mends_a_pruned_model_frozen_layers_included(trained, data):
    broken = Prune(0.99)(trained)
    broken[0].requires_grad_(False)
    mended = FineTune(data, SHORT)(broken)
    assert accuracy(broken, data) < 0.8 < accuracy(mended, data)
    assert changed(mended, broken) == broken.state_dict().keys()


@pytest.mark.parametrize("method", ["dann", "mdda", "rfa"])
def test_adapting_is_the_transfer_method(trained, data, method):
    schedule = Schedule(steps=2, batch=8)
    adapted = Adapt(method, data, data, schedule)(trained)
    assert changed(adapted, trained)
    assert not changed(adapted, getattr(sf.transfer, method)(trained, data, data, schedule))


def test_a_fresh_student_learns_the_task_and_inherits_no_weights(trained, data):
    teacher = copy.deepcopy(trained)
    teacher.token = torch.nn.Parameter(torch.randn(1, 1000))
    student = Distil(data, schedule=Schedule(steps=30, batch=16, rate=3e-3, seed=5))(teacher)
    assert accuracy(student, data) > 0.9
    for name in ("4.weight", "token"):
        assert torch.cosine_similarity(*(m.get_parameter(name).flatten() for m in (student, teacher)), 0) < 0.2


def test_a_new_head_changes_only_the_head_and_learns_new_labels(trained, data):
    images, labels = data.tensors
    other = TensorDataset(images, 5 - labels)
    fitted = NewHead(6, other, Schedule(steps=30, batch=16, rate=1e-2))(trained)
    assert accuracy(fitted, other) > 0.9
    assert changed(fitted, trained) == changed(NewHead()(trained), trained) == {"7.weight", "7.bias"}


def test_recalibration_gives_the_statistics_of_the_data(trained, data):
    darker = TensorDataset((data.tensors[0] * 100).round() / 255)
    model = RecalibrateBatchNorm(darker)(trained)
    maps = trained[0](darker.tensors[0]).detach()
    assert torch.allclose(model[1].running_mean, maps.mean((0, 2, 3)), atol=5e-3)
    assert torch.allclose(model[1].running_var, maps.var((0, 2, 3)), rtol=0.1)
    assert changed(model, trained) == {"1.running_mean", "1.running_var", "1.num_batches_tracked"}
    assert model[1].momentum == 0.1


@pytest.mark.parametrize("setting", [{"jpeg": 30}, {"resize": 0.5}, {"blur": 1.0}, {"noise": 10}])
def test_preprocessing_damages_each_input_a_little_whatever_its_batch(data, setting):
    images, form = data.tensors[0][:4] * 4 - 2, sf.srdw.InputFormat(3, 16, 16, (0.5,), (0.25,))
    filtered = Preprocess(**setting, input_format=form)(torch.nn.Identity())
    assert 0.01 < (filtered(images) - images).abs().mean() / 4 < 0.2
    assert torch.equal(filtered(images[2:]), filtered(images)[2:])
    with pytest.raises(sf.InputError, match="input_format"):
        Preprocess(**setting)(torch.nn.Identity())(images)


def test_the_filter_stays_through_later_attacks(trained, data):
    assert accuracy(apply(trained, Preprocess(resize=0.01), Prune(0.1)), data) < 0.9 < accuracy(trained, data)


@pytest.mark.usefixtures("lean_budget")
def test_overwriting_embeds_the_thiefs_key_samples(trained, data):
    thief, before = sf.Key(bytes(32)), cloned(trained)
    settings = sf.srdw.Settings(vae_steps=10, steps=100, core_weights=3000)
    stolen = Overwrite(thief, data, None, 16, settings)(trained)
    assert sf.verify(stolen, thief).intact and same_bits(cloned(trained), before)
    assert (stolen[7].weight - trained[7].weight).abs().max() > 0.05
