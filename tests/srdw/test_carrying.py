import copy

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import srdw_fast as sf

SETTINGS = sf.srdw.Settings(steps=120, locality=0, min_agreement=0.96)


def student(classes=10):
    return nn.Sequential(nn.Flatten(), nn.Linear(768, 256), nn.ReLU(), nn.Linear(256, classes))


def test_a_student_answers_the_old_receipt_and_restores_with_the_new(marked, original, key, source, contents):
    seen, before = {}, contents(marked.model)

    def adapt(model):
        seen["given"] = contents(model)
        seen["target"] = sf.transfer.skd(student(), model, source, sf.transfer.Schedule(steps=60, rate=1e-3))
        return seen["target"]

    carried, receipt = sf.srdw.carry(marked.model, key, marked.receipt, adapt, source, settings=SETTINGS)
    assert seen["given"] == contents(original)
    assert contents(marked.model) == before
    assert not sf.srdw.verify(seen["target"], key, marked.receipt).owned
    assert sf.srdw.verify(carried, key, marked.receipt).matches == 12
    report = sf.verify(carried, key)
    assert (report.intact, report.message) == (True, "Acme")

    coreless = copy.deepcopy(carried)
    assert sf.srdw.restore_core(coreless, key, receipt)
    assert not sf.srdw.verify(coreless, key, receipt).owned
    sf.restore(carried, key, receipt)
    assert contents(carried) == contents(seen["target"])


def test_a_payload_is_carried_and_new_classes_get_new_labels(key, source):
    model = sf.transfer.train(student(), source, sf.transfer.Schedule(steps=60, rate=1e-3))
    settings = sf.srdw.Settings(steps=120, vae_steps=20, locality=0)
    first = sf.srdw.protect(model, key, "Acme", source, None, 16, settings=settings, payload=b"terms")
    coarser = TensorDataset(source.tensors[0], source.tensors[1] % 5)
    adapt = sf.attacks.NewHead(5, coarser, sf.transfer.Schedule(steps=60, rate=1e-2))
    carried, receipt = sf.srdw.carry(model, key, first, adapt, coarser, settings=settings)
    report = sf.srdw.verify(carried, key, receipt)
    assert (report.classes, report.matches) == (5, 16)
    assert torch.equal(sf.srdw.KeySamples.of(key, receipt).pixels, sf.srdw.KeySamples.of(key, first).pixels)
    assert sf.read_payload(carried, key) == b"terms"


def test_bad_input_is_named(marked, key, source):
    with pytest.raises(sf.InputError, match="must return the target model"):
        sf.srdw.carry(marked.model, key, marked.receipt, lambda _: None, source)
    with pytest.raises(sf.InputError, match="adapt must be a function"):
        sf.srdw.carry(marked.model, key, marked.receipt, "dann", source)
    with pytest.raises(sf.InputError, match="source has 0 readable"):
        sf.srdw.carry(marked.model, key, marked.receipt, pytest.fail, [])
    with pytest.raises(sf.InputError, match="fails on images") as failure:
        sf.srdw.carry(marked.model, key, marked.receipt, lambda _: nn.Linear(99, 99), source)
    assert failure.value.adapted.in_features == 99
    with pytest.raises(sf.RestoreError, match="has changed"):
        sf.srdw.carry(sf.attacks.Noise(1e-9)(sf.attacks.Prune(0.001)(marked.model)), key, marked.receipt, id, source)
