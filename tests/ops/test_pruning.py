import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import cloned, misaligned, same_bits, with_specials
from torch import nn

import srdw_fast as sf
from srdw_fast.ops import pruning
from srdw_fast.ops.tensors.entry import Entry

DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64]
SCOPES = pytest.mark.parametrize("scope", ["global", "tensor"])
KINDS = {
    "normal": torch.randn,
    "few values": lambda count: torch.randint(-3, 4, (count,)) / 8,
    "constant": lambda count: torch.full((count,), -0.25),
    "mostly zero": lambda count: torch.randn(count) * (torch.rand(count) < 0.3),
    "neighbours": lambda count: 1 + torch.randint(9, (count,)).double() * 2**-23,
    "sorted": lambda count: torch.linspace(1, 0, count),
    "any exponent": lambda count: 2 ** (torch.rand(count).double() * 300 - 160),
}


def assert_equals_twin(tensors, amount, scope):
    twins, unmasked = cloned(tensors), cloned(tensors)
    masks = sf.ops.prune(tensors, amount, scope, return_masks=True)
    assert same_bits(masks, sf.reference.prune(twins, amount, scope, return_masks=True))
    assert sf.ops.prune(unmasked, amount, scope) is None
    assert same_bits(tensors, twins) and same_bits(unmasked, twins)
    return masks


@SCOPES
@pytest.mark.parametrize("kind", KINDS)
def test_equals_the_twin(device, dtype, kind, scope):
    tensors = [misaligned(KINDS[kind](count).to(device, dtype), by) for by, count in enumerate([1, 0, 700, 40001])]
    assert_equals_twin(tensors, 0.437, scope)


@SCOPES
@pytest.mark.parametrize("amount", [0, 1e-4, 0.01, 0.997, 0.9995, 1.0])
def test_mixed_dtypes_and_special_values_compete_by_value(device, amount, scope):
    for dtypes in (DTYPES[:2], DTYPES[:3], DTYPES):
        masks = assert_equals_twin([with_specials((3000,), dtype, device) for dtype in dtypes], amount, scope)
        expected = round(amount * 3000 * len(dtypes)) if scope == "global" else round(amount * 3000) * len(dtypes)
        assert sum(int((~mask).sum()) for mask in masks.values()) == expected


@given(
    st.lists(st.tuples(st.integers(0, 6000), st.sampled_from(DTYPES), st.sampled_from(list(KINDS))), max_size=4),
    st.floats(0, 1),
    st.sampled_from(["global", "tensor"]),
)
def test_any_tensors(device, recipes, amount, scope):
    assert_equals_twin([KINDS[kind](count).to(device, dtype) for count, dtype, kind in recipes], amount, scope)


@SCOPES
@pytest.mark.parametrize("kind", ["normal", "few values", "constant"])
@pytest.mark.parametrize("amount", [0.1, 0.45, 0.83])
def test_ties_follow_logical_order_in_any_layout(device, kind, amount, scope):
    def drawn(*shape):
        return KINDS[kind](torch.Size(shape).numel()).view(shape).to(device, torch.float64)

    tensors = [drawn(90, 300).t(), drawn(40, 30, 5, 5).to(memory_format=torch.channels_last), drawn(9, 8, 7)[:, ::2]]
    in_place = sf.Weights.in_place(tensors, ("turn",))
    assert [entry.turn for entry in in_place.entries] == [(300, 90), (30, 25), (0, 0)]
    staged = cloned(tensors)
    masks = sf.ops.prune(sf.Weights(staged), amount, scope, return_masks=True)
    assert same_bits(masks, assert_equals_twin(tensors, amount, scope)) and same_bits(staged, tensors)


@pytest.mark.parametrize("kind", ["normal", "few values"])
def test_a_bracket_that_misses_costs_no_exactness(device, monkeypatch, kind):
    monkeypatch.setattr(pruning, "MARGIN", 0.0)
    for amount in torch.linspace(0.1, 0.9, 9).tolist():
        assert_equals_twin([KINDS[kind](20000).to(device)], amount, "global")


def test_large_and_many_small_tensors_each_on_their_own(device):
    counts = [2**20 + 3, *range(1, 2000, 70)]
    assert_equals_twin([torch.randn(count).to(device, torch.bfloat16) for count in counts], 0.8, "tensor")


def test_ties_go_by_index_and_nan_goes_last(device):
    tensors = [torch.tensor(values, device=device) for values in ([-torch.nan, 1, -1], [torch.inf, 1, torch.nan, -0.0])]
    order = [6, 1, 2, 4, 3, 0, 5]
    for count in range(8):
        masks = sf.ops.prune(cloned(tensors), count / 7, return_masks=True)
        assert (~torch.cat(list(masks.values()))).nonzero().flatten().tolist() == sorted(order[:count])


@pytest.mark.parametrize(("count", "pruned"), [(1, 0), (3, 2), (5, 2), (7, 4)])
def test_halves_round_as_in_python(device, count, pruned):
    sf.ops.prune(tensor := torch.ones(count, device=device), 0.5)
    assert int((tensor == 0).sum()) == pruned


def test_a_module_keeps_its_buffers_and_ties_and_its_masks_fit_an_optimiser(device):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Linear(5, 5), nn.Linear(5, 5))
    model[3].weight = model[2].weight
    model.to(device, memory_format=torch.channels_last)
    twin, buffers = cloned(dict(model.named_parameters())), cloned(list(model.buffers()))
    masks = sf.ops.prune(model, 0.6, return_masks=True)
    sf.reference.prune(twin, 0.6)
    assert same_bits(dict(model.named_parameters()), twin) and same_bits(list(model.buffers()), buffers)
    assert masks["3.weight"] is masks["2.weight"]
    for param in model.parameters():
        param.grad = torch.ones_like(param)
    sf.ops.MaskedAdam(model, masks).step()
    assert all(torch.equal(param != 0, masks[name]) for name, param in model.named_parameters())


@SCOPES
def test_the_workspace_is_under_one_percent(scope):
    entries = sf.Weights([torch.empty(count, dtype=torch.bfloat16) for count in [2**22, *[20000] * 300]]).entries
    (launch,) = pruning._launches(entries, scope)
    assert launch._workspace_bytes < 0.01 * sum(entry.nbytes for entry in entries)


@pytest.mark.parametrize(
    "settings",
    [{"amount": -0.1}, {"amount": 2}, {"amount": torch.nan}, {"amount": "1"}, {"scope": "row", "amount": 1.0}],
)
def test_bad_arguments(settings):
    with pytest.raises(sf.InputError, match=next(iter(settings))):
        sf.ops.prune(tensor := torch.ones(4), **settings)
    assert tensor.all()


def test_global_pruning_names_a_tensor_on_another_device():
    (near,) = sf.Weights({"near": torch.ones(4)}).entries
    far = Entry(["far"], "float32", (4,), 4, 4, device=1, address=0, memory=None)
    with pytest.raises(sf.InputError, match="'far' is on cuda:1 and 'near' on the CPU"):
        sf.ops.prune(sf.Weights.of_entries([near, far], writable=True), 0.5)
    assert near.memory.all()


@pytest.mark.parametrize("prepare", [list, sf.Weights])
def test_slices_and_transposes_are_pruned_where_they_lie(device, dtype, prepare, monkeypatch):
    fused = torch.randint(-9, 10, (40, 1600), device=device).to(dtype)
    before, strided = fused.clone(), [fused[:, :700], fused[3:30:2, 700:1500], fused[:9, :50].clone().t()]
    plain = [tensor.contiguous() for tensor in strided]
    expected, weights = sf.ops.prune(plain, 0.4, return_masks=True), prepare(strided)
    copy = torch.Tensor.copy_

    def bytes_only(target, *arguments, **options):
        assert target.dtype == torch.uint8, "only the kernel's table may be copied"
        return copy(target, *arguments, **options)

    monkeypatch.setattr(torch.Tensor, "copy_", bytes_only)
    masks = sf.ops.prune(weights, 0.4, return_masks=True)
    assert all(map(torch.equal, [*strided, *masks.values()], [*plain, *expected.values()]))
    assert torch.equal(fused[:, 1500:], before[:, 1500:])
