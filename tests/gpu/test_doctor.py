import ctypes
import json

import pytest
import torch
from click.testing import CliRunner

from srdw_fast import _native, devices
from srdw_fast.cli import main
from srdw_fast.ops import trials
from srdw_fast.ops.optimising import optimisers
from srdw_fast.ops.tensors.formats import FORMATS

NOT_KERNELS = {"cuda_problem", "host_backend", "host_backends", "usable_threads", "use_host_backend"}
KERNELS = {name for name in dir(_native) if name[0] != "_" and callable(getattr(_native, name))} - NOT_KERNELS


def doctor(code):
    result = CliRunner().invoke(main, ["doctor", "--json"], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return json.loads(result.stdout)["checks"]


def after_each_call(monkeypatch, name, action):
    """Calls action(where) after the kernel."""
    kernel = getattr(_native, name)

    def watched(where, *arguments):
        kernel(where, *arguments)
        action(where)

    monkeypatch.setattr(_native, name, watched)
    for kind in (optimisers.MaskedAdam, optimisers.MaskedSGD):
        if kind._kernel is kernel:
            monkeypatch.setattr(kind, "_kernel", staticmethod(watched))


def test_each_kernel_has_a_trial_that_calls_it(monkeypatch):
    assert trials.WEIGHT_TRIALS.keys() | trials.PICTURE_TRIALS.keys() | trials.CODE_TRIALS.keys() == KERNELS
    called = set()
    for name in KERNELS:
        after_each_call(monkeypatch, name, lambda _, name=name: called.add(name))
    for name in KERNELS:
        called.clear()
        if name in trials.WEIGHT_TRIALS:
            trials._outcome(name, "float32", 9, "cpu")
        elif name in trials.CODE_TRIALS:
            trials._code_outcome(name, "cpu")
        else:
            trials._picture_outcome(name, "cpu")
        assert name in called


def test_every_kernel_passes_its_trial(device):
    assert trials.wrong_kernels(device) == {}


def test_a_wrong_byte_is_reported_by_kernel_and_dtype(monkeypatch):
    if _native.host_backend() == "baseline":
        pytest.skip("this CPU has one set of kernels")

    def spoil(where):
        data, count, dtype = (ctypes.c_int64 * 3).from_address(where[0]) if where[4] < 0 else (0, 0, None)
        if dtype == FORMATS["float16"].code and _native.host_backend() != "baseline":
            ctypes.c_uint8.from_address(data + count // 2 * 2).value ^= 1

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    for name in ("shift_fingerprint", "masked_sgd"):
        after_each_call(monkeypatch, name, spoil)
    expected = "FAILED: other bytes than the CPU's in shift_fingerprint (float16), masked_sgd (float16)"
    assert doctor(1) == {"cpu": expected}


def test_an_unusable_gpu_is_reported_with_the_reason(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(devices, "cuda_problem", lambda index: f"GPU {index} is too new")
    assert doctor(1) == {"cpu": "ok", "cuda:0": "FAILED: GPU 0 is too new"}


@pytest.mark.gpu
@pytest.mark.slow
def test_every_gpu_passes():
    assert doctor(0) == {"cpu": "ok"} | {f"cuda:{index}": "ok" for index in range(torch.cuda.device_count())}


@pytest.mark.gpu
def test_a_kernel_that_fails_on_a_gpu_is_named(monkeypatch):
    def fail(where):
        if where[4] >= 0:
            raise RuntimeError("CUDA error: misaligned address")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    after_each_call(monkeypatch, "survey", fail)
    expected = f"FAILED: CUDA error: misaligned address in survey ({', '.join(FORMATS)})"
    assert doctor(1) == {"cpu": "ok", "cuda:0": expected}
