from fractions import Fraction

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import cloned, misaligned, same_bits, with_specials

import srdw_fast as sf

DECIMALS = {torch.float32: 4, torch.float64: 9, torch.float16: 3, torch.bfloat16: 2}


def tensors_of(dtype, device):
    shapes = [(1,), (7,), (0,), (33, 5), (16385,), (40001,)]
    return [misaligned((torch.randn(shape) * 0.03).to(device, dtype), by) for by, shape in enumerate(shapes)]


@pytest.mark.parametrize(("count", "repeat"), [(1, False), (20000, False), (56559, False), (3, True), (2049, True)])
def test_equals_the_twin_and_reads_back(device, dtype, count, repeat):
    ours, bits, decimal = tensors_of(dtype, device), torch.randint(2, (count,), device=device), DECIMALS[dtype]
    twins = cloned(ours)
    sf.ops.embed_digits(ours, bits, decimal, repeat=repeat)
    sf.reference.embed_digits(twins, bits, decimal, repeat=repeat)
    assert same_bits(ours, twins)
    read = sf.ops.extract_digits(ours, 56559 if repeat else count, decimal)
    assert (read.dtype, read.device.type) == (torch.uint8, device)
    assert torch.equal(read, bits.repeat(56559 // count + 1)[: len(read)].byte())


@pytest.mark.parametrize("pair", [(2, 7), (0, 9), (8, 7), (3, 9)])
def test_reading_any_value_equals_the_twin(device, dtype, pair):
    tensors = [with_specials((5000,), dtype, device)]
    assert torch.equal(sf.ops.extract_digits(tensors, pair=pair), sf.reference.extract_digits(tensors, pair=pair))


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("decimal", [1, 2, 4, 6, 7, 8])
def test_every_16_bit_value_is_either_refused_or_holds_its_digit(device, half, decimal):
    values = torch.arange(2**15, dtype=torch.int16).view(half).to(device)
    expected, held = sf.reference.digits.with_digits(values, torch.tensor(7), decimal)
    with pytest.raises(sf.InputError, match=f"{int((~held).sum()):,} elements"):
        sf.ops.embed_digits(values, [1], decimal, repeat=True)
    accepted = values[held]
    sf.ops.embed_digits(accepted, [1], decimal, repeat=True)
    assert same_bits([accepted], [expected[held]])


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_many_16_bit_weights_equal_the_twin(device, half):
    ours = [misaligned((torch.randn(2**19 + 77) * 0.03).to(device, half))]
    twins = cloned(ours)
    sf.ops.embed_digits(ours, "0110100", 2, repeat=True)
    sf.reference.embed_digits(twins, "0110100", 2, repeat=True)
    assert same_bits(ours, twins)


@pytest.mark.parametrize("decimal", [1, 4, 7, 10, 11])
def test_reading_beside_each_digit_boundary_equals_the_twin(device, dtype, decimal):
    boundaries = (torch.logspace(0, 7, 3000, dtype=torch.float64).round() / 10**decimal).to(dtype)
    tensors = [torch.nextafter(boundaries, torch.tensor(towards, dtype=dtype)).to(device) for towards in (0, torch.inf)]
    tensors.append(boundaries.to(device))
    for pair in ((2, 7), (1, 0), (8, 9)):
        ours, twin = (home.extract_digits(tensors, None, decimal, pair=pair) for home in (sf.ops, sf.reference))
        assert torch.equal(ours, twin)


@pytest.mark.parametrize(("decimal", "pair"), [(1, (0, 5)), (4, (2, 7)), (10, (0, 5))])
def test_writing_where_float32_arithmetic_is_delicate_equals_the_twin(device, decimal, pair):
    """One such weight lies in each run of ordinary ones, so that no other sends the run down a slower path."""
    units = torch.cat([torch.arange(40), torch.logspace(2, 6.6, 40).round()]).double()
    boundaries = (units / 10**decimal).float()
    nearest = torch.tensor(pair, dtype=torch.float64) / 10**decimal
    ulps = torch.nextafter(nearest.float(), torch.tensor(1.0)) - nearest.float()
    ties = (nearest.float().double() + ulps * (torch.arange(1, 6)[:, None] - 0.5) - nearest).flatten().float()
    delicate = torch.cat([boundaries, ties.repeat(4)])
    neighbours = [torch.nextafter(delicate, torch.tensor(towards)) for towards in (-1.0, torch.inf)]
    delicate = torch.cat([delicate, *neighbours])
    ours = ((torch.randint(500, (len(delicate), 256)) + 0.1 + 0.8 * torch.rand(256)) / 10**decimal).float()
    ours[:, 77] = delicate
    ours, bits = [ours.to(device)], torch.randint(2, (1001,))
    twins = cloned(ours)
    sf.ops.embed_digits(ours, bits, decimal, repeat=True, pair=pair)
    sf.reference.embed_digits(twins, bits, decimal, repeat=True, pair=pair)
    assert same_bits(ours, twins)


@pytest.mark.parametrize("at", [0, 2500, 5000, 7500, 9990, 10002])
def test_an_unfit_weight_is_found_in_any_part_of_a_tile(device, dtype, at):
    tensor = torch.full((10003,), 0.01, dtype=dtype, device=device)
    tensor[at] = -torch.inf
    with pytest.raises(sf.InputError, match=f"element {at} of"):
        sf.ops.embed_digits(tensor, "01", 2, repeat=True)


@given(st.floats(-50, 50, width=32), st.integers(0, 1), st.integers(1, 4))
def test_only_that_digit_changes(value, bit, decimal):
    tensor = torch.tensor([value])
    sf.ops.embed_digits(tensor, [bit], decimal)
    before, after = (int(abs(Fraction(number)) * 10**decimal) for number in (value, tensor.item()))
    assert after == before // 10 * 10 + (2, 7)[bit]
    assert tensor.signbit() == torch.tensor(value).signbit()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, 1e5])
def test_refusal_names_the_element_and_changes_nothing(device, bad):
    tensors = {"first": torch.randn(20000, device=device), "second": torch.randn(10, device=device)}
    tensors["second"][4] = bad
    before = cloned(tensors)
    with pytest.raises(sf.InputError, match="element 4 of float32 tensor 'second'"):
        sf.ops.embed_digits(tensors, "01", repeat=True)
    assert same_bits(tensors, before)


def test_a_modules_buffers_and_integers_take_no_bits():
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 2))
    buffers = cloned(list(model.buffers()))
    sf.ops.embed_digits(model, "1", repeat=True)
    assert same_bits(list(model.buffers()), buffers)
    assert sf.ops.extract_digits(model).tolist() == [1] * 14


@pytest.mark.parametrize(
    ("bits", "settings", "cause"),
    [
        ([0, 2], {}, "0 or 1"),
        ("01x", {}, "0 or 1"),
        ([0.5], {}, "0 or 1"),
        ([1] * 5, {}, "do not fit"),
        ([], {"repeat": True}, "at least one"),
        ([1], {"decimal": 0}, "decimal"),
        ([1], {"pair": (3, 3)}, "pair"),
    ],
)
def test_bad_arguments(bits, settings, cause):
    with pytest.raises(sf.InputError, match=cause):
        sf.ops.embed_digits(torch.ones(4), bits, **settings)
