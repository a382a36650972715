import gc
import os
import signal
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

import srdw_fast as sf
from srdw_fast import _native
from srdw_fast.checkpoints import locate
from srdw_fast.srdw.core.budget import Budget

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=30, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# A shell's background job starts with interrupts ignored, and some tests send one.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks through all that torch and the model libraries have imported


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not (torch.cuda.is_available() and _native.CUDA_ARCHITECTURES):
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def spare_the_emulator(monkeypatch):
    """For a test whose kernels another test runs on the emulator: a pretend GPU launches the CPU's in their place."""
    monkeypatch.setenv("PRETEND_FAST", "1")


@pytest.fixture
def lean_budget(monkeypatch):
    """For a test that embeds key samples but does not judge their hardiness: every stage still runs, but briefly."""

    def lean(*costs, of=Budget.of):
        budget = of(*costs)
        return replace(budget, steering_steps=20, decoys=min(budget.decoys, 12), views=4, runs=1, run_steps=8)

    monkeypatch.setattr(Budget, "of", lean)


@pytest.fixture(params=[*_native.host_backends(), pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test on each instruction set, on the CUDA emulator if it was built, and on a GPU's side stream."""
    if request.param == "cuda":
        request.getfixturevalue("spare_the_emulator")
        with torch.cuda.stream(torch.cuda.Stream()):
            yield "cuda"
        return
    default, threads = _native.host_backend(), torch.get_num_threads()
    torch.set_num_threads(max(threads, 2))  # a worker has one, but the kernels must share out their work too
    _native.use_host_backend(request.param)
    yield "cpu"
    _native.use_host_backend(default)
    torch.set_num_threads(threads)


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float16, torch.float64], ids=lambda d: str(d)[6:])
def dtype(request):
    return request.param


@pytest.fixture(scope="session")
def data_dir():
    """The folder that holds the unpacked sample data sets."""
    if not os.environ.get("SRDW_FAST_DATA"):
        pytest.skip("SRDW_FAST_DATA is not set")
    return Path(os.environ["SRDW_FAST_DATA"])


@pytest.fixture
def resnet50(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    try:
        return locate("timm/resnet50.a1_in1k")
    except sf.InputError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))


@pytest.fixture
def key():
    return sf.Key(bytes(range(32)))
