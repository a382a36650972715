"""The pretend GPU must itself catch what it claims to. Where a real GPU can be asked too, it has to agree."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pretend_gpu
import pytest
import torch
from pretend_gpu import counts, launches
from torch import nn

import srdw_fast as sf
from srdw_fast import _native
from srdw_fast.ops.tensors.table import Span, Table

pytestmark = pytest.mark.gpu
only_pretend = pytest.mark.skipif(not pretend_gpu.installed(), reason="needs -p pretend_gpu")


def ones(*shape, device="cuda"):
    return torch.ones(shape, device=device)


def gradient():
    leaf = ones(3).requires_grad_()
    return torch.autograd.grad(leaf.sum(), leaf)[0].contiguous()


MISTAKES = {
    "a sum with a host tensor": lambda: ones(3) + torch.ones(3),
    "cat with a host tensor": lambda: torch.cat([ones(1), torch.ones(1)]),
    "a host tensor indexed from a GPU": lambda: torch.ones(3)[ones(2).long()],
    "take with host indices": lambda: ones(3).take(torch.tensor([0])),
    "a module left on the host": lambda: nn.Linear(3, 3)(ones(1, 3)),
    "a host generator": lambda: torch.randn(3, device="cuda", generator=torch.Generator()),
    "numpy": lambda: ones(3).numpy(),
    "asarray": lambda: np.asarray(ones(3)),
    "numpy of a deep copy": lambda: copy.deepcopy(nn.BatchNorm1d(3).cuda()).running_mean.numpy(),
    "numpy of a gradient": lambda: gradient().numpy(),
    "numpy on another thread": lambda: ThreadPoolExecutor(1).submit(lambda: ones(3).numpy()).result(),
}
WAITS = {
    "a scalar": lambda tensor: float(tensor[0]),
    "a download": lambda tensor: tensor.cpu(),
    "an upload": lambda tensor: torch.tensor([1.0], device=tensor.device),
    "a list of indices": lambda tensor: tensor[[0, 1]],
    "a mask": lambda tensor: tensor[tensor > 0],
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_what_cuda_refuses_is_refused(mistake):
    with pytest.raises((RuntimeError, TypeError), match="pretend GPU" if pretend_gpu.installed() else "device"):
        MISTAKES[mistake]()


def test_what_cuda_allows_is_allowed(gpu):
    result = (ones(3, device=gpu) + torch.tensor(2.0))[torch.tensor([0, 2])]
    assert result.device == gpu and result.cpu().numpy().tolist() == [3, 3]


def test_a_gpu_draws_from_its_own_generator():
    before = torch.get_rng_state()
    first = torch.randn(5, device="cuda")
    assert torch.equal(torch.get_rng_state(), before) and not torch.equal(torch.randn(5, device="cuda"), first)
    torch.cuda.manual_seed(0)
    assert torch.equal(torch.randn(5, device="cuda"), first)


def test_a_capture_runs_nothing_and_freezes_python_values():
    tensor, factor = ones(2), 2
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        tensor.mul_(factor)
    assert tensor.tolist() == [1, 1]
    factor = 5
    graph.replay()
    assert tensor.tolist() == [2, 2]


@only_pretend
@pytest.mark.parametrize("wait", WAITS)
def test_a_wait_fails_a_capture_which_leaves_no_trace(wait):
    tensor = ones(4)
    with pytest.raises(RuntimeError, match="during a capture"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        WAITS[wait](tensor.mul_(2))
    assert tensor.tolist() == [1] * 4


@only_pretend
def test_two_gpus_do_not_mix():
    with pytest.raises(RuntimeError, match="same device"):
        ones(3) * ones(3, device="cuda:1")


@only_pretend
@pytest.mark.parametrize("fault", ["freed", "cuda:1", "cpu"])
def test_a_launch_with_a_stray_address_is_refused(fault):
    tensor, statistics = ones(5000), torch.zeros(5, dtype=torch.int64, device="cuda" if fault == "freed" else fault)
    (segment,) = Table([Span(entry) for entry in sf.Weights(tensor).entries]).segments
    if fault == "freed":
        tensor.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="foreign or freed"):
        segment.run(_native.survey, statistics)


@only_pretend
def test_a_launch_goes_to_the_chosen_back_end_and_is_counted(monkeypatch):
    chosen, use, before = [], _native.use_host_backend, counts.copy()
    monkeypatch.setattr(_native, "use_host_backend", lambda name: (chosen.append(name), use(name)))
    sf.ops.hash_blocks(ones(100)).cpu()
    assert chosen == [launches.backend(), _native.host_backend()]
    spent = counts - before
    assert (spent["launch"], spent["launch hash_blocks"], spent["download bytes"]) == (1, 1, 32)
