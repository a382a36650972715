import copy
import warnings
from types import SimpleNamespace

import pytest
import torch
from samples import blobs
from torch import nn

import srdw_fast as sf


class SmallNet(nn.Module):
    """Declared out of order, with batch norm, in-place operations and a view, as hand-written models are."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(64, 10)
        self.stem = nn.Conv2d(3, 8, 4, stride=4)
        self.conv = nn.Conv2d(8, 16, 3, padding=1)
        self.norm = nn.BatchNorm2d(16)
        self.hidden = nn.Linear(256, 64)
        self.dropout = nn.Dropout(0.1)

    def forward(self, images):
        features = self.norm(self.conv(self.stem(images).relu_())).relu_()
        return self.head(self.dropout(self.hidden(features.view(len(images), -1)).relu_()))


@pytest.fixture(scope="session")
def source():
    return blobs(400, seed=1)


@pytest.fixture(scope="session")
def held_out():
    return blobs(500, seed=2)


@pytest.fixture(scope="session")
def train(source):
    def trained(seed):
        torch.manual_seed(seed)
        model, (images, labels) = SmallNet(), source.tensors
        optimiser = torch.optim.Adam(model.parameters(), 3e-3)
        for batch in torch.randint(len(images), (60, 32)):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimiser.step()
        model.zero_grad()
        return model.eval()

    return trained


@pytest.fixture(scope="session")
def original(train):
    return train(0)


@pytest.fixture
def model(original):
    return copy.deepcopy(original)


@pytest.fixture(scope="session")
def key():
    return sf.Key(bytes(range(32)))


@pytest.fixture(scope="session")
def protect(key, source):
    """sf.srdw.protect, scaled down. Keywords that it does not name are settings."""

    def quickly(
        model, source=source, target=None, key=key, key_samples=12, picture=None, untraceable=False, **settings
    ):
        settings = sf.srdw.Settings(**{"vae_steps": 20, "steps": 120, "core_weights": 3000, **settings})
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", sf.ReceiptRequiredWarning)
            if not untraceable:
                warnings.filterwarnings("error", "the model cannot be traced")
            return sf.srdw.protect(model, key, "Acme", source, target, key_samples, settings=settings, picture=picture)

    return quickly


@pytest.fixture(scope="session")
def _marked(original, protect):
    model = copy.deepcopy(original)
    return model, protect(model, target=blobs(400, seed=3))


@pytest.fixture
def marked(_marked):
    return SimpleNamespace(model=copy.deepcopy(_marked[0]), receipt=_marked[1])


@pytest.fixture(scope="session")
def contents():
    return lambda model: {
        name: t.flatten().view(torch.uint8).numpy().tobytes() for name, t in model.state_dict().items()
    }
