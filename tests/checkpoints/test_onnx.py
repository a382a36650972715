import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from onnxruntime import quantization

import srdw_fast as sf
from srdw_fast.checkpoints import Checkpoint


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
    assert sf.verify_checkpoint(path, key).verdict == "inconclusive"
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
