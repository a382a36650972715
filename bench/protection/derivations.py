"""Derived models, traced with the original: `python -m bench.protection.derivations [WORD...]`.

With words, only the journeys whose names hold one of them run. ResNet-50's needs torch-pruning and SRDW_FAST_DATA.
"""

import copy
import pydoc_data.topics
import sys
import time
from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from typing import Any

import torch
from torch.nn.functional import cross_entropy

import srdw_fast as sf
from bench.protection import subjects
from srdw_fast.attacks import NewEmbedding, Noise, Quantise, Resize, Rotate, Slice, Upcycle, apply
from srdw_fast.extras import require

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NAMES = [f"Licensee {number}" for number in range(10_000)]
LEAKER, STEPS = NAMES[17], 20
Journey = Callable[[Any], Any]


@cache
def texts() -> torch.Tensor:
    """Rows of 64 tokens of Python's own help."""
    from transformers import AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(SMOL)("".join(pydoc_data.topics.topics.values())[:40_000])["input_ids"]
    return torch.tensor(tokens[: 64 * 64]).view(64, 64)


def smol() -> Any:
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32).eval()


def resnet50() -> Any:
    return subjects.classifier(subjects.RESNET50, subjects.load(subjects.RESNET50)).to(
        memory_format=torch.contiguous_format
    )


def trained(model: Any, loss: Callable[[int], torch.Tensor]) -> Any:
    change = subjects.fine_tuned(model.train(), loss, STEPS, 1e-3)
    print(f"Fine-tuning moved the matrices by {change:.1%}", file=sys.stderr)
    return model.eval()


def tuned(model: Any) -> Any:
    return trained(model, lambda step: model(texts()[[step]], labels=texts()[[step]]).loss)


def channels_removed(model: Any) -> Any:
    torch_pruning = require("torch_pruning", "removing channels")
    model, example = copy.deepcopy(model), torch.zeros(1, 3, 64, 64)
    importance = torch_pruning.importance.GroupMagnitudeImportance(p=2)
    torch_pruning.pruner.BasePruner(model, example, importance, pruning_ratio=0.3, ignored_layers=[model.fc]).step()
    images, labels = subjects.imagenet(8)
    batches = torch.randint(len(images), (STEPS, 4), generator=torch.Generator().manual_seed(0))
    crops = images[..., 48:176, 48:176]
    return trained(model, lambda step: cross_entropy(model(crops[batches[step]]), labels[batches[step]]))


def units_shuffled(model: Any) -> Any:
    """In place. Each MLP computes what it did."""
    for number, block in enumerate(model.model.layers):
        order = torch.randperm(model.config.intermediate_size, generator=torch.Generator().manual_seed(number))
        for linear, dim in ((block.mlp.gate_proj, 0), (block.mlp.up_proj, 0), (block.mlp.down_proj, 1)):
            linear.weight.data = linear.weight.data.index_select(dim, order)
    return model


def words_shuffled(model: Any) -> Any:
    """In place. With its tokeniser renumbered to match, the model answers as it did."""
    order = torch.randperm(model.config.vocab_size, generator=torch.Generator().manual_seed(0))
    for table in (model.model.embed_tokens, model.lm_head):
        table.weight.data = table.weight.data[order]
    return model


def stranger(model: Any) -> Any:
    generator, state = torch.Generator().manual_seed(0), model.state_dict()
    return {name: torch.randn(tensor.shape, generator=generator) * tensor.std() for name, tensor in state.items()}


def stack(*attacks: Any) -> Journey:
    return lambda model: apply(model, *attacks)


def sliced(amount: float) -> Journey:
    return lambda model: Slice(amount, tokens=texts()[-16:])(model)


Journeys = dict[str, tuple[Callable[[], Any], Journey]]
CONTROLLED: Journeys = {  # the unmarked original takes these too
    "ResNet-50 less 30% of its channels, then fine-tuned": (resnet50, channels_removed),
    "SmolLM2 rotated, then int4": (smol, stack(Rotate(), Quantise(4))),
    "SmolLM2 sliced by 25%": (smol, sliced(0.25)),
    "SmolLM2 cut in width and depth, then fine-tuned": (smol, lambda m: tuned(Resize(0.75, 0.75, 2 / 3, 0.8)(m))),
}
JOURNEYS: Journeys = CONTROLLED | {
    "SmolLM2 with 5% noise": (smol, Noise(0.05)),
    "SmolLM2 as 4 experts": (smol, Upcycle(4)),
    "SmolLM2 rotated, with a new embedding": (smol, stack(Rotate(), NewEmbedding())),
    "SmolLM2 rotated, with MLP units shuffled": (smol, lambda m: units_shuffled(Rotate()(m))),
    "SmolLM2 with a basis for each block, and MLP units shuffled": (smol, lambda m: units_shuffled(sliced(0)(m))),
    "SmolLM2 rotated, with MLP units and words shuffled": (smol, lambda m: words_shuffled(units_shuffled(Rotate()(m)))),
    "Random weights of SmolLM2's shapes": (smol, stranger),
}


@lru_cache(maxsize=1)
def with_copy(load: Callable[[], Any]) -> tuple[Any, Any]:
    sf.protect(marked := copy.deepcopy(original := load()), subjects.key(), LEAKER)
    return original, marked


def rows(words: list[str]) -> Iterator[list[object]]:
    for name, (load, journey) in JOURNEYS.items():
        if words and not any(word in name for word in words):
            continue
        original, marked = with_copy(load)
        suspect = journey(marked)
        start = time.process_time()
        trace = sf.trace(suspect, subjects.key(), NAMES, original=original)
        seconds, report, verdict = time.process_time() - start, trace.report, ""
        named = [f"{'' if one.name == LEAKER else 'WRONG '}{subjects.bound(one.log10_p)}" for one in trace.licensees]
        if name in CONTROLLED:
            control = sf.trace(journey(original), subjects.key(), NAMES, original=original)
            verdict = control.report.verdict + (", NAMED" if control.licensees else "")
        owned = subjects.bound(report.log10_p) if report.owned else report.verdict
        yield [name, f"{report.coverage:.0%}", owned, ", ".join(named) or "no", f"{seconds:.1f}", verdict]


if __name__ == "__main__":
    subjects.table("Journey | Compared | Owned | Leaker named | CPU seconds | Unmarked control", rows(sys.argv[1:]))
