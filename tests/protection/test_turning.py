"""By the key alone, a leak whose matrices an export has transposed."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from samples import lenet

import srdw_fast as sf
from srdw_fast.ops.tensors.transfers import to_matrix
from srdw_fast.protection.turning import turned_back

KEY = sf.Key(bytes(range(32)))
LINEAR = {"embedding": (5000, 256), "0.up": (768, 512), "0.down": (512, 768), "1.up": (768, 512), "1.out": (512, 512)}
CONVOLUTIONS = {"0": (256, 192, 3, 3), "1": (768, 512, 1, 1), "2": (256, 192, 3, 3)}


def weights(shapes):
    generator = torch.Generator().manual_seed(0)
    return {f"{name}.weight": torch.randn(shape, generator=generator) / 20 for name, shape in shapes.items()}


def exported(model):
    return {name: t if name == "embedding.weight" or t.dim() != 2 else t.t().contiguous() for name, t in model.items()}


def permuted(*axes):
    return lambda model: {name: tensor.permute(axes).contiguous() for name, tensor in model.items()}


def int8(model):
    scales = {name: tensor.abs().amax(1, keepdim=True) / 127 for name, tensor in model.items()}
    codes = {name: (tensor / scales[name]).round().to(torch.int8) for name, tensor in model.items()}
    return codes | {f"{name}_scale": scale for name, scale in scales.items()}


@pytest.mark.parametrize(
    ("shapes", "export"),
    [
        (LINEAR, exported),
        (LINEAR, lambda model: {name: tensor.bfloat16() for name, tensor in exported(model).items()}),
        (LINEAR, lambda model: int8(exported(model))),
        (CONVOLUTIONS, permuted(2, 3, 1, 0)),
        (CONVOLUTIONS, permuted(0, 2, 3, 1)),
        ({"experts": (8, 384, 512)}, permuted(0, 2, 1)),
    ],
    ids=["linear", "bfloat16", "int8", "keras", "channels last", "experts"],
)
def test_the_fingerprint_is_found_and_a_control_stays_unmarked(shapes, export):
    sf.protect(model := weights(shapes), KEY, "Acme", max_change=0.2)
    report = sf.verify(export(model), KEY)
    assert (report.verdict, report.message) == ("changed", "Acme")
    assert report.evidence[0].detail.endswith(", transposed")
    control = sf.verify(export(weights(shapes)), KEY)
    assert control.verdict == "unmarked" and control.log10_p > -3


def test_a_file_is_traced(tmp_path):
    sf.protect(model := weights(LINEAR), KEY, "Acme", max_change=0.2)
    save_file(exported(model), path := tmp_path / "leak.safetensors")
    assert [one.name for one in sf.trace(path, KEY, ["Zeta", "Acme"]).licensees] == ["Acme"]


def test_a_payload_is_read():
    sf.protect(model := weights(LINEAR), KEY, "Acme", max_change=0.2, payload=b"terms")
    assert sf.read_payload(exported(model), KEY) == b"terms"


def test_the_digits_of_a_small_model_are_found():
    torch.manual_seed(0)
    sf.protect(model := lenet(), KEY, "Acme")
    assert sf.verify(exported(model.state_dict()), KEY).message == "Acme"


def test_the_scale_pattern_of_a_quantised_original_is_found():
    groups = {name: tensor.view(len(tensor), -1, 32) for name, tensor in weights(LINEAR).items()}
    steps = {name: tensor.abs().amax(2, keepdim=True) / 7 for name, tensor in groups.items()}
    model = {name: ((groups[name] / step).round() * step).flatten(1) for name, step in steps.items()}
    assert "scale pattern" in sf.protect(model, KEY, "Acme", max_change=0.3).open(KEY).marks
    report = sf.verify(exported(model), KEY)
    (found,) = (one for one in report.evidence if one.mark == "scale pattern")
    assert found.log10_p < -30 and found.detail.endswith(", transposed")


def test_matrices_that_an_exporter_has_numbered_are_never_cleared():
    numbered = {f"onnx::MatMul_{at}": tensor for at, tensor in enumerate(exported(weights(LINEAR)).values())}
    assert sf.verify(numbered, KEY).verdict == "inconclusive"


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.integers(64, 150), st.integers(64, 150), st.integers(0, 3))
def test_a_view_holds_the_weights_as_torch_lays_them_out(height, width, kind):
    shape, axes = [
        ((height, width), (1, 0)),
        ((3, height, width), (0, 2, 1)),
        ((height, width, 3, 3), (2, 3, 1, 0)),
        ((height, width, 3, 3), (0, 2, 3, 1)),
    ][kind]
    tensor = torch.randn(shape).half()
    (entry,) = turned_back(sf.Weights(tensor.permute(axes).contiguous()).read())
    wanted, picked = tensor.float().numpy().reshape(entry.matrix), np.array([0, entry.matrix[0] - 1])
    assert entry.shape == shape and np.array_equal(to_matrix(entry), wanted)
    assert np.array_equal(to_matrix(entry, picked), wanted[picked])
    assert np.array_equal(entry.view.at(np.arange(0, wanted.size, 97)), wanted.ravel()[::97])


def test_a_stack_of_very_large_matrices_is_turned_one_matrix_at_a_time():
    stack = torch.zeros(2, 4000, 4200, dtype=torch.bfloat16)
    stack[0, :, -1], stack[1, :, 0] = wanted = torch.randn(2, 4000).bfloat16()
    (entry,) = turned_back(sf.Weights(stack).read())
    assert entry.matrix == (8400, 4000) and np.array_equal(to_matrix(entry, slice(4199, 4201)), wanted.float())
    (again,) = turned_back([entry])  # a view as the source, as a quantised stack is
    assert np.array_equal(to_matrix(again, np.array([4007, 7])), stack[[1, 0], 7].float())


def test_a_huge_embedding_does_not_outweigh_the_layers():
    model = {"embedding": torch.empty(40_000, 256)} | {str(n): torch.empty(1024, 768) for n in range(3)}
    assert [entry.shape for entry in turned_back(sf.Weights(model).read())] == [(40_000, 256), *[(768, 1024)] * 3]
    assert turned_back(sf.Weights({"embedding": model["embedding"], "head": torch.empty(64, 256)}).read()) is None
