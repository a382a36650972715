"""Round trips, tampering, robustness and false positives: `python -m bench.protection.marks`."""

import random
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

import srdw_fast as sf
from bench.protection import subjects
from bench.protection.subjects import MESSAGE, RESNET18, RESNET50, State, bound, cloned, key, load, table
from srdw_fast.attacks import Cast, Overwrite, Prune, Quantise

Row = tuple[object, ...]


def round_trips() -> Iterator[Row]:
    lenet = nn.Sequential(
        nn.Conv2d(1, 6, 5), nn.Conv2d(6, 16, 5), nn.Linear(400, 120), nn.Linear(120, 84), nn.Linear(84, 10)
    )
    models: dict[str, Callable[[], State]] = {
        "ResNet-50": lambda: load(RESNET50),
        "ResNet-50, bfloat16": lambda: load(RESNET50, torch.bfloat16),
        "ResNet-50, float16": lambda: load(RESNET50, torch.float16),
        "ResNet-50, channels_last": lambda: subjects.classifier(RESNET50, load(RESNET50)).state_dict(),
        "ResNet-50, 90% zeros": lambda: Prune(0.9)(load(RESNET50)),
        "ResNet-18": lambda: load(RESNET18),
        "GPT-2": lambda: load("openai-community/gpt2"),
        "Whisper tiny": lambda: load("openai/whisper-tiny"),
        "LeNet-5 (61,706 weights, untrained)": lenet.state_dict,
    }
    for name, make in models.items():
        model = make()
        original = cloned(model)
        receipt = sf.protect(model, key(), MESSAGE)
        report, contents = sf.verify(model, key()), receipt.open(key())
        zeros = all(torch.equal(model[name] == 0, original[name] == 0) for name in model)
        wrong = min(sf.verify(model, key(seed)).log10_p for seed in range(1, 21))
        sf.restore(model, key(), receipt if receipt.required else None)
        plan = contents.record.fingerprint
        yield (
            name,
            ", ".join(contents.marks),
            f"{plan.change:.1%}" if plan else "",
            report.intact and report.message == MESSAGE and zeros,
            bound(min(found.log10_p for found in report.evidence if found.mark != "seal")),
            bound(wrong),
            ("with the receipt" if receipt.required else "key alone")
            if subjects.identical(model, original)
            else "FAILED",
        )


def tampering() -> Iterator[Row]:
    original, chooser = load(RESNET50), random.Random(0)
    sf.protect(model := cloned(original), key(), MESSAGE)
    weights = sf.Weights(model)

    def anywhere(names: list[str]) -> tuple[str, int, int]:
        name = chooser.choice(names)
        return name, chooser.randrange(model[name].numel()), chooser.randrange(8 * model[name].element_size())

    # Where the fingerprint does not reach, a changed weight is a tag's carrier. The record's have a changed exponent.
    small = [name for name, tensor in model.items() if tensor.dim() > 1 and tensor.numel() < 100_000]
    tags = [
        (name, at, 0) for name in small for at in (model[name] != original[name]).flatten().nonzero()[:, 0].tolist()
    ]
    shrunk = {name: ((model[name] / original[name]).abs() < 0.1).flatten().nonzero()[:, 0] for name in model}
    hidden = [(name, at, chooser.randrange(32)) for name, found in shrunk.items() for at in found[::50].tolist()]
    flips = {
        "any weight": [anywhere([name for name in model if name.endswith(("weight", "bias"))]) for _ in range(500)],
        "carriers of tags": chooser.sample(tags, 150),
        "carriers of the record": chooser.sample(hidden, 150),
        "batch-norm buffers": [anywhere([name for name in model if "running" in name]) for _ in range(150)],
        "integer tensors": [anywhere([name for name in model if "tracked" in name]) for _ in range(50)],
    }
    for kind, places in flips.items():
        detected = placed = 0
        for name, element, bit in places:
            octets, block = (
                model[name].view(-1)[element : element + 1].view(torch.uint8),
                65536 // model[name].element_size(),
            )
            octets[bit // 8] ^= 1 << bit % 8
            report = sf.verify(weights, key())
            octets[bit // 8] ^= 1 << bit % 8
            detected += report.verdict == "changed"
            placed += [(change.tensor, change.start) for change in report.changes] == [(name, element // block * block)]
        yield kind, len(places), detected, placed


def robustness() -> Iterator[Row]:
    attacks: dict[str, Callable[[State], State]] = {
        "float16": Cast(torch.float16),
        "int8": Quantise(8),
        "int4": Quantise(4),
        "80% pruned": Prune(0.8),
        "90% pruned": Prune(0.9),
        "95% pruned": Prune(0.95),
        "a new head of 10 classes": lambda state: (
            state | {"fc.weight": torch.randn(10, 2048), "fc.bias": torch.zeros(10)}
        ),
        "a new head of 1,000 classes": lambda state: state | {"fc.weight": torch.randn(1000, 2048)},
        "a `backbone.` prefix": lambda state: {f"backbone.{name}": tensor for name, tensor in state.items()},
        "another key's mark on top": Overwrite(key(99)),
    }
    original, copies = load(RESNET50), []
    for seed in range(3):
        copies.append(cloned(original))
        sf.protect(copies[-1], key(seed), MESSAGE)
    for name, attack in attacks.items():
        reports = [sf.verify(attack(copy), key(seed)) for seed, copy in enumerate(copies)]
        control = sf.verify(attack(original), key())
        read = sum(report.message == MESSAGE for report in reports)
        yield name, f"{read} of 3", bound(max(report.evidence[0].log10_p for report in reports)), control.verdict


def wrong_keys() -> Iterator[Row]:
    sf.protect(model := load(RESNET50), key(), MESSAGE)
    weights: Any = sf.Weights(model)
    reports = [sf.verify(weights, key(seed)) for seed in range(1, 1001)]
    yield (
        len(reports),
        sum(r.owned for r in reports),
        f"{min(r.p_value for r in reports):.2g}",
        sum(r.p_value < 0.05 for r in reports),
    )


if __name__ == "__main__":
    torch.manual_seed(0)
    warnings.simplefilter("ignore", sf.ReceiptRequiredWarning)
    table(
        "Model | Marks | Largest change | Intact, message read, zeros kept | p without the seal "
        "| Least p, 20 wrong keys | Restored",
        round_trips(),
    )
    table("Bit flipped in | Flips | Detected | Own block alone blamed", tampering())
    table("Change | Message read | Worst p of the fingerprint | Unmarked control", robustness())
    table("Wrong keys | Owned | Least p | With p below 0.05", wrong_keys())
