"""Freezes what each real tool makes of a small random matrix, for the tests: python -m bench.quantised.samples FOLDER.

`expected.safetensors` has every 29th weight, as the tool itself reads it back.
"""

import importlib
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

from bench.quantised import llama, tools

EVERY = 29
KINDS = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "IQ3_S")


def main(folder: Path) -> None:
    torch.manual_seed(0)
    weight, saved, expected = torch.randn(32, 256) * torch.rand(32, 1) / 10, dict[str, torch.Tensor](), {}
    for name, tool in tools.TOOLS.items():
        tensors, expected[f"{name}.weight"] = tool(weight)
        saved |= {f"{name}.{own}": value.contiguous().clone() for own, value in tensors.items()}
    save_file(saved, folder / "packed.safetensors")
    wrapped = {f"pickled-{kind}.weight": tools.torchao_tensor(weight, kind) for kind in ("int8", "float8", "intx")}
    torch.save(wrapped, folder / "torchao.pt")
    expected |= {name: tensor.dequantize() for name, tensor in wrapped.items()}

    gguf, layer = importlib.import_module("gguf"), "model.layers.{}.self_attn.v_proj.weight"
    config = {"num_hidden_layers": len(KINDS), "num_attention_heads": 8, "num_key_value_heads": 1, "vocab_size": 8}
    with tempfile.TemporaryDirectory() as scratch:
        source, config = Path(scratch, "f16.gguf"), config | {"hidden_size": 256, "intermediate_size": 256}
        llama.convert({layer.format(at): weight[:16] for at in range(len(KINDS))}, config, source)
        options = [word for at, kind in enumerate(KINDS) for word in ("--tensor-type", rf"blk\.{at}\.attn_v={kind}")]
        llama.quantise(source, folder / "types.gguf", "Q8_0", *options)
    for tensor in gguf.GGUFReader(folder / "types.gguf").tensors:
        read = gguf.dequantize(tensor.data, tensor.tensor_type)
        expected[layer.format(tensor.name.split(".")[1])] = torch.from_numpy(read)
    few = {name: tensor.detach().float().flatten()[::EVERY].contiguous() for name, tensor in expected.items()}
    save_file(few, folder / "expected.safetensors")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
