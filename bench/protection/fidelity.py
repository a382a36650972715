"""How far the marks move a model's outputs: `SRDW_FAST_DATA=... python -m bench.protection.fidelity`."""

import pydoc_data.topics
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace

import click
import torch

import srdw_fast as sf
from bench.paths.models import EFFICIENTNET, MOBILENET, SMOLLM, VIT
from bench.protection import subjects
from bench.protection.subjects import IMAGENET, MESSAGE, RESNET18, RESNET50, State, cloned, identical, key, load, table

Outputs = Callable[[State], torch.Tensor]
_TEXTS, _TOKENS = 8, 256
MODELS = (RESNET50, RESNET18, MOBILENET, EFFICIENTNET, VIT, SMOLLM)


def _classifier(hub_id: str, every: int) -> tuple[State, Outputs, torch.Tensor]:
    images, labels = subjects.imagenet(every)
    return load(hub_id), lambda state: torch.cat([*map(subjects.classifier(hub_id, state), images.split(8))]), labels


def _vit(every: int) -> tuple[State, Outputs, torch.Tensor]:
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained(VIT)
    images, labels = subjects.imagenet(every, replace(IMAGENET, mean=(0.5,) * 3, std=(0.5,) * 3))

    def outputs(state: State) -> torch.Tensor:
        model.load_state_dict(state)
        return torch.cat([model(batch).logits for batch in images.split(4)])

    return cloned(model.state_dict()), outputs, labels


def _language_model() -> tuple[State, Outputs, torch.Tensor]:
    """The text is the start of the longest topics in Python's own help."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    texts = sorted(pydoc_data.topics.topics.values(), key=len)[-_TEXTS:]
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    tokens = tokenizer(texts, truncation=True, max_length=_TOKENS + 1, return_tensors="pt").input_ids

    def outputs(state: State) -> torch.Tensor:
        model.load_state_dict(state | {"lm_head.weight": state["model.embed_tokens.weight"]})
        return torch.cat([model(row[None, :-1]).logits[0] for row in tokens])

    return load(SMOLLM), outputs, tokens[:, 1:].flatten()


@torch.inference_mode()
def rows(hub_id: str, keys: int, every: int) -> Iterator[tuple[object, ...]]:
    original, outputs, labels = (
        _language_model() if hub_id == SMOLLM else _vit(every) if hub_id == VIT else _classifier(hub_id, every)
    )
    base = outputs(original)

    def scores(found: torch.Tensor) -> tuple[str, ...]:
        top, same = ((found.argmax(1) == wanted).float().mean() for wanted in (labels, base.argmax(1)))
        perplexity = torch.nn.functional.cross_entropy(found, labels).exp()
        quality = f"perplexity {perplexity:.3f}" if hub_id == SMOLLM else f"top-1 {top:.1%}"
        return f"{(found - base).norm() / base.norm():.5f}", f"{same:.1%}", quality

    yield hub_id, "original", *scores(base), "", ""
    if hub_id != SMOLLM:  # which is bfloat16 already
        yield (
            "",
            "cast to bfloat16",
            *scores(outputs({n: t.bfloat16().to(t.dtype) for n, t in original.items()})),
            "",
            "",
        )
    yield (
        "",
        "rounded to int8",
        *scores(outputs(sf.attacks.Quantise(8)({n: t.float() for n, t in original.items()}))),
        "",
        "",
    )
    for seed in range(keys):
        marked = cloned(original)
        with warnings.catch_warnings(action="ignore", category=sf.ReceiptRequiredWarning):
            receipt = sf.protect(marked, key(seed), MESSAGE)
        found, report = scores(outputs(marked)), sf.verify(marked, key(seed))
        sf.restore(marked, key(seed), receipt if receipt.required else None)
        works = report.intact and report.message == MESSAGE and identical(marked, original)
        yield "", f"marked, key {seed}", *found, ", ".join(receipt.open(key(seed)).marks), works


@click.command(help=__doc__)
@click.argument("models", nargs=-1, type=click.Choice(MODELS))
@click.option("--keys", default=3, show_default=True, help="Mark each model under so many keys.")
@click.option("--every", type=click.IntRange(1), default=1, show_default=True, help="Take every so many images.")
def main(models: tuple[str, ...], keys: int, every: int) -> None:
    table(
        "Model | Weights | Relative change of the logits | Same prediction | Quality | Marks | Verifies and restores",
        (row for hub_id in models or MODELS for row in rows(hub_id, keys, every)),
    )


if __name__ == "__main__":
    main()
