"""Each quantiser's own code, applied to one matrix: the tensors that it saves, and the matrix as it reads them back.

GPTQ and AWQ need a GPU to search, so their weights are rounded to nearest here, and only packed by their libraries.
"""

import importlib
import re
import sys
import types
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

Written = tuple[dict[str, Tensor], Tensor]  # names are relative to the layer
GROUP = 64


def _linear(weight: Tensor) -> torch.nn.Linear:
    layer = torch.nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    layer.weight = torch.nn.Parameter(weight.clone(), requires_grad=False)
    return layer


def _alone(module: str) -> Any:
    """Imports a module without its package's start-up, which needs an older transformers."""
    for depth in range(1, module.count(".") + 1):
        if (name := ".".join(module.split(".")[:depth])) not in sys.modules and name.split(".")[-1] != "qlinear":
            spec, package = find_spec(name), types.ModuleType(name)
            assert spec
            package.__path__, package.__spec__ = list(spec.submodule_search_locations or ()), spec
            sys.modules[name] = package
    return importlib.import_module(module)


def bitsandbytes_4(weight: Tensor, kind: str, nested: bool) -> Written:
    functional = importlib.import_module("bitsandbytes.functional")
    codes, state = functional.quantize_4bit(weight, quant_type=kind, compress_statistics=nested)
    tensors = {f"weight.{name}": value for name, value in state.as_dict(packed=True).items()}
    return {"weight": codes} | tensors, functional.dequantize_4bit(codes, state)


def bitsandbytes_8(weight: Tensor) -> Written:
    package = importlib.import_module("bitsandbytes")
    layer = package.nn.Linear8bitLt(*weight.shape[::-1], bias=False, has_fp16_weights=False)
    layer.load_state_dict({"weight": weight})
    state = layer.to("cpu").state_dict()
    return dict(state), package.functional.int8_vectorwise_dequant(state["weight"], state["SCB"])


def _ranges(groups: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    steps = ((groups.amax(2) - groups.amin(2)) * 1.01 / (2**bits - 2)).half().float()
    return steps, (-groups.amin(2) / steps).ceil().clamp(1, 2**bits - 1)


def gptq(weight: Tensor, bits: int, ordered: bool) -> Written:
    (outputs, inputs), kind = weight.shape, _alone("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear
    order = torch.randperm(inputs) if ordered else torch.arange(inputs)
    layer = kind(bits, GROUP, inputs, outputs, False, weight_dtype=torch.float32)
    layer.pack(
        _linear(weight), *_ranges(weight[:, order].view(outputs, -1, GROUP), bits), (order.argsort() // GROUP).int()
    )
    layer.autogptq_cuda_available = False
    return dict(layer.state_dict()) | {"scales": layer.scales.half()}, layer(torch.eye(inputs)).T


def awq(weight: Tensor) -> Written:
    kind = _alone("awq.modules.linear.gemm").WQLinear_GEMM
    steps, zeros = _ranges(weight.view(len(weight), -1, GROUP), 4)
    layer = kind.from_linear(_linear(weight), 4, GROUP, scales=steps.T.contiguous(), zeros=zeros.T.contiguous())
    read = _alone("awq.utils.packing_utils").dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, 4, GROUP)
    return dict(layer.state_dict()), read.T


def compressed(weight: Tensor, preset: str, form: str, **changes: Any) -> Written:
    schemes = importlib.import_module("compressed_tensors.quantization")
    arithmetic = importlib.import_module("compressed_tensors.quantization.utils")
    scheme = schemes.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = settings = scheme.weights.model_copy(update=changes)
    state, (height, width) = {"weight": weight}, weight.shape
    if settings.block_structure:
        padded = torch.nn.functional.pad(weight, (0, -width % 128, 0, -height % 128))
        groups = padded.unflatten(1, (-1, 128)).unflatten(0, (-1, 128)).transpose(1, 2).flatten(2)
    else:
        groups = weight.view(height, -1, settings.group_size or width)
    if preset.startswith("NV"):
        state["weight_global_scale"] = arithmetic.generate_gparam(weight.min(), weight.max())
    found = arithmetic.calculate_qparams(groups.amin(2), groups.amax(2), settings, state.get("weight_global_scale"))
    state["weight_scale"], state["weight_zero_point"] = found
    codec = importlib.import_module("compressed_tensors.compressors").BaseCompressor.get_value_from_registry(form)
    saved = codec.compress(state, scheme)
    return saved, codec.decompress(dict(saved), scheme)["weight"]


def mlx(weight: Tensor, **settings: Any) -> Written:
    core = importlib.import_module("mlx.core")
    parts = core.quantize(core.array(weight.numpy()), **settings)
    tensors = {
        name: torch.from_numpy(np.array(part))
        for name, part in zip(("weight", "scales", "biases"), parts, strict=False)
    }
    return tensors, torch.from_numpy(np.array(core.dequantize(*parts, **settings).astype(core.float32)))


def fp8(weight: Tensor) -> Written:
    """In blocks, as transformers and DeepSeek have it. The codes and the scales are compressed-tensors'."""
    saved, read = compressed(weight, "FP8_BLOCK", "float-quantized")
    return {"weight": saved["weight"], "weight_scale_inv": saved["weight_scale"]}, read


def mxfp4(weight: Tensor) -> Written:
    """As gpt-oss has it, read back by transformers. The codes and the scales are MLX's."""
    saved, _ = mlx(weight, mode="mxfp4")
    blocks, scales = saved["weight"].view(torch.uint8).view(len(weight), -1, 16), saved["scales"]
    convert = importlib.import_module("transformers.integrations.mxfp4").convert_moe_packed_tensors
    return {"weight_blocks": blocks, "weight_scales": scales}, convert(blocks[None], scales[None])[0].T


def torchao_tensor(weight: Tensor, kind: str) -> Any:
    package = importlib.import_module("torchao.quantization")
    configs = {
        "int8": lambda: package.Int8WeightOnlyConfig(version=2),
        "float8": package.Float8WeightOnlyConfig,
        "intx": lambda: package.IntxWeightOnlyConfig(
            vars(torch)["int4"], package.PerGroup(32), package.MappingType.ASYMMETRIC
        ),
    }
    package.quantize_(layer := _linear(weight), configs[kind]())
    return layer.weight


def torchao(weight: Tensor, kind: str) -> Written:
    flatten = importlib.import_module("torchao.prototype.safetensors.safetensors_support").flatten_tensor_state_dict
    tensor = torchao_tensor(weight, kind)
    return {name[2:]: value for name, value in flatten({"x.weight": tensor})[0].items()}, tensor.dequantize()


def matmul_nbits(layers: dict[str, Tensor], others: dict[str, Tensor], path: Path) -> None:
    """A graph of nothing but the layers' products, named as torch's exporter names them, through ONNX Runtime."""
    onnx, nodes, weights = importlib.import_module("onnx"), [], dict(others)
    for number, (name, weight) in enumerate(layers.items()):
        place = "/" + re.sub(r"\.(?!\d)", "/", name.removesuffix("weight")) + "MatMul"
        nodes.append(onnx.helper.make_node("MatMul", ["x", f"onnx::MatMul_{number}"], [f"y{number}"], place))
        weights[f"onnx::MatMul_{number}"] = weight.T
    stored = [onnx.numpy_helper.from_array(value.float().numpy(), name) for name, value in weights.items()]
    ends = [onnx.helper.make_empty_tensor_value_info(name) for name in ("x", *others, *(n.output[0] for n in nodes))]
    model = onnx.helper.make_model(onnx.helper.make_graph(nodes, "layers", ends[:1], ends[1:], stored))
    kind = importlib.import_module("onnxruntime.quantization.matmul_nbits_quantizer").MatMulNBitsQuantizer
    (quantiser := kind(model, block_size=32)).process()
    onnx.save(quantiser.model.model, path)


TOOLS: dict[str, Callable[[Tensor], Written]] = {
    "bitsandbytes-nf4-nested": partial(bitsandbytes_4, kind="nf4", nested=True),
    "bitsandbytes-fp4": partial(bitsandbytes_4, kind="fp4", nested=False),
    "bitsandbytes-int8": bitsandbytes_8,
    "gptq-4-ordered": partial(gptq, bits=4, ordered=True),
    "gptq-3": partial(gptq, bits=3, ordered=False),
    "gptq-8": partial(gptq, bits=8, ordered=False),
    "awq": awq,
    "compressed-w4": partial(compressed, preset="W4A16", form="pack-quantized", group_size=GROUP),
    "compressed-w4-zeros": partial(compressed, preset="W4A16_ASYM", form="pack-quantized", group_size=GROUP),
    "compressed-int8": partial(compressed, preset="W8A8", form="int-quantized"),
    "compressed-fp8": partial(compressed, preset="FP8_DYNAMIC", form="float-quantized"),
    "compressed-nvfp4": partial(compressed, preset="NVFP4A16", form="nvfp4-pack-quantized"),
    "compressed-mxfp4": partial(compressed, preset="MXFP4A16", form="mxfp4-pack-quantized"),
    "fp8-blocks": fp8,
    "mxfp4": mxfp4,
    "mlx-4": partial(mlx, bits=4, group_size=64),
    "mlx-8": partial(mlx, bits=8, group_size=32),
    "mlx-3": partial(mlx, bits=3, group_size=64),
    "mlx-2": partial(mlx, bits=2, group_size=128),
    "mlx-mxfp4": partial(mlx, mode="mxfp4"),
    "mlx-mxfp8": partial(mlx, mode="mxfp8"),
    "mlx-nvfp4": partial(mlx, mode="nvfp4"),
    **{f"torchao-{kind}": partial(torchao, kind=kind) for kind in ("int8", "float8", "intx")},
}
