import pytest
import torch

import srdw_fast as sf
from srdw_fast.hidden.training.synthetic import generate_image


@pytest.fixture
def codec():
    return sf.hidden.load()


@pytest.fixture(scope="session")
def picture():
    return generate_image(10**6, 128)


@pytest.fixture(scope="session")
def key():
    return sf.Key(bytes(32))


@pytest.fixture
def paper_codec():
    """Untrained, with batch-norm statistics that differ from any batch's."""
    codec = sf.hidden.Codec(sf.hidden.Architecture(tiled=False)).eval()
    for module in codec.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.running_mean.normal_(0, 0.1)
            module.running_var.uniform_(0.1, 0.3)
    return codec
