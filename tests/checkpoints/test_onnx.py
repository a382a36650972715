import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from onnxruntime import quantization

import srdw_fast as sf
from srdw_fast.checkpoints import Checkpoint
from srdw_fast.protection.dequantising import dequantised


def export(tensors, path, **settings):
    """As torch exports linear layers: transposed, under new names."""
    weights = [numpy_helper.from_array(t.numpy().T, f"onnx::MatMul_{9 - n}") for n, t in enumerate(tensors.values())]
    nodes = [helper.make_node("MatMul", [f"x{n}", weight.name], [f"x{n + 1}"]) for n, weight in enumerate(weights)]
    ends = ([helper.make_tensor_value_info(f"x{n}", onnx.TensorProto.FLOAT, [1, 1024])] for n in (0, len(nodes)))
    graph = helper.make_graph(nodes, "chain", *ends, weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10), path, **settings)


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.batches = iter([{"x0": np.ones((1, 1024), np.float32)}])

    def get_next(self):
        return next(self.batches, None)


QUANTISERS = {
    "float": None,
    "dynamic": lambda *paths: quantization.quantize_dynamic(*paths, weight_type=quantization.QuantType.QUInt8),
    "per channel": lambda *paths: quantization.quantize_dynamic(*paths, per_channel=True),
    "qdq": lambda *paths: quantization.quantize_static(*paths, Calibration(), per_channel=True),
    "qoperator": lambda *paths: quantization.quantize_static(*paths, Calibration(), quantization.QuantFormat.QOperator),
}


@pytest.mark.parametrize("quantiser", QUANTISERS)
def test_an_export_is_read_and_recognised(tmp_path, key, quantiser):
    model = {f"layer{n}": torch.randn(1024, 1024) * (0.02 + 0.02 * torch.rand(1024, 1)) for n in range(3)}
    receipt, path = sf.protect(model, key, "Acme"), tmp_path / "model.onnx"
    export(model, path, save_as_external_data=quantiser == "float", location="model.onnx.data")
    if QUANTISERS[quantiser]:
        QUANTISERS[quantiser](path, path)
    read = next(
        tensor for name, tensor in Checkpoint(path).tensors().items() if "MatMul_9" in name and tensor.dim() == 2
    )
    assert torch.allclose(read.t(), model["layer0"], atol=1.5e-3)
    assert sf.verify_checkpoint(path, key).owned
    assert sf.verify_checkpoint(path, sf.Key(bytes(32))).verdict == "inconclusive"
    for suspect in (path, tmp_path):
        report = sf.verify_checkpoint(suspect, key, receipt)
        assert (report.verdict, report.message, report.coverage) == ("changed", "Acme", 1)
    with pytest.raises(sf.InputError, match="only read"):
        sf.protect_checkpoint(path, key, "Acme", tmp_path / "out.onnx")


def test_damaged_files_and_external_data_in_other_folders_are_refused(tmp_path, key):
    (tmp_path / "inner").mkdir()
    export({"w": torch.randn(1024, 1024)}, tmp_path / "model.onnx", save_as_external_data=True, location="data")
    model, path = onnx.load(tmp_path / "model.onnx", load_external_data=False), tmp_path / "inner" / "model.onnx"
    for location in ("../data", str(tmp_path / "data"), "absent"):
        model.graph.initializer[0].external_data[0].value = location
        path.write_bytes(model.SerializeToString())
        with pytest.raises(sf.InputError, match="not a readable ONNX"):
            sf.verify_checkpoint(path, key)
    path.write_bytes(model.SerializeToString()[:-20])
    with pytest.raises(sf.InputError, match="not a readable ONNX"):
        sf.verify_checkpoint(path, key)


def write_node(path, node, **arrays):
    graph = helper.make_graph([node], "one", [], [], [numpy_helper.from_array(a, name) for name, a in arrays.items()])
    onnx.save(helper.make_model(graph), path)
    return path


@pytest.mark.parametrize("transposed", [0, 1])
def test_qgemm_scales_each_output_channel(tmp_path, transposed):
    node = helper.make_node("QGemm", ["x", "xs", "xz", "b", "s", "z"], ["y"], domain="com.microsoft", transB=transposed)
    scale = np.float32([1, 2, 3])
    path = write_node(tmp_path / "m.onnx", node, b=np.ones((3, 3), np.int8), s=scale, z=np.zeros(3, np.int8))
    read = Checkpoint(path).tensors()["b"].numpy()
    assert ((read.T if transposed else read) == scale).all()


def test_packed_weights_of_no_stated_layout_stay_unread(tmp_path, key):
    node = helper.make_node("MatMulNBits", ["x", "w_quantized", "w_scale"], ["y"], domain="com.microsoft")
    packed = np.random.default_rng(0).integers(256, size=(2048, 64, 16), dtype=np.uint8)
    path = write_node(tmp_path / "m.onnx", node, w_quantized=packed, w_scale=np.ones(2048 * 64, np.float32))
    assert Checkpoint(path).tensors()["w_quantized"].dtype == torch.uint8
    assert sf.verify_checkpoint(path, key).verdict == "inconclusive"


@pytest.mark.parametrize(("bits", "symmetric"), [(4, True), (4, False), (8, False)])
def test_matmul_nbits_reads_as_the_runtime_computes_it(tmp_path, bits, symmetric):
    import onnxruntime
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    weight = np.random.default_rng(0).normal(size=(150, 64)).astype(np.float32)  # its last block is not full
    node = helper.make_node("MatMul", ["x", "onnx::MatMul_7"], ["y"], name="/layers.3/mlp/up_proj/MatMul")
    ends = [[helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)] for name in "xy"]
    graph = helper.make_graph([node], "g", *ends, [onnx.numpy_helper.from_array(weight, node.input[1])])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    (quantiser := MatMulNBitsQuantizer(model, bits=bits, block_size=32, is_symmetric=symmetric)).process()
    onnx.save(quantiser.model.model, path := tmp_path / "m.onnx")
    (expected,) = onnxruntime.InferenceSession(path).run(None, {"x": np.eye(150, dtype=np.float32)})
    (entry,) = dequantised(Checkpoint(path).parts[""])
    assert entry.name == "layers.3.mlp.up_proj.weight"
    np.testing.assert_allclose(entry.view.values(slice(None), slice(None)), expected.T, atol=1e-5)


def test_linked_external_data_is_read_but_a_linked_folder_leads_nowhere(tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    (snapshot := tmp_path / "snapshot").mkdir()
    export({"w": (weight := torch.randn(64, 64))}, blobs / "model.onnx", save_as_external_data=True, location="data")
    for name in ("model.onnx", "data"):
        (snapshot / name).symlink_to(blobs / name)
    assert torch.equal(Checkpoint(snapshot / "model.onnx").tensors()["onnx::MatMul_9"].t(), weight)
    (snapshot / "door").symlink_to(blobs)
    model = onnx.load(blobs / "model.onnx", load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "door/data"
    (snapshot / "other.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(sf.InputError, match="outside its folder"):
        Checkpoint(snapshot / "other.onnx")
