"""Weights inside TorchScript, torch.export's archives and distributed checkpoints, as torch itself writes them."""

import copy
import io
import pickle
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

import srdw_fast as sf
from srdw_fast.checkpoints import Checkpoint

pytestmark = pytest.mark.filterwarnings("ignore")
KEY = sf.Key(bytes(range(32)))


@pytest.fixture(scope="module")
def models():
    torch.manual_seed(0)
    original = nn.Sequential(nn.Linear(512, 640), nn.ReLU(), nn.Linear(640, 768)).eval()
    marked = copy.deepcopy(original)
    return original, marked, sf.protect(marked, KEY, "Acme")


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def scripted(model):
    torch.jit.script(model).save("model.pt")
    return "model.pt"


def exported(model):
    torch.export.save(torch.export.export(model, (torch.zeros(2, 512),)), "model.pt2")
    return "model.pt2"


def exported_earlier(model):
    torch.save(model.state_dict(), state := io.BytesIO())
    with zipfile.ZipFile("model.pt2", "w") as archive:
        archive.writestr("serialized_exported_program.json", "{}")
        archive.writestr("serialized_state_dict.pt", state.getvalue())
    return "model.pt2"


def distributed(model):
    from torch.distributed import checkpoint

    moments = {name: {"exp_avg": torch.randn_like(value)} for name, value in model.state_dict().items()}
    state = {"app": {"model": model.state_dict(), "optim": {"state": moments}}, "step": 3}
    checkpoint.save(state, storage_writer=checkpoint.FileSystemWriter("run", thread_count=2), no_dist=True)
    return "run"


@pytest.mark.parametrize(
    "save", [scripted, pytest.param(exported, marks=pytest.mark.slow), exported_earlier, distributed]
)
def test_the_weights_are_read_but_not_marked(models, save):
    original, marked, _ = models
    assert sf.verify(save(original), KEY).verdict == "unmarked"
    with pytest.raises(sf.InputError, match="only read"):
        sf.protect_checkpoint(save(original), KEY, "Acme", "out")
    path = save(marked)
    assert sf.verify(path, KEY).message == "Acme"
    tensors = Checkpoint(Path(path)).tensors()
    assert tensors.keys() == marked.state_dict().keys()
    assert all(torch.equal(tensors[name], value) for name, value in marked.state_dict().items())


def test_frozen_torchscript_has_its_weights_among_its_constants(models):
    for model, name in zip(models, ("original.pt", "marked.pt"), strict=False):
        torch.jit.freeze(torch.jit.script(model)).save(name)
    assert sf.verify("marked.pt", KEY).message == sf.verify("marked.pt", KEY, models[2]).message == "Acme"
    assert sf.verify("original.pt", KEY).verdict == "inconclusive"
    assert sf.verify("original.pt", KEY, models[2]).verdict == "unmarked"


def test_a_tensor_is_put_together_from_its_chunks():
    from torch.distributed import checkpoint

    whole = torch.randn(96, 128)
    checkpoint.save({"w": whole[:, :100].clone(), "right": whole[:, 100:].clone()}, checkpoint_id="run", no_dist=True)
    metadata = pickle.loads(Path("run/.metadata").read_bytes())
    metadata.state_dict_metadata["w"].size = whole.shape
    places = metadata.storage_data
    right = next(index for index in places if index.fqn == "right")
    places[replace(right, fqn="w", offset=(0, 100))] = places.pop(right)
    Path("run/.metadata").write_bytes(pickle.dumps(metadata))
    assert torch.equal(Checkpoint(Path("run")).tensors()["w"], whole)

    places[right] = replace(places.popitem()[1], relative_path="../run/__0_0.distcp")
    Path("run/.metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(sf.InputError, match="not beside it"):
        Checkpoint(Path("run"))
