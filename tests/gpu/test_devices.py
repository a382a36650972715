from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn

import srdw_fast as sf
from srdw_fast import _native, devices
from srdw_fast.attacks import Permute, attack_checkpoint, on_disk
from srdw_fast.cli import main
from srdw_fast.devices import choose_device, cuda_problem

CPU = torch.device("cpu")
OLD_DRIVER = "CUDA driver version is insufficient for CUDA runtime version"
NETWORK = "from torch import nn\nbuild = lambda: nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))"
COMMANDS = [
    "srdw protect missing --key owner.key --message Acme --source missing -o out",
    "attack missing permute --data missing -o out",
    "issue missing --key owner.key --licensees missing -o out",
    "reproduce --data missing -o out",
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, key):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    key.save("owner.key")


@pytest.fixture(params=["old driver", "no kernels"])
def remedy(request, monkeypatch):
    """torch can use the GPU, and srdw_fast cannot."""
    monkeypatch.setattr(_native, "cuda_problem", lambda index: OLD_DRIVER)
    monkeypatch.setattr(_native, "CUDA_ARCHITECTURES", "80" if request.param == "old driver" else None)
    devices.require_kernels.cache_clear()
    return "update the NVIDIA driver" if request.param == "old driver" else "reinstall it with nvcc"


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def refusal(line):
    result = CliRunner().invoke(main, f"{line} --device cuda".split())
    assert result.exit_code == 2 and not Path("out").exists()
    (message,) = result.output.splitlines()
    assert message.startswith("Error: cannot use cuda:0: ")
    return message


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("build", "advice"), [(None, "install a CUDA build of torch"), ("13.0", "nvidia-smi")])
def test_without_a_gpu_the_cpu_is_the_default(no_gpu, monkeypatch, build, advice):
    monkeypatch.setattr(torch.version, "cuda", build)
    assert choose_device() == choose_device("cpu") == CPU and advice in cuda_problem(0)


@pytest.mark.parametrize("name", ["tpu", "meta", "cuda:x", "cuda:-1", 1.5])
def test_other_devices_are_refused(name):
    with pytest.raises(sf.InputError, match="must be cpu, cuda or cuda:N"):
        choose_device(name)


@pytest.mark.parametrize("line", [*COMMANDS, "hidden train -o out", "hidden extract missing"])
def test_a_missing_gpu_is_refused_before_any_input_is_read(no_gpu, line):
    assert "or use the CPU" in refusal(line)


@pytest.mark.gpu
@pytest.mark.parametrize("line", COMMANDS)
def test_an_unusable_gpu_is_refused_before_any_input_is_read(remedy, line):
    assert remedy in refusal(line)


@pytest.mark.gpu
def test_each_rank_takes_its_own_gpu(monkeypatch):
    last = torch.cuda.device_count() - 1
    assert choose_device() == torch.device("cuda", 0) and cuda_problem(0) is None
    monkeypatch.setenv("LOCAL_RANK", str(last))
    assert choose_device() == choose_device("cuda") == torch.device("cuda", last)
    assert choose_device("cuda:0").index == 0
    monkeypatch.setenv("LOCAL_RANK", str(last + 1))
    with pytest.raises(sf.InputError, match=f"no GPU after cuda:{last}"):
        choose_device()


@pytest.mark.gpu
def test_a_gpu_that_torch_cannot_run_on_is_passed_over(monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available\nand much advice")

    monkeypatch.setattr(torch, "ones", fail)
    with pytest.warns(UserWarning, match=r"no kernel image is available\): "):
        assert choose_device(kernels=False) == CPU


@pytest.mark.gpu
def test_only_work_that_needs_the_kernels_leaves_an_unusable_gpu(remedy):
    with pytest.warns(UserWarning, match=remedy):
        assert choose_device() == CPU
    codec = sf.hidden.load().to(choose_device(kernels=False))
    marked = codec.embed(Image.new("RGB", (64, 64), (90, 120, 150)), "01" * 15)
    assert codec.device.type == "cuda" and codec.extract(marked) == "01" * 15


@pytest.mark.gpu
def test_the_library_refuses_an_unusable_gpu_with_the_remedy(remedy, key):
    there, here = nn.Linear(8, 8).cuda(), nn.Linear(8, 8)
    for call in (
        lambda: sf.protect(there, key, "Acme"),
        lambda: sf.verify(there, key),
        lambda: sf.ops.prune(there, 0.5),
        lambda: sf.MaskedAdam([there.weight], [there.weight > 0]),
        lambda: sf.srdw.protect(there, key, "Acme", None),
        lambda: sf.srdw.protect(here, key, "Acme", None, device="cuda"),
        lambda: sf.srdw.carry(here, key, "missing", print, None, device="cuda"),
    ):
        with pytest.raises(sf.InputError, match=f"cannot use cuda:0: .*{remedy}"):
            call()


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:the CPU does the work")
@pytest.mark.parametrize(
    ("device", "problem", "used"), [(None, None, "cuda"), ("cpu", None, "cpu"), (None, OLD_DRIVER, "cpu")]
)
def test_an_attack_runs_on_the_chosen_device(monkeypatch, device, problem, used):
    Path("network.py").write_text(NETWORK)
    model, seen, save = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)), [], on_disk.save_network
    save_file(model.state_dict(), "model.safetensors")
    monkeypatch.setattr(_native, "cuda_problem", lambda index: problem)
    monkeypatch.setattr(on_disk, "save_network", lambda net, *rest: (seen.append(net[0].weight), save(net, *rest)))
    attack_checkpoint(
        "model.safetensors", [Permute()], "out.safetensors", architecture="network.py:build", device=device
    )
    assert [weight.device.type for weight in seen] == [used]
    assert not torch.equal(load_file("out.safetensors")["0.weight"], model[0].weight)
