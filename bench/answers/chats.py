"""SmolLM2 as a thief would serve it: in llama.cpp's own server on loopback, or writing many replies at once."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import srdw_fast as sf
from bench.answers.services import Served, Trial
from bench.quantised import llama
from srdw_fast.forensics.answers.services.language import Turns
from srdw_fast.forensics.answers.services.prompts import ordinary_prompts
from srdw_fast.stored import transcript
from srdw_fast.stored.transcript import Reply, Settings

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
_AT_ONCE, _REPLY_TOKENS = 32, 128


@cache
def smollm(name: str = SMOLLM) -> tuple[Any, Any]:
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16), AutoTokenizer.from_pretrained(name)


def describe(writer: Any) -> None:
    """Gives a GGUF file what a server needs beyond the weights. It is the same for each size of SmolLM2."""
    model, tokenizer = smollm()
    vocabulary, special = tokenizer.convert_ids_to_tokens(list(range(len(tokenizer)))), tokenizer.get_added_vocab()
    writer.add_rope_freq_base(model.config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(vocabulary)
    writer.add_token_types([3 if token in special else 1 for token in vocabulary])
    writer.add_token_merges(
        [" ".join(pair) for pair in json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]]
    )
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.chat_template)


def gguf_of(model: Any, kind: str, path: Path) -> Path:
    with tempfile.TemporaryDirectory() as folder:
        tensors, whole = {name: one.data for name, one in model.named_parameters()}, Path(folder, "whole.gguf")
        llama.convert(tensors, model.config.to_dict(), path if kind == "F16" else whole, describe)
        if kind != "F16":
            llama.quantise(whole, path, kind)
    return path


@contextmanager
def llama_server(model: Any, kind: str) -> Iterator[str]:
    """The URL of llama.cpp's own server, on loopback."""
    with tempfile.TemporaryDirectory() as folder:
        path = gguf_of(model, kind, Path(folder, "served.gguf"))
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        command = ["llama-server", "-m", str(path), "--host", "127.0.0.1", "--port", str(port)]
        with subprocess.Popen([*command, "-t", "1", "-c", "512", "-np", "1", "--log-disable"]) as server:
            try:
                while server.poll() is None:
                    time.sleep(0.3)
                    with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
                        break
                else:
                    raise RuntimeError("llama-server did not start")
                yield f"http://127.0.0.1:{port}/v1"
            finally:
                server.terminate()


def asked(suspect: Callable[[], Any], kind: str, tokens: int, path: Path) -> Turns:
    """The batches of a transcript, which is made unless it is there."""
    if not path.exists():
        with llama_server(suspect(), kind) as url:
            sf.ask(url, "suspect", unfinished := path.with_suffix(f".{os.getpid()}"), tokens=tokens)
        unfinished.rename(path)
    turns = Turns(transcript.read(path), smollm()[1])
    print(*turns.notes, end="", file=sys.stderr)
    return turns


def merged(model: Any) -> Any:
    """With the adapter that `bench.protection.lora` wrote to the folder in SRDW_FAST_ADAPTER."""
    folder = Path(os.environ["SRDW_FAST_ADAPTER"])
    config, halves = (
        json.loads((folder / "adapter_config.json").read_text()),
        load_file(folder / "adapter_model.safetensors"),
    )
    model = model.float()
    for name, weight in model.named_parameters():
        first, second = (f"base_model.model.{name.removesuffix('weight')}lora_{half}.weight" for half in "AB")
        if first in halves:
            weight.data += halves[second] @ halves[first] * (config["lora_alpha"] / config["r"])
    return model


def chat(kind: str, trial: Trial, tuned: bool = False, guess: bool = False) -> Served:
    """With `guess`, the owner quantises the original as the suspect is."""
    original, kept = smollm()[0], trial.kept(f"{kind}{' tuned' * tuned} {trial.most}")
    turns = asked(lambda: merged(trial.marked(original)) if tuned else trial.marked(original), kind, trial.most, kept)
    if guess and not (path := trial.folder / f"{kind}.gguf").exists():
        gguf_of(original, kind, path)
    return Served(original, turns, path if guess else None)


def text(temperature: float, trial: Trial) -> Served:
    """The copy writes in float32, and only its text is kept. Replies are written as they are needed."""
    (original, tokenizer), prompts = smollm(), ordinary_prompts()
    settings, leak = Settings("", "suspect", True, 0, temperature), cache(lambda: trial.marked(original).float())

    def batches() -> Iterator[Any]:
        for start in range(0, len(prompts), _AT_ONCE):
            if not (path := trial.kept(f"text {temperature} {start}")).exists():
                torch.manual_seed(start)
                replies = _written(leak(), prompts[start : start + _AT_ONCE], temperature)
                path.write_bytes(settings.line() + b"".join(one.line() for one in replies))
            yield from Turns(transcript.read(path), tokenizer)

    return Served(original, batches())


def _written(model: Any, prompts: list[str], temperature: float) -> list[Reply]:
    tokenizer = smollm()[1]
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    inputs = tokenizer(texts, padding=True, padding_side="left", return_tensors="pt")
    sampling = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {}
    said = model.generate(**inputs, max_new_tokens=_REPLY_TOKENS, **sampling)[:, inputs.input_ids.shape[1] :]
    replies = zip(prompts, tokenizer.batch_decode(said, skip_special_tokens=True), strict=True)
    return [Reply(prompt, reply, "", 0, _REPLY_TOKENS, []) for prompt, reply in replies]
