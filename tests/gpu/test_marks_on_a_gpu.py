"""The marks in the weights are the same bytes on a GPU as on the CPU."""

import copy
from pathlib import Path

import pytest
import timm
import torch
from safetensors.torch import save_file
from samples import cloned, flip, network, same_bits, with_matrices
from torch import nn

import srdw_fast as sf

pytestmark = pytest.mark.gpu


def on(device, tensors):
    return {name: tensor.to(device, copy=True) for name, tensor in tensors.items()}


def shipped(folder):
    """Every file that `issue` wrote, but for the ledger, which holds the time."""
    files = [path for path in folder.glob("*/**/*") if path.is_file()]
    return {path.relative_to(folder): path.read_bytes() for path in files}


@pytest.mark.usefixtures("spare_the_emulator")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_a_gpu_and_a_cpu_verify_and_restore_each_others_models(key, gpu, dtype):
    original = network(dtype=dtype)
    near, far = cloned(original), on(gpu, original)
    receipts = sf.protect(near, key, "Acme"), sf.protect(far, key, "Acme")
    assert same_bits(far, near) and not same_bits(far, original)
    assert sf.verify(far, key).intact and not sf.verify(on(gpu, original), key).owned
    sf.restore(far, key, receipts[0])
    sf.restore(near, key, receipts[1])
    assert same_bits(far, original) and same_bits(near, original)


@pytest.mark.usefixtures("spare_the_emulator")
def test_a_model_spread_over_the_cpu_and_every_gpu(key, gpu):
    original = network()
    places = [gpu, "cpu", "cuda:0"]
    spread = {name: tensor.to(places[i % 3], copy=True) for i, (name, tensor) in enumerate(original.items())}
    receipt, twin = sf.protect(spread, key, "Acme"), cloned(original)
    sf.protect(twin, key, "Acme")
    assert same_bits(spread, twin) and sf.verify(spread, key).intact
    sf.restore(spread, key, receipt)
    assert same_bits(spread, original)


@pytest.mark.usefixtures("spare_the_emulator")
def test_tampering_and_disguises_get_the_cpus_verdict(key, gpu):
    original = network()
    receipt = sf.protect(marked := cloned(original), key, "Acme")
    flip((tampered := cloned(marked))["body.2.weight"], 70000, 9)
    report = sf.verify(on(gpu, tampered), key)
    assert [change.tensor for change in report.changes] == ["body.2.weight"]
    assert report == sf.verify(tampered, key)
    turned = with_matrices(on(gpu, marked), lambda matrix: matrix.T if matrix.dim() == 2 else matrix)
    assert sf.verify(turned, key, receipt).owned and sf.verify(turned, key, original=original).owned


@pytest.mark.usefixtures("spare_the_emulator")
def test_permuted_units_are_matched_against_the_original(key, gpu):
    model = nn.Sequential(nn.Linear(900, 900), nn.ReLU(), nn.Linear(900, 900), nn.ReLU(), nn.Linear(900, 10)).to(gpu)
    original = copy.deepcopy(model)
    sf.protect(model, key, "Acme")
    permuted = sf.attacks.Permute()(model)
    assert not sf.verify(permuted, key).owned and sf.verify(permuted, key, original=original).owned


@pytest.mark.usefixtures("spare_the_emulator")
def test_each_copy_holds_its_payload_and_is_traced(key, gpu):
    original, names, traced = network(), ["Acme", "Bolt"], []
    model = on(gpu, original)
    for _ in sf.marked_copies(model, key, names, payload=b"terms", max_change=0.1):
        assert sf.read_payload(model, key) == b"terms"
        traced += [licensee.name for licensee in sf.trace(model, key, names).licensees]
    assert traced == names and same_bits(model, original)


@pytest.mark.usefixtures("spare_the_emulator")
def test_issued_files_are_the_cpus(key, gpu, tmp_path):
    save_file(network(), path := tmp_path / "model.safetensors")
    near = sf.issue(path, key, ["Acme", "Bolt"], tmp_path / "near", device="cpu")
    sf.issue(path, key, ["Acme", "Bolt"], tmp_path / "far", device=str(gpu))
    assert len(near.written) == 2 and shipped(tmp_path / "far") == shipped(tmp_path / "near") != {}


@pytest.mark.slow
def test_resnet50_is_protected_verified_restored_and_issued_with_the_cpus_bytes(resnet50, key):
    near = timm.create_model(f"local-dir:{resnet50}", pretrained=True)
    original, far = cloned(near), copy.deepcopy(near).to("cuda")
    sf.protect(near, key, "Acme")
    receipt = sf.protect(far, key, "Acme")
    assert same_bits(cloned(far), cloned(near)) and not same_bits(cloned(far), original)

    report = sf.verify(far, key)
    assert report.intact and report.message == "Acme" and report == sf.verify(near, key)

    sf.restore(far, key, receipt)
    assert same_bits(cloned(far), original) and all(weight.is_cuda for weight in far.parameters())

    for device in ("cpu", "cuda"):
        (row,) = sf.issue(resnet50, key, ["Bolt"], device, device=device).written
    assert shipped(Path("cuda")) == shipped(Path("cpu")) != {}
    report = sf.verify_checkpoint(Path("cuda", row.copy), key)
    assert report.intact and report.message == "Bolt"
