import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import srdw_fast as sf


def blobs(count, seed):
    patterns = torch.rand(4, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    labels = torch.arange(count) % 4
    coarse = patterns[labels] + 0.1 * torch.randn(count, 3, 4, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset((nn.functional.interpolate(coarse, 16).clamp(0, 1) * 255).round() / 255, labels)


@pytest.fixture(scope="session")
def data():
    return blobs(128, 1)


@pytest.fixture(scope="session")
def trained(data):
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(3, 16, 4, stride=4), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(256, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 4)),
    )
    return sf.transfer.train(model, data, sf.transfer.Schedule(steps=40, batch=16, rate=3e-3))
