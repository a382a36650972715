import multiprocessing

import pytest
import torch
from samples import same_bits
from torch import nn

import srdw_fast as sf


def test_ties_count_once_but_views_of_one_storage_do_not():
    fused = torch.randn(6, 4)
    weights = sf.Weights({"a": fused[:2], "b": fused[2:4], "tied": fused[:2], "c": fused[4:]})
    assert [entry.names for entry in weights.entries] == [["a", "tied"], ["b"], ["c"]]


def test_writes_reach_strided_tensors_in_logical_order(device):
    fused = torch.randn(6, 8, device=device)
    strided = [torch.randn(4, 5, 3, 3, device=device).to(memory_format=torch.channels_last), fused[:, :4], fused[:, 4:]]
    plain = [tensor.contiguous() for tensor in strided]
    for tensors in (strided, plain):
        sf.ops.embed_digits(tensors, "0111010", repeat=True)
    assert same_bits(strided, plain)


def test_reuse_sees_later_changes_to_strided_tensors():
    tensor = torch.randn(8, 8).t()
    weights = sf.Weights(tensor)
    tensor += 1
    assert torch.equal(sf.ops.hash_blocks(weights), sf.ops.hash_blocks(tensor.contiguous()))


@pytest.mark.parametrize("second", [lambda t: t.t(), lambda t: t[1:], lambda t: t.view(torch.int32)])
def test_overlapping_tensors_are_read_but_not_written(second):
    tensors = {"one": (tensor := torch.randn(4, 4)), "two": second(tensor)}
    assert len(sf.ops.hash_blocks(tensors)) == 2
    with pytest.raises(sf.InputError, match="'one' overlaps 'two'"):
        sf.ops.embed_digits(tensors, "1")


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: torch.empty(3, device="meta"), "meta"),
        (lambda: torch.eye(3).to_sparse(), "sparse"),
        (lambda: nn.LazyLinear(3).weight, "not initialised"),
        (lambda: torch.ones(1).expand(3), "expanded"),
        (lambda: "text", "not a tensor"),
    ],
)
def test_unusable_tensors_are_named(make, cause):
    with pytest.raises(sf.InputError, match=f"'odd'.*{cause}"):
        sf.ops.embed_digits({"fine": torch.ones(3), "odd": make()}, "1")


def test_moved_tensors_are_named():
    model = nn.Linear(3, 3)
    weights = sf.Weights(model)
    model.double()
    with pytest.raises(sf.InputError, match="'weight' has moved"):
        sf.ops.hash_blocks(weights)


def test_autograd_notices_a_write():
    weight = torch.randn(5, requires_grad=True)
    loss = (weight * weight).sum()
    sf.ops.embed_digits([weight], "1")
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_tensors_are_written():
    with torch.inference_mode():
        tensor = torch.randn(5, 3).t()
    sf.ops.embed_digits(tensor, "1", repeat=True)
    assert sf.ops.extract_digits(tensor).all()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_kernels_run_after_a_fork():
    weights = sf.Weights(torch.randn(1 << 20))
    expected = sf.ops.hash_blocks(weights).tolist()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: exit(sf.ops.hash_blocks(weights).tolist() != expected), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0
