import copy

import pytest
import torch
from torch import nn

import srdw_fast as sf
from srdw_fast.srdw.core.learning import CoreTrainer
from srdw_fast.srdw.costs import Costs
from srdw_fast.srdw.samples.material import Material
from srdw_fast.srdw.samples.pool import composites
from srdw_fast.vision.classifier import Classifier
from srdw_fast.vision.pixels import InputFormat

FORMAT, CPU = InputFormat(3, 16, 16), torch.device("cpu")


@pytest.fixture(scope="module")
def pixels(source):
    return (source.tensors[0] * 255).round().byte()


@pytest.fixture(scope="module")
def trainer(original, pixels):
    torch.manual_seed(0)
    settings = sf.srdw.Settings(steering=30, steps=30, locality=0, roughness=100)
    material = Material(pixels[:12], [pixels], pixels, torch.zeros(len(pixels), dtype=torch.long), [pixels], None)
    return CoreTrainer(Classifier(original, FORMAT, CPU), material, settings)


def test_keys_outlast_pruning_and_fine_tuning(marked, key, source):
    tuning = sf.attacks.FineTune(source, sf.transfer.Schedule(steps=60, batch=32, rate=3e-4))
    for attack in (sf.attacks.Prune(0.6), tuning, sf.attacks.RecalibrateBatchNorm(source)):
        assert sf.srdw.verify(attack(marked.model), key, marked.receipt).matches == 12


def test_steering_keeps_to_its_reach_and_sets_alike_samples_apart(trainer, original, pixels):
    alike = pixels[:120:10]  # of one class
    steered = trainer.steered(alike)
    moved = (steered.float() - alike).square().mean((1, 2, 3)).sqrt()
    assert 10 < moved.min() <= moved.max() <= 30.5

    def narrowest_extent(images):
        seen = []
        with torch.no_grad(), original.head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            original(images / 255)
        return torch.linalg.svdvals(seen[0])[-1]

    assert narrowest_extent(steered) > 2 * narrowest_extent(alike)
    assert original(steered / 255).std(1).mean() < original(alike / 255).std(1).mean() / 2


def test_variants_are_pruned_or_trained_and_leave_the_core_out(trainer):
    before = {name: weight.clone() for name, weight in trainer.cut.weights.items()}
    trainer.rehearsal.train({"head.weight": (torch.tensor([5]), torch.tensor([3.0]))})
    pruned, trained = trainer.rehearsal.variants(2)
    kept = pruned.weights["hidden.weight"].abs()
    assert (kept == 0).float().mean() > 0.3 and kept[kept > 0].min() >= 0.99 * pruned.floor
    assert not torch.allclose(trained.weights["norm.running_mean"], before["norm.running_mean"], rtol=0.06)
    assert abs(trained.weights["head.weight"][0, 5] - before["head.weight"][0, 5]) < 0.3
    assert all(torch.equal(weight, before[name]) for name, weight in trainer.cut.weights.items())


def test_a_core_that_only_recalibration_exposes_is_too_costly(source, pixels):
    """A unit that never fires is given a large say. Recalibration makes it fire on half of the images."""
    layers = nn.Flatten(), nn.Linear(768, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 10)
    model = sf.transfer.train(nn.Sequential(*layers), source, sf.transfer.Schedule(steps=60, rate=1e-2))
    with torch.no_grad():
        model[4].weight[:, 0], model[2].weight[0], model[2].bias[0] = 0, 1, 0
    material = Material(pixels[:12], [pixels], pixels, torch.zeros(len(pixels), dtype=torch.long), [pixels], None)
    trainer = CoreTrainer(classifier := Classifier(model, FORMAT, CPU), material, sf.srdw.Settings(locality=0))
    costs, marked = Costs(classifier, [pixels], trainer.aftermath(), 0.98), copy.deepcopy(model)
    assert costs.excess(marked, {}) is None

    core = {"1.weight": (torch.arange(768), -torch.ones(768)), "4.weight": (torch.tensor([0]), torch.tensor([50.0]))}
    for name, (indices, values) in core.items():
        marked.state_dict()[name].put_(indices, values)
    assert torch.equal(marked(pixels / 255), model(pixels / 255))
    assert "after batch-norm recalibration" in costs.excess(marked, core).words
    marked[4].bias.data[0] += 50
    assert "held-out predictions" in costs.excess(marked, {}).words


def test_a_small_model_gets_a_fingerprint_that_holds_the_message(source, protect, key):
    untrained = nn.Sequential(nn.Flatten(), nn.Linear(768, 128), nn.ReLU(), nn.Linear(128, 10))
    model = sf.transfer.train(untrained, source, sf.transfer.Schedule(steps=80, rate=2e-3))
    assert sf.fingerprint_cost(model, key).least > 0.04
    protect(model, steps=40, locality=0)
    assert sf.verify(sf.attacks.Noise(0.01)(model), key).message == "Acme"


class Odd(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.body, self.hidden, self.head = kind, nn.Linear(768, 64), nn.Linear(64, 64), nn.Linear(64, 10)
        self.prototypes = nn.Parameter(torch.randn(10, 64))
        self.table = nn.Parameter(torch.ones(4, 4, dtype=torch.long), requires_grad=False)

    def forward(self, images):
        features = self.body(images.flatten(1)).relu()
        if self.kind == "prototypes":
            return features @ self.hidden(self.prototypes).T
        return self.head(self.hidden(features.detach() if self.kind == "detached" else features).relu())


@pytest.mark.filterwarnings("ignore::srdw_fast.srdw.WeakMarkWarning")
@pytest.mark.parametrize("kind", ["detached", "prototypes"])
def test_models_that_cannot_be_steered_throughout_are_still_marked(kind, protect, key):
    model = Odd(kind).eval()
    receipt = protect(model, core_layers=2, locality=0, texture=60, margin=2, fidelity=10, min_agreement=0)
    assert sf.srdw.verify(model, key, receipt).owned


def test_a_composite_joins_two_classes():
    answers = torch.arange(12) % 3
    joined = composites(answers.view(-1, 1, 1, 1).expand(-1, 1, 8, 8), answers, 20)
    assert (joined[..., :4] != joined[..., 4:]).all()
