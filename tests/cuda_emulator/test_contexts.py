"""The probe and the choice of device in csrc/cuda, on the emulator's four GPUs."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from srdw_fast import _native

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    program = tmp_path_factory.mktemp("emulator") / "machine"
    options = ["-std=c++17", "-pthread", "-DSRDW_BACKEND=cuda_emulator", f"-I{HERE}", f"-I{HERE.parents[1] / 'csrc'}"]
    subprocess.run([os.environ.get("CXX", "c++"), *options, *HERE.glob("*.cpp"), "-o", program], check=True)
    return lambda steps: subprocess.check_output([program, *steps.split()], text=True).splitlines()


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ("launch 2", ["ran on 2", "contexts 2, current none, no error"]),
        ("launch 0", ["ran on 0", "contexts 0, current none, no error"]),
        ("launch 2 launch 2 launch 3", ["ran on 2", "ran on 2", "ran on 3", "contexts 2 3, current none, no error"]),
        ("choose 2 launch 2", ["ran on 2", "contexts 2, current 2, no error"]),
        ("choose 1 launch 3", ["ran on 3", "contexts 1 3, current 1, no error"]),
        ("choose 1 no-image 3 launch 3", ["CUDA error: no kernel image", "contexts 1 3, current 1, no error"]),
        ("choose 1 launch 9", ["CUDA error: invalid device", "contexts 1, current 1, no error"]),
        ("probe 3", ["usable", "contexts 3, current none, no error"]),
        ("driver 12000 choose 1 probe 3", ["usable", "contexts 1 3, current 1, no error"]),
    ],
)
def test_a_call_touches_only_its_gpu_and_leaves_the_thread_as_it_was(machine, steps, expected):
    assert machine(steps) == expected


@pytest.mark.parametrize(
    ("steps", "reason", "contexts"),
    [
        ("driver 0 probe 1", "no NVIDIA driver", ""),
        ("driver 11040 probe 1", "old: the kernels were built with CUDA 12.8, and the driver supports CUDA 11.4", ""),
        ("probe 4", "there is no GPU 4", ""),
        ("probe -1", "there is no GPU -1", ""),
        ("no-image 1 probe 1", "whose architecture is 75 (no kernel image)", " 1"),
        ("driver 12020 no-jit 1 probe 1", "(unsupported PTX); the kernels were built with CUDA 12.8", " 1"),
    ],
)
def test_the_probe_gives_the_reason_and_leaves_no_error(machine, steps, reason, contexts):
    said, state = machine(steps)
    assert reason in said and state == f"contexts{contexts}, current none, no error"


def test_the_module_refuses_a_gpu_that_is_not_there():
    script = "from srdw_fast import _native; assert _native.cuda_problem(1000)"  # out of a pretend GPU's reach
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.gpu
def test_the_module_accepts_the_current_gpu():
    assert _native.cuda_problem(torch.cuda.current_device()) is None
