import copy

import pytest
import torch
from samples import blobs
from torch import nn

import srdw_fast as sf


@pytest.fixture(scope="session")
def gpu():
    """The last GPU. With several it is not the current one, so code that relies on the current one fails."""
    return torch.device("cuda", torch.cuda.device_count() - 1)


@pytest.fixture(scope="session")
def source():
    return blobs(200, seed=1)


@pytest.fixture(scope="session")
def target():
    return blobs(100, seed=2)


@pytest.fixture(scope="session")
def classifier():
    return lambda: nn.Sequential(
        *(nn.Conv2d(3, 16, 4, stride=4), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(256, 64), nn.ReLU(), nn.Linear(64, 10)),
    )


@pytest.fixture(scope="session")
def trained(classifier, source, gpu):
    torch.manual_seed(0)
    return sf.transfer.train(classifier().to(gpu), source, sf.transfer.Schedule(steps=60, batch=32, rate=3e-3))


@pytest.fixture
def model(trained):
    return copy.deepcopy(trained)
