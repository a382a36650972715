"""What is done to language models: fine-tunes of a base, GGUF files, and rotated or cut copies."""

import pathlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import srdw_fast as sf
from bench.clock import Call
from bench.paths.commands import clear, command
from bench.paths.limits import on_weights
from bench.paths.marks import COMPARE, MARK, VERIFY, licensees
from bench.paths.path import Path
from bench.protection.subjects import MESSAGE, State, cloned, key
from bench.quantised import llama

LLAMAS = {"llama-4m": (256, 3, 2048), "llama-35m": (512, 8, 8192), "llama-350m": (1280, 14, 24576)}
_RANK = 16
_TURNED = {"copy": 1, "turn": 1}
_DERIVATIONS = {"rotate": _TURNED, "slice:0.25": _TURNED, "resize:width=0.75,units=0.75": {"read": 1, "copy": 1}}


def prepared(name: str, folder: pathlib.Path) -> tuple[dict[str, Call], Iterator[Path]]:
    from transformers import LlamaConfig, LlamaForCausalLM

    width, layers, words = LLAMAS[name]
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers, "vocab_size": words}
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=width // 64, num_key_value_heads=2)).eval()
    model.save_pretrained(folder / "model")
    state, square = model.state_dict(), torch.randn(width, width)
    steps = on_weights(list(state.values()), folder / "model/model.safetensors")
    steps["turn"] = lambda: [(tensor.view(-1, width) @ square).shape for tensor in state.values()]
    steps["project"] = lambda: [(tensor.view(-1, width) @ square[:, :_RANK]).shape for tensor in state.values()]
    key().save(folder / "owner")
    return steps, _paths(model, folder)


def _names_the_leaker(found: sf.Trace) -> bool:
    return [one.name for one in found.licensees] == [MESSAGE]


def _paths(model: Any, folder: pathlib.Path) -> Iterator[Path]:
    original = cloned(model.state_dict())
    yield from _fine_tune(original, folder)
    yield from _gguf(original, model.config.to_dict(), folder)
    sf.protect(model, key(), MESSAGE)
    for text, limit in _DERIVATIONS.items():
        attack, short = sf.attacks.parse(text), text.partition(":")[0]
        yield Path(f"attack {short}", partial(attack, model), limit)
        call = partial(sf.trace, attack(model), key(), licensees(100), original=original)
        yield Path(f"trace, after {short}", call, COMPARE | {"turn": 1}, check=_names_the_leaker)
    sf.attacks.Rotate()(model).save_pretrained(folder / "rotated")
    line, limit = "verify rotated --key owner --original model", {"start": 1, "turn": 1} | COMPARE
    yield command("verify, after rotate", line, limit, folder, 1)


def _fine_tune(base: State, folder: pathlib.Path) -> Iterator[Path]:
    tuned = cloned(base)
    for matrix in (tensor for name, tensor in tuned.items() if name.endswith("proj.weight")):
        matrix += 1e-3 * torch.randn(len(matrix), _RANK) @ torch.randn(_RANK, matrix.shape[1])
    marked, limit = cloned(tuned), MARK | {"read": 3, "project": 4}
    reset = partial(torch._foreach_copy_, list(marked.values()), list(tuned.values()))
    protect = partial(sf.protect, marked, key(), MESSAGE, base=base)
    yield Path("protect, with a base", protect, limit, reset)
    reset()
    protect()
    extract = partial(sf.attacks.Extract(base, _RANK), marked)
    yield Path("attack extract", extract, {"copy": 2, "project": 4})
    call = partial(sf.trace, extract(), key(), licensees(100), original=tuned, base=base)
    yield Path("trace, after extract", call, COMPARE | {"project": 4}, check=_names_the_leaker)


def _gguf(state: State, config: dict[str, Any], folder: pathlib.Path) -> Iterator[Path]:
    """The limits are those of the float32 weights, which a reader has to make."""
    llama.convert(state, config, source := folder / "model.gguf", kind="Q8_0")
    protect = partial(sf.protect_checkpoint, source, key(), MESSAGE)
    yield Path("protect, Q8_0", partial(protect, folder / "out.gguf"), {"write": 1}, partial(clear, folder))
    line, limit = "protect model.gguf --key owner --message Acme -o out.gguf", {"start": 1, "write": 1}
    yield command("protect, Q8_0", line, limit, folder)
    marked = protect(folder / "marked.gguf").output
    yield Path("verify, Q8_0", partial(sf.verify, marked, key()), VERIFY, check=lambda found: found.message == MESSAGE)
    yield command("verify, Q8_0", "verify marked.gguf --key owner", {"start": 1} | VERIFY, folder)
