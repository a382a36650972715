import torch
import torchvision
from safetensors.torch import save_file

from srdw_fast.srdw.loading import load_classifier


def test_a_network_that_checks_its_version_is_loaded(tmp_path):
    state = torchvision.models.mnasnet0_5(num_classes=3).state_dict()
    save_file(state, path := tmp_path / "model.safetensors")
    loaded = load_classifier(path, "torchvision:mnasnet0_5").state_dict()
    assert all(torch.equal(loaded[name], tensor) for name, tensor in state.items())
