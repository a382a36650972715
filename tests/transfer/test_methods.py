import copy

import pytest
import torch
from samples import cloned, same_bits
from torch import nn

import srdw_fast as sf
from srdw_fast.transfer import Schedule, accuracy, adversarial
from srdw_fast.transfer.distillation import softened_divergence
from srdw_fast.transfer.self_training import surest_labels
from srdw_fast.vision.pixels import Images, InputFormat

SHORT = Schedule(steps=4, batch=8, rate=1e-3)


def domain(seed, cast=0.0, count=240):
    """Four coarse patterns under noise. `cast` tints every image, as another camera might."""
    patterns = torch.rand(4, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    labels = torch.arange(count) % 4
    coarse = patterns[labels] + 0.1 * torch.randn(count, 3, 4, 4, generator=torch.Generator().manual_seed(seed))
    images = 0.4 + 0.2 * coarse + cast * torch.tensor([1, -1, 0.5]).view(3, 1, 1)
    return Images((nn.functional.interpolate(images, 8).clamp(0, 1) * 255).byte(), labels, InputFormat(3, 8, 8))


def network(width=16, classes=4):
    return nn.Sequential(
        *(nn.Conv2d(3, width, 2, stride=2), nn.BatchNorm2d(width), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(16 * width, 32), nn.ReLU(), nn.Linear(32, classes)),
    )


SOURCE, TARGET = domain(1), domain(2, cast=0.25)
METHODS = {
    "train": lambda model, schedule: sf.transfer.train(model, SOURCE, schedule),
    "skd": lambda model, schedule: sf.transfer.skd(model, model, SOURCE, schedule),
    "dann": lambda model, schedule: sf.transfer.dann(model, SOURCE, TARGET.unlabelled(), schedule),
    "mdda": lambda model, schedule: sf.transfer.mdda(model, SOURCE, TARGET.unlabelled(), schedule),
    "self_train": lambda model, schedule: sf.transfer.self_train(model, SOURCE, TARGET.unlabelled(), schedule),
    "rfa": lambda model, schedule: sf.transfer.rfa(model, SOURCE, TARGET.unlabelled(), schedule, network(8, 7)),
}


@pytest.fixture(scope="module")
def trained():
    torch.manual_seed(0)
    return sf.transfer.train(network(), SOURCE, Schedule(steps=80, batch=32, rate=3e-3))


def test_adapting_beats_the_source_alone(trained):
    schedule = Schedule(steps=100, batch=32, rate=5e-4)  # An encoder as fast as its adversary oscillates.
    alone = METHODS["train"](trained, schedule)
    assert accuracy(alone, SOURCE) > 0.95
    adapted = {method: METHODS[method](trained, schedule) for method in ("dann", "mdda")}
    adapted["rfa"] = sf.transfer.rfa(trained, SOURCE, TARGET.unlabelled(), schedule)
    adapted["self_train"] = METHODS["self_train"](trained, Schedule(steps=20, batch=32, rate=3e-3))
    for method, model in adapted.items():
        assert accuracy(model, TARGET) > accuracy(alone, TARGET) + 0.15, method


def test_an_overlooked_class_gets_its_share_of_labels_and_an_absent_one_none():
    logits = torch.tensor([[lead, 0.0, 5.0] for lead in (9, 8, 7, 6, 4, 3, 2, 1)])
    labels = surest_labels(logits, torch.tensor([0.5, 0.5, 0]), share=0.5)
    assert labels.tolist() == [0, 0, -1, -1, -1, -1, 1, 1]


def test_a_student_learns_from_the_teacher_without_labels(trained):
    student = sf.transfer.skd(network(4), trained, SOURCE.unlabelled(), Schedule(steps=100, batch=32, rate=5e-3))
    assert accuracy(student, domain(3)) > 0.95


@pytest.mark.parametrize("method", METHODS)
def test_the_input_and_the_random_state_are_kept_and_the_seed_decides(trained, method):
    model = copy.deepcopy(trained).bfloat16().train()
    before = cloned(model)

    def run(seed):
        torch.manual_seed(0)
        return METHODS[method](model, Schedule(steps=4, batch=8, rate=1e-2, seed=seed))

    with torch.inference_mode():
        first = run(0)
    assert same_bits(cloned(model), before)
    assert model.training and not first.training
    assert first[0].weight.dtype == torch.bfloat16 and first[0].weight.is_contiguous()
    assert same_bits(cloned(run(0)), cloned(first))
    assert not same_bits(cloned(run(1)), cloned(first))
    if method != "rfa":  # whose teacher is drawn here
        after = torch.get_rng_state()
        assert torch.equal(after, torch.manual_seed(0).get_state())


def test_frozen_layers_stay_and_the_head_has_its_own_rate(trained):
    model = copy.deepcopy(trained)
    model[0].requires_grad_(False)
    result = sf.transfer.train(model, TARGET, Schedule(steps=4, rate=1e-6, head_rate=1e-2, weight_decay=0))
    moved = [float((result[i].weight - model[i].weight).abs().max().detach()) for i in (0, 4, 6)]
    assert moved[0] == 0 < moved[1] < 1e-5 < 1e-3 < moved[2]


def test_several_sources_vote_and_the_nearer_counts_more(trained):
    far = Images(255 - SOURCE.pixels.flip(3), SOURCE.labels, SOURCE.format)
    result = sf.transfer.mdda(trained, [domain(4, cast=0.25), far], TARGET, Schedule(steps=80, batch=32, rate=3e-3))
    assert result.log_weights[0] > result.log_weights[1]
    assert result(TARGET[0][0][None]).exp().sum().item() == pytest.approx(1, abs=1e-5)
    assert accuracy(result, TARGET) > 0.9


def test_the_losses_follow_their_definitions():
    features = torch.randn(5, 3, requires_grad=True)
    passed = adversarial.reversed_gradient(features, 0.3)
    torch.testing.assert_close(passed, features)
    torch.testing.assert_close(torch.autograd.grad(passed.sum(), features)[0], torch.full((5, 3), -0.3))

    maps = torch.randn(5, 3, 2, 2)
    gram = maps.flatten(1) @ maps.flatten(1).T
    for layout in (torch.contiguous_format, torch.channels_last):
        found = adversarial.similarities(maps.contiguous(memory_format=layout))
        torch.testing.assert_close(found, gram / gram.norm(dim=1, keepdim=True))

    ours, theirs = torch.randn(2, 6, 4)
    p, q = (theirs / 4).softmax(1), (ours / 4).softmax(1)
    torch.testing.assert_close(softened_divergence(ours, theirs, 4), 16 * (p * (p / q).log()).sum(1).mean())


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda: sf.transfer.train(network(), SOURCE.unlabelled(), SHORT), "must be labelled"),
        (lambda: sf.transfer.train(network(classes=3), SOURCE, SHORT), "labels from 0 to 3, and the model has 3"),
        (lambda: sf.transfer.train({}, SOURCE, SHORT), "must be a torch.nn.Module"),
        (lambda: sf.transfer.train(network(), SOURCE, Schedule(steps=9, rate=1e30, optimiser="sgd")), "diverged"),
        (lambda: sf.transfer.skd(network(classes=5), network(), SOURCE, SHORT), "student has 5 classes"),
        (lambda: sf.transfer.dann(nn.Sequential(nn.Conv2d(3, 4, 8), nn.Flatten()), SOURCE, TARGET), "nn.Linear"),
        (lambda: sf.transfer.mdda(network(), [], TARGET), "at least one"),
        (lambda: accuracy(network(), SOURCE.unlabelled()), "label for every image"),
        (lambda: Schedule(steps=0), "steps"),
        (lambda: Schedule(head_rate=float("nan")), "head_rate"),
        (lambda: Schedule(optimiser="lion"), "optimiser"),
    ],
)
def test_bad_input_is_named(call, complaint):
    with pytest.raises(sf.InputError, match=complaint):
        call()
