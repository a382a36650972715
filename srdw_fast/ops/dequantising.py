"""Quantised weights as float32, on the CPU. Mirrors csrc/core/dequantise.h."""

import sys
from dataclasses import dataclass

import numpy as np

from srdw_fast import _native


@dataclass(frozen=True)
class BlockType:
    """One of GGUF's quantised types."""

    name: str
    number: int
    weights: int  # in a block
    size: int  # of a block, in bytes
    scales: tuple[int, ...] = ()  # where a block has the float16 values to which all its weights are proportional
    native: bool = False


BLOCK_TYPES = {
    kind.number: kind
    for kind in (
        BlockType("Q4_0", 2, 32, 18, (0,), native=True),
        BlockType("Q4_1", 3, 32, 20, (0, 2), native=True),
        BlockType("Q5_0", 6, 32, 22, (0,), native=True),
        BlockType("Q5_1", 7, 32, 24, (0, 2), native=True),
        BlockType("Q8_0", 8, 32, 34, (0,), native=True),
        BlockType("Q2_K", 10, 256, 84, (80, 82), native=True),
        BlockType("Q3_K", 11, 256, 110, (108,), native=True),
        BlockType("Q4_K", 12, 256, 144, (0, 2), native=True),
        BlockType("Q5_K", 13, 256, 176, (0, 2), native=True),
        BlockType("Q6_K", 14, 256, 210, (208,), native=True),
        BlockType("IQ2_XXS", 16, 256, 66, (0,)),
        BlockType("IQ2_XS", 17, 256, 74, (0,)),
        BlockType("IQ3_XXS", 18, 256, 98, (0,)),
        BlockType("IQ1_S", 19, 256, 50, (0,)),
        BlockType("IQ4_NL", 20, 32, 18, (0,), native=True),
        BlockType("IQ3_S", 21, 256, 110, (0,)),
        BlockType("IQ2_S", 22, 256, 82, (0,)),
        BlockType("IQ4_XS", 23, 256, 136, (0,), native=True),
        BlockType("IQ1_M", 29, 256, 56),
        BlockType("TQ1_0", 34, 256, 54, (52,)),
        BlockType("TQ2_0", 35, 256, 66, (64,)),
        BlockType("MXFP4", 39, 32, 17),
        BlockType("NVFP4", 40, 64, 36),
    )
}


def dequantise_blocks(kind: BlockType, blocks: np.ndarray) -> np.ndarray:
    """The weights in rows of whole blocks."""
    blocks, count = np.ascontiguousarray(blocks, np.uint8), blocks.shape[1] // kind.size
    if not kind.native or count * kind.size != blocks.shape[1]:
        raise ValueError(f"no kernel reads {kind.name} in rows of {blocks.shape[1]} bytes")
    weights = np.empty((len(blocks), count * kind.weights), np.float32)
    _native.dequantise_blocks(_threads(), kind.number, blocks.ctypes.data, len(blocks) * count, weights.ctypes.data)
    return weights


def dequantise_groups(
    codes: np.ndarray, levels: np.ndarray, steps: np.ndarray, offsets: np.ndarray, columns: int, run: int | np.ndarray
) -> np.ndarray:
    """Each weight's level x its group's step + its group's offset.

    `levels` has a row for each value of a byte, with the 1, 2 or 4 numbers that it stands for. `run` is how many
    consecutive columns make a group, or else each column's group.
    """
    (rows, groups), per_byte = steps.shape, levels.shape[1]
    owners = np.ascontiguousarray(run, np.int32) if isinstance(run, np.ndarray) else None
    if owners is None:
        grouped = run > 0 and groups == -(-columns // run)
    else:
        grouped = owners.shape == (columns,) and 0 <= owners.min() <= owners.max() < groups
    packed = per_byte in (1, 2, 4) and len(levels) == 256 and codes.shape == (rows, -(-columns // per_byte))
    if not (grouped and packed and offsets.shape == steps.shape):
        raise ValueError("the codes, the scales and the groups do not fit together")
    codes, weights = np.ascontiguousarray(codes, np.uint8), np.empty((rows, columns), np.float32)
    levels, steps, offsets = (np.ascontiguousarray(array, np.float32) for array in (levels, steps, offsets))
    layout = (int(run), 0) if owners is None else (1, owners.ctypes.data)
    described = codes.ctypes.data, rows, columns, per_byte, levels.ctypes.data, groups, *layout
    _native.dequantise_groups(_threads(), *described, steps.ctypes.data, offsets.ctypes.data, weights.ctypes.data)
    return weights


def _threads() -> int:
    torch = sys.modules.get("torch")
    return torch.get_num_threads() if torch else 0
