"""What a payload of 13,260 bits costs ResNet-50, and whether it reads after attacks.

SRDW_FAST_DATA=FOLDER python -m bench.payload [MAX_CHANGE ...]
"""

import random
import sys
from collections.abc import Iterator

import torch

import srdw_fast as sf
from bench.protection import subjects
from bench.protection.subjects import MESSAGE, RESNET50, State

PAYLOAD = random.Random(0).randbytes(-(-13_260 // 8))
STEPS, RATE = 20, 1e-3


def predictions(state: State, images: torch.Tensor) -> torch.Tensor:
    model = subjects.classifier(RESNET50, state)
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        return torch.cat([model(batch).argmax(1) for batch in images.split(10)])


def attacked(state: State) -> Iterator[tuple[str, State]]:
    yield "None", state
    yield "bfloat16", sf.attacks.Cast(torch.bfloat16)(state)
    for bits in (8, 4):
        yield f"int{bits}", sf.attacks.Quantise(bits)(state)
    for amount in (0.4, 0.5, 0.6):
        yield f"Pruning of {amount:.0%}", sf.attacks.Prune(amount)(state)
    yield "A new head", state | {"fc.weight": torch.randn(7, 2048) * 0.01, "fc.bias": torch.zeros(7)}
    sf.protect(stolen := subjects.cloned(state), subjects.key(1), "Thief", payload=PAYLOAD[::-1])
    yield "Another key's marks and payload", stolen
    moved = subjects.fine_tuned_on_images(model := subjects.classifier(RESNET50, state), STEPS, RATE)
    yield f"{STEPS} steps of AdamW, moving weights by {moved:.0%}", model.state_dict()


def reads(state: State) -> Iterator[tuple[object, ...]]:
    for name, suspect in attacked(state):
        rate, found = sf.payload_error_rate(suspect, subjects.key(), PAYLOAD), sf.read_payload(suspect, subjects.key())
        yield name, f"{rate:.2%}", found == PAYLOAD, sf.verify(suspect, subjects.key()).message == MESSAGE


def main(allowances: list[float]) -> None:
    torch.manual_seed(0)
    original, key, (images, labels) = subjects.load(RESNET50), subjects.key(), subjects.imagenet()
    before = predictions(original, images)
    print(f"Top-1 of {len(labels):,} images: {(before == labels).float().mean():.1%}")
    print(sf.fingerprint_cost(original, key, len(PAYLOAD)))
    for allowance in allowances:
        receipt = sf.protect(state := subjects.cloned(original), key, MESSAGE, max_change=allowance, payload=PAYLOAD)
        after = predictions(state, images)
        sf.restore(restored := subjects.cloned(state), key, receipt if receipt.required else None)
        top1, changed = (f"{same.float().mean():.1%}" for same in (after == labels, after != before))
        subjects.table(
            "max_change | Top-1 | Predictions changed | Restored | Needs the receipt",
            [(allowance, top1, changed, subjects.identical(restored, original), receipt.required)],
        )
        subjects.table("Attack | Raw bit errors | Payload read | Message read", reads(state))


if __name__ == "__main__":
    main([float(value) for value in sys.argv[1:]] or [0.02, 0.04])
