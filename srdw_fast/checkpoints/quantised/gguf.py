"""GGUF's blocks. Its tensors get back the names and the order of rows that they have in transformers."""

import re
from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec

import numpy as np

from srdw_fast.checkpoints.quantised import numbers
from srdw_fast.checkpoints.quantised.arranging import Floats, Picked, lines
from srdw_fast.ops.dequantising import BlockType, dequantise_blocks
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.views import Scale, View

_LEAST_EXPERT = 4096  # weights
# Matrices of one shape are ranked by name, so these must sort as the originals do.
_NAMES = {
    r"token_embd": "model.embed_tokens",
    r"output": "lm_head",
    r"blk\.(\d+)\.attn_([qkv])": r"model.layers.\1.self_attn.\2_proj",
    r"blk\.(\d+)\.attn_output": r"model.layers.\1.self_attn.o_proj",
    r"blk\.(\d+)\.attn_qkv": r"model.layers.\1.self_attn.qkv_proj",
    r"blk\.(\d+)\.ffn_(gate|up|down)": r"model.layers.\1.mlp.\2_proj",
    r"blk\.(\d+)\.ffn_(gate|up|down)_exps": r"model.layers.\1.mlp.experts.{}.\2_proj",
    r"blk\.(\d+)\.ffn_(gate|up|down)_shexp": r"model.layers.\1.mlp.shared_experts.\2_proj",
    r"blk\.(\d+)\.(.*)": r"model.layers.\1.\2",
}
_GPT2_NAMES = {
    r"blk\.(\d+)\.attn_qkv": r"h.\1.attn.c_attn",
    r"blk\.(\d+)\.attn_output": r"h.\1.attn.c_proj",
    r"blk\.(\d+)\.ffn_up": r"h.\1.mlp.c_fc",
    r"blk\.(\d+)\.ffn_down": r"h.\1.mlp.c_proj",
}


class Blocks(View):
    def __init__(self, name: str, shape: tuple[int, int], entry: Entry, kind: BlockType) -> None:
        super().__init__(name, shape, [entry])
        self.kind, self.run, self._data = kind, kind.weights, numbers.patterns(entry, shape[0], -1)
        blocks = self._data.reshape(shape[0], -1, kind.size)
        self.scales = tuple(Scale(entry, "float16", blocks[..., at : at + 2].view("<u2")[..., 0]) for at in kind.scales)

    def dequantise(self, rows: np.ndarray) -> np.ndarray:
        if self.kind.native:
            return dequantise_blocks(self.kind, self._data[rows])
        package = import_module("gguf")
        values = package.dequantize(self._data[rows], package.GGMLQuantizationType(self.kind.number))
        return np.ascontiguousarray(values, np.float32)

    def groups(self, rows: np.ndarray) -> np.ndarray:
        across = self.matrix[1] // self.run
        return rows[:, None] * across + np.arange(across)


def can_read(kind: BlockType) -> bool:
    """The types without a kernel are left to the gguf package, if it is there and knows them."""
    return kind.native or bool(find_spec("gguf") and hasattr(import_module("gguf.quants"), kind.name))


def views_of(name: str, tensors: Mapping[str, Entry]) -> list[View]:
    entry = tensors[name]
    if not entry.packing or "gguf" not in entry.packing:
        return []
    kind, shape, heads = entry.packing["gguf"], entry.packing["shape"], entry.packing["heads"]
    if not (can_read(kind) if kind else entry.is_float):
        return []
    name = _original_name(name, _GPT2_NAMES if entry.packing["architecture"] == "gpt2" else _NAMES)
    experts = len(shape) == 3 and "{}" in name and shape[1] > 1 and shape[1] * shape[2] >= _LEAST_EXPERT
    matrix = lines(shape)
    if len(shape) > 2 and not experts:
        matrix = lines((shape[0], matrix[0] // shape[0] * matrix[1]))
    view = Blocks(name, matrix, entry, kind) if kind else Floats(name, matrix, entry)
    if experts:
        rows = (range(at * shape[1], (at + 1) * shape[1]) for at in range(shape[0]))
        return [Picked(name.replace("{}", str(at)), view, own) for at, own in enumerate(rows)]
    if heads and not matrix[0] % (2 * heads):  # the converter interleaves the two halves of each head
        return [Picked(name, view, np.arange(matrix[0]).reshape(heads, -1, 2).swapaxes(1, 2).ravel())]
    return [view]


def _original_name(name: str, names: Mapping[str, str]) -> str:
    stem = name.removesuffix(".weight")
    for pattern, original in names.items():
        if found := re.fullmatch(pattern, stem):
            return found.expand(original) + name[len(stem) :]
    return name
