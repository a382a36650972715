"""Issues quantised SmolLM2, and checks each copy: python -m bench.quantised.marking FOLDER [FORM...].

It needs llama.cpp's programs on the path, and gguf, bitsandbytes and accelerate. The ledger is 10,000 names, without a
receipt or the original. Each leak has the unmarked embedding, and the control is the unmarked model, treated alike.
"""

import filecmp
import importlib
import json
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from safetensors.torch import load_file, save_file

import srdw_fast as sf
from bench.answers.chats import describe
from bench.quantised import llama
from bench.quantised.leaks import KEY, LEAKER, LICENSEES, MODEL
from srdw_fast.checkpoints import locate
from srdw_fast.release.copies.ledger import receipt_path

TEXT = "\n".join(topics[name] for name in ("execmodel", "objects", "exceptions", "debugger", "types"))
CONTEXT, CHUNKS = 512, 8
EMBEDDING = "model.embed_tokens.weight"


class Gguf:
    def __init__(self, folder: Path, kind: str) -> None:
        self._folder, self._kind, self.original = folder, kind, folder / f"{kind}.gguf"
        if not (source := folder / "F16.gguf").exists():
            config = json.loads((locate(MODEL) / "config.json").read_bytes())
            llama.convert(load_file(locate(MODEL) / "model.safetensors"), config, source, describe)
        if not self.original.exists():
            llama.quantise(source, self.original, kind)

    def perplexity(self, path: Path) -> float:
        (text := self._folder / "text.txt").write_text(TEXT)
        sizes = ["-c", str(CONTEXT), "-b", str(CONTEXT), "--chunks", str(CHUNKS), "-t", "1"]
        done = subprocess.run(["llama-perplexity", "-m", path, "-f", text, *sizes], check=True, capture_output=True)
        return float(re.findall(rb"PPL = ([\d.]+)", done.stdout + done.stderr)[-1])

    def leaks(self, path: Path) -> Iterator[tuple[str, Path]]:
        gguf, floats, again = importlib.import_module("gguf"), self._folder / "leak.gguf", self._folder / "again.gguf"
        llama.quantise(path, floats, "F16", "--allow-requantize")
        unmarked, leak = (
            next(one for one in gguf.GGUFReader(file, "r+").tensors if one.name == "token_embd.weight")
            for file in (self.original, floats)
        )
        leak.data[:] = gguf.dequantize(unmarked.data, unmarked.tensor_type)
        yield "dequantised", floats
        for kind in (self._kind, "Q4_0"):
            llama.quantise(floats, again, kind)
            yield f"then {kind}", again


class Nf4:
    def __init__(self, folder: Path, kind: str) -> None:
        self._folder, self._nested, self.original = folder, kind.endswith("nested"), folder / kind
        self._library = importlib.import_module("transformers")
        if not self.original.exists():
            self._quantised(locate(MODEL), self.original)

    def perplexity(self, path: Path) -> float:
        tokens = self._library.AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids
        model, chunks = self._loaded(path), tokens[0, : CONTEXT * CHUNKS // 2].view(-1, 1, CONTEXT)
        with torch.no_grad():
            return float(torch.stack([model(chunk, labels=chunk).loss for chunk in chunks]).mean().exp())

    def leaks(self, path: Path) -> Iterator[tuple[str, Path]]:
        floats, tensors = self._folder / "leak", self._loaded(path).dequantize().state_dict()
        tensors = {name: one.bfloat16() for name, one in tensors.items() if name != "lm_head.weight"}
        tensors[EMBEDDING] = load_file(locate(MODEL) / "model.safetensors")[EMBEDDING]
        floats.mkdir(exist_ok=True)
        save_file(tensors, floats / "model.safetensors", {"format": "pt"})
        shutil.copyfile(locate(MODEL) / "config.json", floats / "config.json")
        yield "dequantised", floats
        yield "then NF4", self._quantised(floats, self._folder / "again")

    def _loaded(self, path: Path, **options: Any) -> Any:
        load = self._library.AutoModelForCausalLM.from_pretrained
        return load(path, dtype=torch.float32, device_map="cpu", **options)

    def _quantised(self, source: Path, path: Path) -> Path:
        settings = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": self._nested}
        self._loaded(source, quantization_config=self._library.BitsAndBytesConfig(**settings)).save_pretrained(path)
        return path


def same(left: Path, right: Path) -> bool:
    pairs = [(file, right / file.name) for file in left.iterdir()] if left.is_dir() else [(left, right)]
    return all(filecmp.cmp(*pair, shallow=False) for pair in pairs)


def measure(form: Gguf | Nf4, release: Path) -> None:
    start = time.process_time()
    issued = sf.issue(form.original, KEY, [LEAKER], release)
    print(f"  issued in {time.process_time() - start:.1f} CPU seconds", *issued.notes)
    copy, receipt = release / issued.written[0].copy, receipt_path(issued.ledger, issued.written[0].copy)
    sf.restore(copy, KEY, receipt, output=(restored := release / f"restored{copy.suffix}"))
    print(f"  {sf.verify(copy, KEY).verdict}; restored byte for byte: {same(form.original, restored)}")
    before, after = form.perplexity(form.original), form.perplexity(copy)
    print(f"  perplexity {before:.4f} -> {after:.4f} ({after / before - 1:+.2%})")
    for role, path in (("leak", copy), ("control", form.original)):
        for how, leak in form.leaks(path):
            found = sf.trace(leak, KEY, LICENSEES)
            named = [f"{one.name}, p < 1e{int(one.log10_p)}" for one in found.licensees]
            print(f"  {role}, {how}: {found.report.verdict}", *named, *(e.detail for e in found.report.evidence[1:2]))


def main(folder: Path, *forms: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name in forms or ("Q4_K_M", "Q8_0", "NF4", "NF4-nested"):
        print(name)
        shutil.rmtree(release := folder / "release", ignore_errors=True)
        measure((Nf4 if name.startswith("NF4") else Gguf)(folder, name), release)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
