"""Traces a licensee's SmolLM2 in each quantised format: python -m bench.quantised.leaks FOLDER [FORMAT...].

The embedding is replaced by the unmarked one, and the ledger is 10,000 names without a receipt or the original. The
control is the unmarked model in the same format. GGUF files and the marked model stay in FOLDER, and are used again.
"""

import json
import sys
import time
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

import srdw_fast as sf
from bench.quantised import llama, tools
from srdw_fast.checkpoints import locate

MODEL, KEY = "HuggingFaceTB/SmolLM2-135M-Instruct", sf.Key(bytes(range(32)))
LICENSEES = [f"Licensee {number:05}" for number in range(10_000)]
LEAKER = LICENSEES[4242]
FORMATS = (
    *("Q8_0", "Q4_0", "Q4_K_M", "bitsandbytes-nf4-nested", "bitsandbytes-fp4", "bitsandbytes-int8", "gptq-4-ordered"),
    *("awq", "compressed-w4", "fp8-blocks", "mxfp4", "mlx-4", "torchao-int8", "torch-qint8", "MatMulNBits"),
)


def models(folder: Path) -> dict[str, dict[str, Tensor]]:
    source, path = locate(MODEL) / "model.safetensors", folder / "leak.safetensors"
    original = load_file(source)
    if not path.exists():
        marked = {name: tensor.clone() for name, tensor in original.items()}
        sf.protect(marked, KEY, LEAKER)
        save_file(marked | {name: original[name] for name in ("model.embed_tokens.weight",)}, path)
    return {"leak": load_file(path), "control": original}


def written(role: str, tensors: Mapping[str, Tensor], form: str, folder: Path) -> Path:
    layers = {name: tensor for name, tensor in tensors.items() if name.endswith("_proj.weight")}
    saved = {name: tensor for name, tensor in tensors.items() if name not in layers}
    if form in tools.TOOLS:
        for name, weight in layers.items():
            own = tools.TOOLS[form](weight.float())[0]
            saved |= {name.removesuffix("weight") + part: value.contiguous().clone() for part, value in own.items()}
        save_file(saved, path := folder / f"{role}-packed.safetensors")
    elif form == "torch-qint8":
        for name, weight in layers.items():
            steps, zeros = weight.float().abs().amax(1) / 127, torch.zeros(len(weight), dtype=torch.int64)
            saved[name] = torch.quantize_per_channel(weight.float(), steps, zeros, 0, torch.qint8)
        torch.save(saved, path := folder / f"{role}-packed.pt")
    elif form == "MatMulNBits":
        tools.matmul_nbits(layers, saved, path := folder / f"{role}-packed.onnx")
    elif not (path := folder / f"{role}-{form}.gguf").exists():
        if not (source := folder / f"{role}-F16.gguf").exists():
            llama.convert(tensors, json.loads((locate(MODEL) / "config.json").read_bytes()), source)
        llama.quantise(source, path, form)
    return path


def main(folder: Path, *forms: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    both = models(folder)
    print("| Format | Named | Licensee's p | Control | CPU seconds |\n| --- | --- | --- | --- | --- |")
    for form in forms or FORMATS:
        leak, control = (written(role, tensors, form, folder) for role, tensors in both.items())
        start = time.process_time()
        named = sf.trace(leak, KEY, LICENSEES).licensees
        seconds, innocent = time.process_time() - start, sf.trace(control, KEY, LICENSEES)
        right = "the leaker alone" if [one.name for one in named] == [LEAKER] else [one.name for one in named]
        bound = f"1e{int(named[0].log10_p)}" if named else ""
        verdict = innocent.report.verdict + ", but names somebody" * bool(innocent.licensees)
        print(f"| {form} | {right} | {bound} | {verdict} | {seconds:.1f} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
