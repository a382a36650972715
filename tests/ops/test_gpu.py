"""What only a GPU can show. Every other test of the kernels also runs there, through the `device` fixture."""

import pretend_gpu
import pytest
import torch
from samples import cloned, same_bits

import srdw_fast as sf

pytestmark = pytest.mark.gpu
only_real = pytest.mark.skipif(pretend_gpu.installed(), reason="a pretend GPU has no queues and no allocator")


OPERATIONS = {
    "embed_digits": lambda tensor: sf.ops.embed_digits(tensor, "011", repeat=True),
    "extract_digits": sf.ops.extract_digits,
    "hash_blocks": sf.ops.hash_blocks,
    "prune": lambda tensor: sf.ops.prune(tensor, 0.3),
}


def keep_busy():
    square = torch.ones(4096, 4096, device="cuda")
    for _ in range(20):
        square @ square


@only_real
@pytest.mark.parametrize("name", OPERATIONS)
def test_cuda_work_waits_its_turn_on_a_side_stream(name):
    on_cpu = torch.randn(1 << 20) * 0.05
    values, tensor = on_cpu.cuda(), torch.zeros(1 << 20, device="cuda")
    weights = sf.Weights(tensor)
    OPERATIONS[name](weights)  # builds the tables, whose upload would wait for the stream
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        keep_busy()
        tensor.copy_(values)
        result, expected = OPERATIONS[name](weights), OPERATIONS[name](on_cpu)
        assert same_bits([tensor], [on_cpu]) and (result is None or same_bits([result], [expected]))


@pytest.mark.parametrize(("kind", "settings"), [("MaskedAdam", {}), ("MaskedSGD", {"momentum": 0.9})])
def test_a_cuda_graph_replays_steps_with_new_gradients_and_rates(kind, settings):
    params = [torch.randn(shape, device="cuda") for shape in [(300, 70), (64, 64), (9,)]]
    masks, twins = [torch.rand_like(params[0]) < 0.1, params[1] > 0, params[2] < 100], cloned(params)
    rate = torch.tensor(0.125, device="cuda")
    captured = getattr(sf, kind)(params, masks, lr=rate, **settings)
    eager = getattr(sf, kind)(twins, masks, lr=0.125, **settings)
    for param, twin in zip(params, twins, strict=True):
        param.grad = twin.grad = torch.randn_like(param)
    params[1].grad = twins[1].grad = params[1].grad.t()
    captured.step(), eager.step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured.step()
    for lr in (0.25, 0.5, 0.0625):
        for param in params:
            param.grad.normal_()
        rate.fill_(lr)
        eager.param_groups[0]["lr"] = lr
        graph.replay(), eager.step()
        assert same_bits(params, twins)


def test_a_cuda_step_does_not_synchronise():
    param = torch.randn(1000, device="cuda")
    optimiser, param.grad = sf.MaskedAdam([param], [param > 0]), torch.ones(2000, device="cuda")[::2]
    before = param.clone()
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimiser.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(param != before, before > 0)


@only_real
def test_cuda_pruning_takes_under_one_percent_more_memory():
    tensors = [torch.randn(1 << 22, device="cuda", dtype=torch.bfloat16) for _ in range(6)]
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    sf.ops.prune(tensors, 0.5)
    assert torch.cuda.max_memory_allocated() - held < 0.01 * sum(tensor.nbytes for tensor in tensors)


def test_cuda_and_cpu_tensors_in_one_call():
    mixed = {"near": torch.randn(5000) * 0.05, "far": torch.randn(5000, device="cuda") * 0.05}
    on_cpu = {name: tensor.to("cpu", copy=True) for name, tensor in mixed.items()}
    with pytest.raises(sf.InputError, match="'far' is on cuda"):
        sf.ops.prune(mixed, 0.5)
    with pytest.raises(sf.InputError, match="mask of tensor 'far'"):
        sf.MaskedAdam(mixed.items(), [tensor > 0 for tensor in on_cpu.values()])
    for tensors in (mixed, on_cpu):
        sf.ops.embed_digits(tensors, "01101", repeat=True)
        sf.ops.prune(tensors, 0.5, "tensor")
    assert same_bits(mixed, on_cpu) and torch.equal(sf.ops.hash_blocks(mixed), sf.ops.hash_blocks(on_cpu))
