"""Time and peak memory on GGUF, beside the gguf package: python -m bench.quantised.speed FOLDER [GIGABYTES].

FOLDER is the one that `bench.quantised.leaks` filled. Larger files repeat the leak's layers with their blocks rolled.
With GIGABYTES, a file of that size with the tensors of a 70B model is traced instead. Times are CPU seconds.
"""

import importlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from srdw_fast.ops.dequantising import BLOCK_TYPES, dequantise_blocks

THEIRS = "import gguf\nfor t in gguf.GGUFReader(path).tensors: gguf.dequantize(t.data, t.tensor_type)"
READ = """from srdw_fast.checkpoints import Checkpoint
from srdw_fast.protection.dequantising import dequantised
for entry in dequantised(Checkpoint(Path(path)).parts[""]):
    for _ in entry.view.slabs() if entry.view else (): pass"""
TRACE = """import srdw_fast as sf
found = sf.trace(path, sf.Key(bytes(range(32))), [f"Licensee {n:05}" for n in range(10_000)], original=original)
print([one.name for one in found.licensees], found.report.verdict, file=sys.stderr)"""
LAYER_70B = {"attn_q": (8192, 8192), "attn_k": (1024, 8192), "attn_v": (1024, 8192), "attn_output": (8192, 8192)}
LAYER_70B |= {"ffn_gate": (28672, 8192), "ffn_up": (28672, 8192), "ffn_down": (8192, 28672)}
ROUNDS = 13  # further copies of the layers make the Q4_K_M file ten times as large

Tensors = Callable[[], Iterator[tuple[str, np.ndarray, Any]]]


def measured(code: str, path: Path, original: Path | None = None) -> str:
    """In a process of its own, with its imports."""
    start = f"import sys; from pathlib import Path; path, original = {str(path)!r}, {original and str(original)!r}\n"
    end = "\nprint(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    before = os.times()
    peak = int(subprocess.run([sys.executable, "-c", start + code + end], check=True, stdout=subprocess.PIPE).stdout)
    return f"{sum(os.times()[2:4]) - sum(before[2:4]):.1f} s, {peak >> 10:,} MiB"


def kernels(gguf: Any) -> None:
    for kind in (kind for kind in BLOCK_TYPES.values() if kind.native):
        blocks = np.random.default_rng(0).integers(60, size=(256, 4096 // kind.weights * kind.size), dtype=np.uint8)
        theirs = _best(gguf.dequantize, blocks, gguf.GGMLQuantizationType(kind.number))
        ours = _best(dequantise_blocks, kind, blocks)
        print(f"{kind.name}: {2**20 / ours / 1e9:.1f} billion weights a second, {theirs / ours:.0f} times the package")


def groups() -> None:
    """Each other layout beside its own library's reading."""
    import torch

    import srdw_fast as sf
    from bench.quantised import tools
    from srdw_fast.checkpoints.quantised import find_views

    weight, functional = torch.randn(1024, 2048) / 30, importlib.import_module("bitsandbytes.functional")
    awq, packed = tools.awq(weight)[0], tools.TOOLS["compressed-w4"](weight)[0]
    unpack = importlib.import_module("compressed_tensors.compressors.pack_quantized.helpers").unpack_from_int32
    core, state = importlib.import_module("mlx.core"), functional.quantize_4bit(weight, quant_type="nf4")
    arrays = core.quantize(core.array(weight.numpy()))
    peers = {
        "bitsandbytes NF4": (tools.bitsandbytes_4(weight, "nf4", False)[0], lambda: functional.dequantize_4bit(*state)),
        "AWQ": (awq, lambda: sys.modules["awq.utils.packing_utils"].dequantize_gemm(*awq.values(), 4, tools.GROUP)),
        "compressed-tensors (its unpacking alone)": (packed, lambda: unpack(packed["weight_packed"], 4, weight.shape)),
        "MLX": (tools.mlx(weight)[0], lambda: core.eval(core.dequantize(*arrays))),
    }
    for name, (tensors, peer) in peers.items():
        (view,) = find_views(sf.Weights(tensors).read())
        ours, theirs = _best(lambda own: sum(1 for _ in own.slabs()), view), _best(peer)
        print(f"{name}: {2**21 / ours / 1e9:.1f} billion weights a second, {theirs / ours:.1f} times its library")


def _best(function: Callable[..., object], *arguments: Any) -> float:
    times = []
    for _ in range(9):
        start = time.process_time()
        function(*arguments)
        times.append(time.process_time() - start)
    return min(times)


def write(gguf: Any, path: Path, tensors: Tensors, heads: tuple[int, int]) -> Path:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_head_count(heads[0])
    writer.add_head_count_kv(heads[1])
    for name, data, kind in tensors():
        writer.add_tensor_info(name, data.shape, data.dtype, data.nbytes, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for _, data, _ in tensors():
        writer.write_tensor_data(data)
    writer.close()
    return path


def tenfold(gguf: Any, source: Path) -> Tensors:
    tensors = gguf.GGUFReader(source).tensors
    layers = [tensor for tensor in tensors if tensor.name.startswith("blk.")]

    def made() -> Iterator[tuple[str, np.ndarray, Any]]:
        yield from ((tensor.name, tensor.data, tensor.tensor_type) for tensor in tensors)
        for turn in range(1, ROUNDS + 1):
            for tensor in layers:
                _, number, rest = tensor.name.split(".", 2)
                yield f"blk.{int(number) + 30 * turn}.{rest}", np.roll(tensor.data, turn, 0), tensor.tensor_type

    return made


def large(gguf: Any, source: Path, size: float) -> Tensors:
    """Each tensor is another stretch of the leak's Q4_K blocks, over and over."""
    kind = gguf.GGMLQuantizationType.Q4_K
    blocks = np.concatenate([t.data.ravel() for t in gguf.GGUFReader(source).tensors if t.tensor_type == kind])
    pool = np.resize(blocks[144:], 1 << 30)

    def made() -> Iterator[tuple[str, np.ndarray, Any]]:
        layers = ((f"blk.{at}.{name}", shape) for at in range(999) for name, shape in LAYER_70B.items())
        total = 0
        for at, (name, (rows, columns)) in enumerate([("token_embd", (128256, 8192)), *layers]):
            if total < size:
                data = pool[144 * 37 * at :][: rows * columns * 144 // 256].reshape(rows, -1)
                total += data.nbytes
                yield f"{name}.weight", data, kind

    return made


def main(folder: Path, gigabytes: float) -> None:
    gguf, source = importlib.import_module("gguf"), folder / "leak-Q4_K_M.gguf"
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        if gigabytes:
            path = write(gguf, Path(scratch, "large.gguf"), large(gguf, source, gigabytes * 1e9), (64, 8))
            print(f"{path.stat().st_size / 1e9:.1f} GB: trace {measured(TRACE, path)}")
            return
        kernels(gguf)
        groups()
        print(
            "| File | The package reads | srdw_fast reads | It traces | With the original |" + "\n" + "| --- " * 5 + "|"
        )
        original = write(gguf, Path(scratch, "original.gguf"), tenfold(gguf, folder / "control-F16.gguf"), (9, 3))
        for path, unmarked in (
            (source, folder / "control-F16.gguf"),
            (write(gguf, Path(scratch, "tenfold.gguf"), tenfold(gguf, source), (9, 3)), original),
        ):
            cells = [*(measured(code, path) for code in (THEIRS, READ, TRACE)), measured(TRACE, path, unmarked)]
            print(f"| {path.stat().st_size / 1e6:,.0f} MB | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), float(sys.argv[2]) if sys.argv[2:] else 0)
