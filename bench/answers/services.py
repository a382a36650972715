"""What a trial is, and an embedding model and a classifier as a thief would serve them."""

import copy
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn
from torch.nn import functional as F

import srdw_fast as sf

LICENSEE, BATCH, SIDE = "licensee 17", 16, 128
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@dataclass(frozen=True)
class Trial:
    number: int  # of the key
    most: int = 0  # answers
    min_change: float = 0.0

    @property
    def key(self) -> sf.Key:
        return sf.Key(bytes([self.number + 1]) * 32)

    @property
    def folder(self) -> Path:
        """Transcripts are costly, so they are kept for the next run."""
        (folder := Path(os.environ["SRDW_FAST_DATA"], "answers")).mkdir(exist_ok=True)
        return folder

    def kept(self, name: str) -> Path:
        return self.folder / f"{name}, key {self.number}, min_change {self.min_change:g}.jsonl"

    def marked(self, model: nn.Module) -> Any:
        model, most = copy.deepcopy(model), 0.3 if self.min_change else None
        sf.protect(model, self.key, LICENSEE, max_change=most, min_change=self.min_change)
        return model


@dataclass(frozen=True)
class Served:
    """The arguments of `trace_answers`."""

    original: nn.Module
    batches: Iterable[Any]
    quantised: Path | None = None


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


def embeddings(trial: Trial) -> Served:
    original = Embedder(MINILM).eval()
    return Served(original, answered(trial.marked(original).requires_grad_(False), sentences(trial.most)))


@cache
def resnet(name: str = "resnet50.a1_in1k") -> nn.Module:
    import timm

    return timm.create_model(name, pretrained=True).eval()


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


def classifier(change: Callable[[Any], Any], top: int, trial: Trial) -> Served:
    leak = change(trial.marked(resnet())).requires_grad_(False)
    service = (lambda batch: leak(batch).softmax(1).topk(top)) if top else leak
    return Served(resnet(), answered(service, images(trial.most)))
