"""Computed tables are told from trained weights by content, and keep every bit."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import srdw_fast as sf
from srdw_fast.marks.bearers.choosing import find_bearers

KEY = sf.Key(bytes(range(32)))


def steps(count):
    return torch.arange(float(count))


def angles(positions, width):
    return steps(positions)[:, None] * 10000 ** (-steps(width) / width)


def sincos_2d(side, width):
    waves = torch.cat([angles(side, width // 4).sin(), angles(side, width // 4).cos()], 1)
    grid = torch.cat([waves.repeat(side, 1), waves.repeat_interleave(side, 0)], 1)
    return torch.cat([torch.zeros(1, width), grid])[None]


def anchors():
    centres = torch.cartesian_prod(*[steps(40) * 8] * 2)[:, None]
    halves = torch.tensor([[s * r, s / r] for s in (16, 20.16, 25.4) for r in (0.707, 1, 1.414)])
    return torch.cat([centres - halves, centres + halves], 2).reshape(-1, 4)


def tables():
    turns = steps(129)[:, None] * steps(256) * 2 * math.pi / 256
    fourier, time = torch.cat([turns.cos(), -turns.sin()]), steps(251) - 125
    scaled = time / torch.logspace(0.5, 1.7, 48)[:, None]
    low, distance = torch.linspace(0.005, 0.4, 80)[:, None], steps(96)[:, None] - steps(96)
    offsets = torch.cartesian_prod(steps(47) - 23, steps(47) - 23).reshape(1, 47, 47, 2) / 23 * 8
    band = (low + 0.05) * torch.sinc(2 * (low + 0.05) * time) - low * torch.sinc(2 * low * time)
    return {
        "fourier": fourier[:, None],
        "windowed": fourier * torch.hann_window(256),
        "dft pairs": torch.stack([turns.cos(), turns.sin()], 2),
        "dct": (math.pi / 128 * (steps(128) + 0.5) * steps(40)[:, None]).cos() / 8,
        "morlet": (5 * scaled).cos() * (-(scaled**2) / 2).exp(),
        "sinc": band * torch.hamming_window(251),
        "rotary": angles(2048, 32).repeat(1, 2).cos()[None, None],
        "rotary pairs": torch.stack([angles(512, 32).cos(), angles(512, 32).sin()], 2),
        "positions": torch.stack([angles(200, 64).sin(), angles(200, 64).cos()], 2).reshape(200, 1, 128),
        "sincos 14": sincos_2d(14, 192),
        "sincos 7": sincos_2d(7, 128),
        "alibi": 2 ** (-steps(12) * 2 / 3)[:, None, None] * distance,
        "anchors": anchors(),
        "grid": torch.stack(torch.meshgrid(*[torch.linspace(-1, 1, 100)] * 2, indexing="ij"), 2),
        "offsets": offsets.sign() * (offsets.abs() + 1).log2() / 3,
        "toeplitz": torch.randn(191, generator=torch.Generator().manual_seed(0))[distance.long() + 95],
        "schedule": torch.linspace(1e-4, 0.02, 5000).neg().add(1).cumprod(0).logit(1e-30),
        "gelu": torch.nn.functional.gelu(torch.linspace(-4, 4, 8192)),
        "hadamard": torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(64)] for i in range(64)]) / 8,
    }


TABLES = tables()


def is_host(tensor):
    return bool(find_bearers(sf.Weights.of({"tensor": tensor.contiguous()}).read()))


@pytest.mark.parametrize("name", TABLES)
def test_a_table_is_no_host_in_any_dtype_or_orientation(name):
    table = TABLES[name]
    views = {"as it is": table, "turned": table.permute(*reversed(range(table.ndim))), "flat": table.flatten()}
    views["turned and flat"] = views["turned"].flatten()
    dtypes = torch.float32, torch.bfloat16, torch.float16, torch.float64
    assert [(how, dtype) for how, view in views.items() for dtype in dtypes if is_host(view.to(dtype))] == []


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 2**31), st.integers(1, 64), st.sampled_from([0, 0.5, 0.9]), st.sampled_from([4, 64, 1024]))
def test_random_weights_stay_hosts_at_any_rank_and_sparsity(seed, rank, pruned, rows):
    generator = torch.Generator().manual_seed(seed)
    weight = torch.randn(rows, rank, generator=generator) @ torch.randn(rank, 16384 // rows, generator=generator)
    assert is_host(weight * (weight.abs() >= weight.abs().quantile(pruned)))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("side", [128, 512])
def test_huge_tables_neither_change_nor_weaken_the_marks(side):
    generator = torch.Generator().manual_seed(1)
    weights = {f"layers.{n}.weight": torch.randn(side, side, generator=generator) * 0.03 for n in range(4)}
    huge = {f"cache.{n}": (angles(8 * side, side) + n).cos() for n in range(4)} | {"a": angles(side, side).sin()}
    model = {name: tensor.clone() for name, tensor in (weights | huge).items()}
    sf.protect(model, KEY, "Acme")
    assert all(torch.equal(model[name], table) for name, table in huge.items())
    assert sf.verify(model, KEY).intact
    for kept in (model, weights):
        assert sf.verify({name: model[name] * (1 + 2e-7) for name in kept}, KEY).message == "Acme"
    if side == 512:
        noisy = {name: t + 0.05 * t.std() * torch.randn(t.shape, generator=generator) for name, t in model.items()}
        assert sf.verify(noisy, KEY).message == "Acme"
