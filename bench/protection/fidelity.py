"""How far the marks move a classifier's outputs: `SRDW_FAST_DATA=... python -m bench.protection.fidelity`."""

from collections.abc import Iterator

import torch

import srdw_fast as sf
from bench.protection import subjects
from bench.protection.subjects import MESSAGE, RESNET18, RESNET50, State, cloned, key, load, table


@torch.inference_mode()
def rows(hub_id: str) -> Iterator[tuple[object, ...]]:
    images, labels = subjects.imagenet()

    def logits(state: State) -> torch.Tensor:
        model = subjects.classifier(hub_id, state)
        return torch.cat([model(batch) for batch in images.split(8)])

    original = load(hub_id)
    variants = {"original": original, "weights cast to bfloat16": load(hub_id, torch.bfloat16)}
    for seed in range(3):
        variants[f"marked, key {seed}"] = marked = cloned(original)
        sf.protect(marked, key(seed), MESSAGE)
    base = logits(original)
    for name, state in variants.items():
        found = base if state is original else logits(state)
        top, same = ((found.argmax(1) == wanted).float().mean() for wanted in (labels, base.argmax(1)))
        yield hub_id, name, f"{(found - base).norm() / base.norm():.5f}", f"{top:.1%}", f"{same:.1%}"


if __name__ == "__main__":
    table(
        "Model | Weights | Relative change of the logits | Top-1 | Same prediction",
        (row for hub_id in (RESNET50, RESNET18) for row in rows(hub_id)),
    )
