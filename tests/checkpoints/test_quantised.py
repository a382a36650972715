"""The samples are what the real tools wrote: see bench/quantised/samples.py."""

import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch import nn

import srdw_fast as sf
from srdw_fast.checkpoints import Checkpoint
from srdw_fast.checkpoints.quantised import find_views, numbers
from srdw_fast.forensics.examining import parts_of
from srdw_fast.ops.tensors.transfers import ALL
from srdw_fast.protection.dequantising import arrangements, dequantised

SAMPLES = Path(__file__).parent / "quantised_samples"
PACKED, EXPECTED = load_file(SAMPLES / "packed.safetensors"), load_file(SAMPLES / "expected.safetensors")
TOOLS = sorted({name.partition(".")[0] for name in PACKED})
KEY = sf.Key(bytes(range(32)))
NAMES = [f"Licensee {number}" for number in range(20)]


def views_in(model):
    return {view.name: view for view in find_views(parts_of(model)[""].read())}


def written_by(tool):
    return {name: tensor.clone() for name, tensor in PACKED.items() if name.startswith(f"{tool}.")}


def test_each_sample_reads_as_its_own_library_reads_it(device):
    views = {}
    for name in ("packed.safetensors", "torchao.pt", "types.gguf"):
        views |= views_in(SAMPLES / name)
    assert views.keys() == EXPECTED.keys()
    for name, view in views.items():
        rounded = name.startswith(("awq", "compressed-nvfp4"))  # these libraries give 16-bit results
        found, expected = view.values(ALL, ALL).ravel()[::29], EXPECTED[name].numpy()
        np.testing.assert_allclose(found, expected, rtol=2**-7 if rounded else 1e-6, atol=1e-7, err_msg=name)


def test_a_type_without_a_kernel_asks_for_the_gguf_package(monkeypatch):
    monkeypatch.setattr("srdw_fast.checkpoints.quantised.gguf.find_spec", lambda name: None)
    assert len(views_in(SAMPLES / "types.gguf")) == 12
    assert any("IQ3_S needs the optional package gguf" in note for note in sf.verify(SAMPLES / "types.gguf", KEY).notes)


def test_scales_multiply_just_their_groups(tmp_path):
    (tmp_path / "types.gguf").write_bytes((SAMPLES / "types.gguf").read_bytes())
    views = find_views(Checkpoint(tmp_path / "types.gguf", writable=True).parts[""].read())
    views += views_in({name: tensor.clone() for name, tensor in PACKED.items()}).values()
    scaled = [view for view in views if view.scales]
    assert len(scaled) >= 30
    for view in scaled:
        before, shape = view.values(ALL, ALL), view.scales[0].patterns.shape
        flipped = np.random.default_rng(0).integers(2, size=shape).astype(bool)
        for scale in view.scales:
            scale.patterns[flipped] ^= 1 << 8 * scale.patterns.itemsize - 1
        signs = np.where(flipped.ravel()[view.groups(np.arange(len(before)))], -1, 1).repeat(view.run, 1)
        assert np.array_equal(view.values(ALL, ALL), before * signs[:, : before.shape[1]]), view.name


def test_gptq_zero_points_may_be_stored_as_they_are():
    tensors = written_by("gptq-4-ordered")
    tensors["gptq-4-ordered.qzeros"].view(torch.uint8).add_(0x11)
    (first,), (second,) = (views_in(own).values() for own in (written_by("gptq-4-ordered"), tensors))
    assert np.array_equal(first.values(ALL, ALL), second.values(ALL, ALL))


def test_stacked_experts_are_transposed_as_transformers_loads_them():
    tensors = written_by("mxfp4")
    flat = views_in(tensors)["mxfp4.weight"].values(ALL, ALL)
    (view,) = views_in({name: tensor.unflatten(0, (4, 8)) for name, tensor in tensors.items()}).values()
    assert view.shape == (4, 256, 8)
    assert np.array_equal(view.values(ALL, ALL).reshape(view.shape), flat.reshape(4, 8, 256).swapaxes(1, 2))


def test_torchaos_four_bit_pairs():
    codes, step, bias = torch.randint(-8, 8, (8, 64), dtype=torch.int8), torch.rand(2, 8), torch.randn(2, 8)
    pairs = codes[:, ::2] & 15 | codes[:, 1::2] << 4
    views = views_in({"a._weight_qdata": pairs, "a._weight_scale": step, "a._weight_zero_point": bias})
    expected = codes * step.T.repeat_interleave(32, 1) + bias.T.repeat_interleave(32, 1)
    assert np.array_equal(views["a.weight"].values(ALL, ALL), expected)


@pytest.mark.parametrize("dtype", [name for name in numbers.BYTE_VALUES if "float" in name])
def test_narrow_floats_have_torchs_values(dtype):
    expected = torch.arange(256, dtype=torch.uint8).view(getattr(torch, dtype)).float().numpy()
    assert np.array_equal(numbers.BYTE_VALUES[dtype][np.isfinite(expected)], expected[np.isfinite(expected)])


@settings(max_examples=100)
@given(st.sampled_from(TOOLS), st.data())
def test_tensors_that_do_not_fit_together_are_left_unread_or_read_whole(tool, data):
    tensors = written_by(tool)
    for name in data.draw(st.lists(st.sampled_from(sorted(tensors)), min_size=1, max_size=2, unique=True)):
        old = tensors.pop(name)
        shapes = st.lists(st.sampled_from([0, 1, 2, 3, 4, 8, 32, 256]), max_size=3).filter(lambda s: np.prod(s) < 1e5)
        shape = data.draw(st.one_of(st.just(old.shape), st.just(old.shape[::-1]), shapes))
        kinds = [old.dtype, old.dtype, torch.uint8, torch.int32, torch.float16, torch.complex128, None]
        if dtype := data.draw(st.sampled_from(kinds)):
            noise = torch.randint(256, (int(np.prod(shape)) * dtype.itemsize + 16,), dtype=torch.uint8)
            tensors[name] = noise.view(dtype)[: int(np.prod(shape))].view(tuple(shape))
    for view in views_in(tensors).values():
        assert view.values(ALL, ALL).shape == view.entry().matrix


def int8(tensors, turn=False):
    found = {}
    for name, weight in tensors.items():
        weight = weight.T.contiguous() if turn else weight
        scale = weight.abs().amax(1, keepdim=True) / 127
        found |= {name: (weight / scale).round().to(torch.int8), f"{name}_scale": scale}
    return found


@pytest.fixture(scope="module")
def models():
    torch.manual_seed(0)
    sides = {"attn.c_attn": (256, 768), "mlp.c_fc": (256, 1024), "mlp.c_proj": (1024, 256)}
    original = {f"h.{n}.{name}.weight": torch.randn(shape) / 30 for n in range(2) for name, shape in sides.items()}
    marked = {name: tensor.clone() for name, tensor in original.items()}
    return original, marked, sf.protect(marked, KEY, NAMES[7])


@pytest.mark.parametrize("turn", [False, True], ids=["linear", "Conv1D"])
def test_a_packed_leak_is_traced_by_the_key_alone_and_its_control_is_unmarked(models, tmp_path, turn):
    original, marked, _ = models
    save_file(int8(marked, turn), tmp_path / "leak.safetensors")
    for leak in (tmp_path / "leak.safetensors", int8(marked, turn)):
        found = sf.trace(leak, KEY, NAMES)
        assert [one.name for one in found.licensees] == [NAMES[7]] and found.report.verdict == "changed"
    assert sf.verify(int8(original, turn), KEY).verdict == "unmarked"


def test_each_arrangement_counts_as_a_try(models):
    marked = models[1]
    assert len(arrangements(dequantised(sf.Weights(marked)))) == 1
    assert len(arrangements(sf.Weights(int8(marked)).read())) == 3
    report = sf.verify(int8(marked), KEY)
    floats = sf.verify({name: torch.from_numpy(v.values(ALL, ALL)) for name, v in views_in(int8(marked)).items()}, KEY)
    assert report.log10_p == pytest.approx(floats.log10_p + np.log10(4 / 2))  # each is also tried transposed


def test_a_receipt_and_the_original_find_packed_matrices_in_any_order(models):
    original, marked, receipt = models
    leak = int8({f"{9 - at}.weight": tensor for at, tensor in enumerate(marked.values())}, turn=True)
    assert not sf.verify(leak, KEY).owned
    for report in (sf.verify(leak, KEY, receipt), sf.verify(leak, KEY, original=original)):
        assert report.message == NAMES[7] and {match.tensor for match in report.matches} <= leak.keys()


def test_a_packed_model_that_was_marked_as_it_lies_is_still_intact(models):
    tensors = int8(models[0]) | {"embedding": torch.randn(1024, 1024) / 30}
    sf.protect(tensors, KEY, "Acme", exclude=["h.*"])
    assert sf.verify(tensors, KEY).intact
    tensors["embedding"] = tensors["embedding"].half()
    assert sf.verify(tensors, KEY).message == "Acme"


@pytest.mark.parametrize("per_channel", [False, True])
def test_torchs_own_quantised_layers_are_read_loaded_and_saved(models, tmp_path, per_channel):
    network = nn.Sequential(*(nn.Linear(*weight.shape[::-1]) for weight in models[1].values()))
    network.load_state_dict({f"{at}.weight": weight for at, weight in enumerate(models[1].values())}, strict=False)
    with warnings.catch_warnings(action="ignore"):
        kinds = torch.ao.quantization
        config = kinds.per_channel_dynamic_qconfig if per_channel else kinds.default_dynamic_qconfig
        small = kinds.quantize_dynamic(network, {nn.Linear: config})
        torch.save(small.state_dict(), tmp_path / "small.pt")
        expected = small[0].weight().dequantize()
    for leak in (small, tmp_path / "small.pt"):
        np.testing.assert_allclose(views_in(leak)["0.weight"].values(ALL, ALL), expected, atol=1e-7)
        assert sf.verify(leak, KEY).message == NAMES[7]


def test_a_layout_that_is_not_known_is_inconclusive(models):
    leak = {name.replace("_scale", "_step"): tensor for name, tensor in int8(models[1]).items()}
    assert sf.verify(leak, KEY).verdict == "inconclusive"


@pytest.mark.parametrize(("name", "start"), [("a.tflite", b"\x1c\0\0\0TFL3"), ("a.keras", b"PK\x03\x04")])
def test_a_format_that_cannot_be_read_is_named_and_inconclusive(tmp_path, name, start):
    (tmp_path / name).write_bytes(start + bytes(9000))
    for suspect in (tmp_path / name, tmp_path):
        for report in (sf.verify(suspect, KEY), sf.trace(suspect, KEY, NAMES).report):
            assert report.verdict == "inconclusive" and name in report.notes[0]
    with pytest.raises(sf.InputError, match="cannot be read"):
        sf.verify({"w": torch.randn(9)}, KEY, original=tmp_path / name)
