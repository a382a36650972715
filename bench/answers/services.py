"""Real models as a thief would serve them. Each service gives the original, and a leaked copy's batches."""

import copy
import json
import os
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn
from torch.nn import functional as F

import srdw_fast as sf
from bench.quantised import llama
from srdw_fast.forensics.answers.services.language import Turns
from srdw_fast.stored import transcript

LICENSEE, BATCH, SIDE = "licensee 17", 16, 128
MINILM, SMOLLM = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"

Service = Callable[[sf.Key, int], tuple[nn.Module, Iterable[Any]]]


def marked(model: nn.Module, key: sf.Key) -> Any:
    model = copy.deepcopy(model)
    sf.protect(model, key, LICENSEE)
    return model


def in_int8(model: nn.Module) -> nn.Module:
    """Every matrix is rounded, with a scale for each row."""
    model = copy.deepcopy(model)
    for weights in (one.data.flatten(1) for one in model.parameters() if one.ndim > 1):
        scale = weights.abs().amax(1, keepdim=True).clamp_min(1e-20) / 127
        weights.copy_((weights / scale).round() * scale)
    return model


def answered(suspect: Callable[[Any], Any], inputs: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    return ((one, suspect(one)) for one in inputs)


class Embedder(nn.Module):
    def __init__(self, name: str) -> None:
        from transformers import AutoModel

        super().__init__()
        self.model = AutoModel.from_pretrained(name)

    def forward(self, tokens: dict[str, Tensor]) -> Tensor:
        return F.normalize((self.model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]).sum(1))


def sentences(count: int) -> Iterator[dict[str, Tensor]]:
    """From Python's manual."""
    from transformers import AutoTokenizer

    every = dict.fromkeys(" ".join(one.split()) for text in topics.values() for one in text.split(". "))
    short, tokenizer = [one for one in every if 40 < len(one) < 80][:count], AutoTokenizer.from_pretrained(MINILM)
    return (dict(tokenizer(short[at : at + BATCH], padding=True, return_tensors="pt")) for at in range(0, count, BATCH))


def embeddings(key: sf.Key, count: int) -> tuple[nn.Module, Iterable[Any]]:
    original = Embedder(MINILM).eval()
    return original, answered(marked(original, key).requires_grad_(False), sentences(count))


@cache
def resnet() -> nn.Module:
    import timm

    return timm.create_model("resnet50.a1_in1k", pretrained=True).eval()


def images(count: int, skip: int = 0) -> Iterator[Tensor]:
    paths = sorted(Path(os.environ["SRDW_FAST_DATA"], "imagenet-sample/val").glob("*/*"))
    paths = [paths[at] for at in np.random.default_rng(0).permutation(len(paths))][skip : skip + count]
    for at in range(0, count, BATCH):
        pictures = [ImageOps.fit(Image.open(path).convert("RGB"), (SIDE, SIDE)) for path in paths[at : at + BATCH]]
        yield (torch.tensor(np.array(pictures)).permute(0, 3, 1, 2) / 255 - 0.45) / 0.225


def tuned(model: nn.Module) -> nn.Module:
    """Eight steps of AdamW at 3e-4, on other images, mirrored, with the model's own labels."""
    optimiser = torch.optim.AdamW(model.parameters(), 3e-4)
    batches = [half for batch in images(64, skip=900) for half in batch.chunk(2)]
    for batch, labels in list(answered(torch.no_grad()(lambda batch: model(batch).argmax(1)), batches)):
        optimiser.zero_grad()
        F.cross_entropy(model(batch.flip(3)), labels).backward()
        optimiser.step()
    return model


def classifier(change: Callable[[Any], Any], top: int, key: sf.Key, count: int) -> tuple[nn.Module, Iterable[Any]]:
    leak = change(marked(resnet(), key)).requires_grad_(False)
    return resnet(), answered(lambda batch: leak(batch).softmax(1).topk(top) if top else leak(batch), images(count))


@cache
def smollm() -> tuple[Any, Any]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    return AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.bfloat16), AutoTokenizer.from_pretrained(SMOLLM)


def _describe(writer: Any) -> None:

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


@contextmanager
def llama_server(model: Any, kind: str) -> Iterator[str]:
    """The URL of llama.cpp's own server, on loopback."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "F16.gguf")
        llama.convert(
            {name: one.data for name, one in model.named_parameters()}, model.config.to_dict(), path, _describe
        )
        if kind != "F16":
            llama.quantise(path, path.with_stem(kind), kind)
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        command = ["llama-server", "-m", str(path.with_stem(kind)), "--host", "127.0.0.1", "--port", str(port)]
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


def chat(kind: str, top: int, key: sf.Key, count: int) -> tuple[nn.Module, Iterable[Any]]:
    original, tokenizer = smollm()
    with tempfile.TemporaryDirectory() as folder, llama_server(marked(original, key), kind) as url:
        asked = sf.ask(url, "suspect", Path(folder, "transcript.jsonl"), tokens=count, top=top)
        turns = Turns(transcript.read(asked.transcript), tokenizer)
    print(*turns.notes, end="")
    return original, turns


# Each with the most answers that it may use.
SERVICES: dict[str, tuple[Service, int]] = {
    "minilm": (embeddings, 100),
    "resnet": (partial(classifier, lambda model: model, 0), 32),
    "resnet-int8": (partial(classifier, in_int8, 0), 128),
    "resnet-top5": (partial(classifier, lambda model: model, 5), 300),
    "resnet-tuned": (partial(classifier, tuned, 0), 256),
    "smollm-f16": (partial(chat, "F16", 20), 500),
    "smollm-q8": (partial(chat, "Q8_0", 20), 1000),
    "smollm-q4": (partial(chat, "Q4_K_M", 20), 2000),
    "smollm-text": (partial(chat, "F16", 0), 50_000),
}
