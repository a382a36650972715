"""Writes a Llama model as GGUF, as llama.cpp's converter does, and quantises it with llama.cpp's own program."""

import importlib
import subprocess
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor


def convert(
    tensors: Mapping[str, Tensor],
    config: Mapping[str, Any],
    path: Path,
    describe: Callable[[Any], None] | None = None,
    kind: str = "F16",
) -> None:
    """It has no tokenizer, which quantising does not need, unless `describe` gives the writer one.

    The matrices are of that `kind`, which must be one that the gguf package can write.
    """
    gguf = importlib.import_module("gguf")
    writer, layers = gguf.GGUFWriter(path, "llama"), config["num_hidden_layers"]
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer.add_block_count(layers)
    writer.add_context_length(2048)
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(1e-5)
    if describe:
        describe(writer)
    else:
        writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for name, tensor in tensors.items():
        if count := heads.get(name.split(".")[-2]):
            tensor = tensor.unflatten(0, (count, 2, -1)).transpose(1, 2).flatten(0, 2)
        form = gguf.GGMLQuantizationType[kind if tensor.ndim == 2 else "F32"]
        stored = gguf.quantize(tensor.float().numpy(), form)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), stored, raw_dtype=form)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantise(source: Path, path: Path, kind: str, *options: str) -> None:
    subprocess.run(["llama-quantize", *options, source, path, kind, "1"], check=True, capture_output=True)
