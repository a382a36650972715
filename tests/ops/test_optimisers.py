import copy
import io
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import cloned, misaligned, same_bits, with_specials
from torch import nn

import srdw_fast as sf
from srdw_fast import _native
from srdw_fast.ops import MaskedAdam, MaskedSGD

RULES = [
    ("MaskedAdam", {"lr": 0.01}),
    ("MaskedAdam", {"lr": 0.02, "betas": (0.3, 0.9), "eps": 1e-3, "weight_decay": 0.2, "maximize": True}),
    ("MaskedSGD", {"lr": 0.05, "weight_decay": 0.1}),
    ("MaskedSGD", {"lr": 0.05, "momentum": 0.8, "dampening": 0.3, "maximize": True}),
    ("MaskedSGD", {"lr": 0.05, "momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
]
EACH_KIND = pytest.mark.parametrize(("kind", "settings"), [RULES[1], RULES[3]])


def make(device="cpu", dtype=torch.float32):
    """Parameters of every layout under full, partial and empty masks."""
    params, masks = [], []
    for density in (1.0, 0.4):
        own = [torch.randn(shape).to(device, dtype) for shape in [(), (0, 2), (8195,), (6, 5, 3, 3), (7, 9), (8, 10)]]
        own[2:] = misaligned(own[2]), own[3].to(memory_format=torch.channels_last), own[4].t(), own[5][1:, ::3]
        params += own
        masks += [(torch.rand(param.shape) < density).to(device) for param in own]
    params.append(torch.randn(5).to(device, dtype))
    return params, [*masks, torch.zeros(5, dtype=torch.bool, device=device)]


def give_gradients(*lists):
    for params in zip(*lists, strict=True):
        gradient = torch.randn(params[0].shape).to(params[0].dtype)
        for param in params:
            param.grad = torch.empty_like(param).copy_(gradient)


def pair(kind, settings, device="cpu"):
    params, masks = make(device)
    twins = cloned(params)
    ours, twin = getattr(sf.ops, kind)(params, masks, **settings), getattr(sf.reference, kind)(twins, masks, **settings)
    return params, twins, ours, twin


def assert_close(params, twins):
    torch.testing.assert_close(list(params), list(twins), rtol=2e-6, atol=1e-6)


@pytest.mark.parametrize(("kind", "settings"), RULES)
def test_follows_torch_step_for_step(device, dtype, kind, settings):
    params, masks = make(device, dtype)
    before = cloned(params)
    twins = [param.to(torch.promote_types(dtype, torch.float32), copy=True) for param in params]
    ours, twin = getattr(sf.ops, kind)(params, masks, **settings), getattr(sf.reference, kind)(twins, masks, **settings)
    precision = torch.finfo(twins[0].dtype).eps
    for step in range(4):
        give_gradients(params, twins)
        if step % 2 == 0:
            params[2 + step].grad = twins[2 + step].grad = None
        ours.step(), twin.step()
        for param, wide in zip(params, twins, strict=True):
            rounding = torch.finfo(dtype).eps / 2
            torch.testing.assert_close(param.to(wide.dtype), wide, rtol=rounding + 4 * precision, atol=8 * precision)
            wide.copy_(param)
    assert same_bits(*([p[~mask] for p, mask in zip(own, masks, strict=True)] for own in (params, before)))


@EACH_KIND
def test_every_back_end_writes_the_same_bits(device, dtype, kind, settings):
    results = []
    for where, backend in ((device, _native.host_backend()), ("cpu", "baseline")):
        _native.use_host_backend(backend)
        torch.manual_seed(1)
        params, masks = make(where, dtype)
        optimiser = getattr(sf.ops, kind)(params, masks, **settings)
        for _ in range(3):
            give_gradients(params)
            optimiser.step()
        results.append(params)
    assert same_bits(*results)


def test_special_values_stay_on_their_side_of_the_mask(device, dtype):
    param, mask = with_specials((4000,), dtype, device), (torch.rand(4000) < 0.5).to(device)
    param.grad, before = with_specials((4000,), dtype, device), param.clone()
    MaskedSGD([param], [mask], lr=1.0).step()
    assert same_bits([param[~mask]], [before[~mask]])
    torch.testing.assert_close(param[mask], (before - param.grad)[mask], rtol=0, atol=0, equal_nan=True)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize(
    "relay",
    [
        lambda g: g.contiguous(),
        lambda g: torch.stack([g, g], -1)[..., 1],
        lambda g: g.flatten()[:1].sum().expand(g.shape),
        lambda g: g.to_sparse() if g.ndim else g,
        lambda g: g.double(),
        lambda g: g.bfloat16(),
    ],
    ids=["contiguous", "strided", "expanded", "sparse", "wider", "narrower"],
)
def test_any_gradient_layout(device, relay):
    params, twins, ours, twin = pair(*RULES[0], device)
    for step in range(4):
        give_gradients(params, twins)
        for param, other in zip(params, twins, strict=True):
            if step % 2:
                param.grad_dtype = None
                param.grad = relay(param.grad)
                other.grad = param.grad.to_dense().float().contiguous()
        ours.step(), twin.step()
        assert_close(params, twins)


@given(st.lists(st.tuples(st.integers(0, 2500), st.sampled_from([0, 0.01, 0.5, 1])), min_size=1, max_size=4))
def test_any_sizes_and_densities(device, sizes):
    params = [torch.randn(size, device=device) for size, _ in sizes]
    masks, twins = [torch.rand(size, device=device) < density for size, density in sizes], cloned(params)
    give_gradients(params, twins)
    MaskedAdam(params, masks).step(), sf.reference.MaskedAdam(twins, masks).step()
    assert_close(params, twins)


def test_more_parameters_than_one_launch_carries(device):
    params = [torch.zeros(2, device=device) for _ in range(260)]
    for number, param in enumerate(params):
        param.grad = torch.full_like(param, -number)
    MaskedSGD(params, [torch.tensor([False, True], device=device)] * 260, lr=1).step()
    assert torch.stack(params).tolist() == [[0, number] for number in range(260)]


@pytest.mark.parametrize("tensor_lr", [False, True])
@EACH_KIND
def test_groups_and_schedulers(device, kind, settings, tensor_lr):
    params, masks = make(device)
    twins, optimisers, schedulers = cloned(params), [], []
    for home, own in ((sf.ops, params), (sf.reference, twins)):
        rate = {"lr": torch.tensor(0.1, device=device)} if tensor_lr and home is sf.ops else {}
        groups = [{"params": own[:4], **rate}, {"params": own[4:9], "weight_decay": 0.5}]
        optimisers.append(getattr(home, kind)(groups, masks[:9], **settings))
        optimisers[-1].add_param_group({"params": own[9:], "masks": masks[9:]})
        schedulers.append(torch.optim.lr_scheduler.OneCycleLR(optimisers[-1], [0.1, 0.2, 0.05], total_steps=8))
    for _ in range(5):
        give_gradients(params, twins)
        for stepper in (*optimisers, *schedulers):
            stepper.step()
        assert_close(params, twins)


def test_momentum_may_start_late():
    params, twins, *optimisers = pair("MaskedSGD", {"lr": 0.1, "dampening": 0.5})
    for momentum in (0, 0.9, 0.9, 0, 0.5):
        give_gradients(params, twins)
        for optimiser in optimisers:
            optimiser.param_groups[0]["momentum"] = momentum
            optimiser.step()
        assert_close(params, twins)


@EACH_KIND
def test_a_saved_state_resumes_exactly_in_any_memory_format(device, dtype, kind, settings):
    params, masks = make(device, dtype)
    first = getattr(sf.ops, kind)(params, masks, **settings)
    give_gradients(params)
    first.step()
    torch.save(first.state_dict(), file := io.BytesIO())
    file.seek(0)
    resumed = [param.clone(memory_format=torch.contiguous_format) for param in params]
    second, third = getattr(sf.ops, kind)(resumed, masks), copy.deepcopy(first)
    second.load_state_dict(torch.load(file, map_location="cpu"))
    copied = third.param_groups[0]["params"]
    give_gradients(params, resumed, copied)
    first.step(), second.step(), third.step()
    assert same_bits(params, resumed) and same_bits(params, copied)


def test_a_state_from_another_mask_or_optimiser_is_refused():
    param, mask = torch.ones(4), torch.tensor([True, False, True, False])
    param.grad = torch.ones(4)
    optimiser, sgd = MaskedAdam([("w", param)], [mask]), MaskedSGD([param], [mask], momentum=0.9)
    sgd.step()
    with pytest.raises(sf.InputError, match="'w' was saved under another mask"):
        optimiser.load_state_dict(MaskedAdam([param], [~mask], lr=5).state_dict())
    with pytest.raises(sf.InputError, match="a saved group has no betas"):
        optimiser.load_state_dict(sgd.state_dict())
    with pytest.raises(sf.InputError, match="'w' has no exp_avg"):
        optimiser.load_state_dict(optimiser.state_dict() | {"state": sgd.state_dict()["state"]})
    assert optimiser.param_groups[0]["lr"] == 1e-3


def test_state_follows_the_mask():
    param, mask = torch.randn(1000, 1000), torch.zeros(1000, 1000, dtype=torch.bool)
    mask[::100, ::100] = True
    (state,) = MaskedAdam([param], [mask]).state_dict()["state"].values()
    sizes = {name: value.numel() for name, value in state.items()}
    assert sizes == {"step": 1, "indices": 100, "exp_avg": 100, "exp_avg_sq": 100}


def test_moved_parameters_and_replaced_state_are_followed():
    params, twins, ours, twin = pair(*RULES[0])
    for step in range(4):
        give_gradients(params, twins)
        ours.step(), twin.step()
        assert_close(params, twins)
        if step == 0:
            params[3].data = params[3].contiguous()
        for optimiser, own in ((ours, params), (twin, twins)):
            if step == 1:
                optimiser.state[own[8]]["exp_avg"] = optimiser.state[own[8]]["exp_avg"] * 3
            if step == 2:
                optimiser.state.clear()


def test_a_grad_scaler_unscales_and_skips_overflows(device):
    model = nn.Linear(8, 4).to(device)
    twin, inputs = copy.deepcopy(model), torch.randn(16, 8, device=device)
    masks = {name: torch.rand_like(param) < 0.5 for name, param in model.named_parameters()}
    for own, home in ((model, sf.ops), (twin, sf.reference)):
        optimiser, scaler = home.MaskedSGD(own, masks, 0.1, 0.9, 0.5), torch.amp.GradScaler(device, init_scale=64)
        for step, factor in enumerate((torch.inf, 1, 1, 1)):
            optimiser.zero_grad()
            with torch.autocast(device, torch.bfloat16):
                scaler.scale(own(inputs).float().mean() * factor).backward()
            if step == 2:
                scaler.unscale_(optimiser)
            scaler.step(optimiser), scaler.update()
    assert_close(model.parameters(), twin.parameters())


def test_closures_run_and_autograd_notices_a_step():
    param = nn.Parameter(torch.ones(3))
    optimiser, stale = MaskedSGD([param], {param: torch.tensor([True, False, True])}, lr=0.25), (param * param).sum()

    def closure():
        (loss := param.square().sum()).backward()
        return loss

    with torch.no_grad():
        assert optimiser.step(closure) == 3
    assert param.tolist() == [0.5, 1, 0.5]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


FULL = torch.ones(3, 3, dtype=torch.bool)


@pytest.mark.parametrize(
    ("param", "mask", "cause"),
    [
        (torch.ones(3, 3), FULL.float(), "torch.bool"),
        (torch.ones(3, 3), FULL[0], r"\(3, 3\)"),
        (torch.ones(3, 3), FULL.to("meta"), "meta"),
        (torch.ones(3, 3), FULL.to_sparse(), "sparse"),
        (torch.ones(3, 3), None, "no mask"),
        (torch.ones(3, 3, device="meta"), FULL, "meta"),
        (torch.eye(3).to_sparse(), FULL, "sparse"),
        (torch.ones(3, 3, dtype=torch.complex64), FULL, "complex64"),
        (torch.ones(3).expand(3, 3), FULL, "expanded"),
    ],
)
def test_bad_tensors_are_named(param, mask, cause):
    with pytest.raises(sf.InputError, match=f"odd'.*{cause}"):
        MaskedAdam([("fine", torch.ones(3, 3)), ("odd", param)], [FULL, mask])
    optimiser = MaskedAdam([("fine", torch.ones(3, 3))], [FULL])
    with pytest.raises(sf.InputError, match=f"odd'.*{cause}"):
        optimiser.add_param_group({"params": [("odd", param)], "masks": [mask]})
    assert len(optimiser.param_groups) == 1


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda p: MaskedAdam([p], [FULL], lr=-1), "lr"),
        (lambda p: MaskedAdam([p], [FULL], lr=torch.ones(2)), "lr"),
        (lambda p: MaskedAdam([p], [FULL], betas=(0.9, 1)), "betas"),
        (lambda p: MaskedSGD([p], [FULL], nesterov=True), "nesterov"),
        (lambda p: MaskedSGD([p], [FULL, FULL]), "1 more masks"),
        (lambda p: MaskedSGD([p, p], [FULL, FULL]), "'1' is given twice"),
        (lambda p: MaskedSGD([p, p.t()], [FULL, FULL]), "'0' overlaps '1'"),
        (lambda p: MaskedSGD([], []), "no parameters"),
    ],
)
def test_bad_settings(build, cause):
    with pytest.raises(sf.InputError, match=cause):
        build(torch.ones(3, 3))


@pytest.mark.parametrize("spoil", ["gradient", "parameter", "state"])
def test_a_resized_tensor_stops_the_whole_step(spoil):
    params = [torch.ones(3, 3), torch.ones(3, 3)]
    optimiser = MaskedAdam([{"params": [param]} for param in params], [FULL, FULL])
    give_gradients(params)
    optimiser.step()
    if spoil == "state":
        optimiser.state[params[1]]["exp_avg"] = torch.ones(2, 3)
    else:
        (params[1].grad if spoil == "gradient" else params[1]).data = torch.ones(2, 3)
    before = cloned(params)
    with pytest.raises(sf.InputError, match="tensor '1'"):
        optimiser.step()
    assert same_bits(params, before)


def test_importing_ops_does_not_import_torch():
    subprocess.run([sys.executable, "-c", "import sys, srdw_fast.ops; assert 'torch' not in sys.modules"], check=True)
