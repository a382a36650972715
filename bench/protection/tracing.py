"""Tracing among 10,000 licensees: `SRDW_FAST_DATA=... python -m bench.protection.tracing`."""

import random
from collections.abc import Iterator

import torch

import srdw_fast as sf
from bench.protection import subjects
from bench.protection.subjects import RESNET50, State, bound, cloned, key, load, table
from srdw_fast.attacks import Prune, Quantise

NAMES = [f"Licensee {number:05}" for number in range(10_000)]
HEADINGS = "Leak | Owned | Leakers named | Innocents named | Worst p of those named"


def outcome(suspect: State, guilty: list[str]) -> tuple[object, ...]:
    found = sf.trace(suspect, key(), NAMES)
    caught = [one for one in found.licensees if one.name in guilty]
    worst = bound(max(one.log10_p for one in caught)) if caught else ""
    return found.report.owned, f"{len(caught)} of {len(guilty)}", len(found.licensees) - len(caught), worst


def leaks(original: State, copy: State, guilty: list[str]) -> Iterator[tuple[object, ...]]:
    for steps, rate in ((100, 1e-3), (100, 5e-3)):
        model = subjects.classifier(RESNET50, copy)
        moved = subjects.fine_tuned_on_images(model, steps, rate)
        yield (
            f"{steps} steps of AdamW at {rate:g} (matrices move {moved:.0%})",
            *outcome(model.state_dict(), guilty),
        )
    yield "int4", *outcome(Quantise(4)(copy), guilty)
    for amount in (0.8, 0.95):
        yield f"{amount:.0%} pruned", *outcome(Prune(amount)(copy), guilty)
    yield "the unmarked original", *outcome(original, [])


def innocents(original: State, trials: int = 1000) -> Iterator[tuple[object, ...]]:
    """Each trial has a new leaker, averaged in every second trial with the one before."""
    guilty, previous, caught, blamed = random.sample(NAMES, trials), cloned(original), 0, 0
    for trial, _ in enumerate(sf.marked_copies(original, key(), guilty)):
        for name, tensor in original.items():
            if trial % 2 and tensor.dim() > 1:
                previous[name].lerp_(tensor, 0.5)
            else:
                previous[name].copy_(tensor)
        named, leakers = (
            {one.name for one in sf.trace(previous, key(), NAMES).licensees},
            set(guilty[trial - trial % 2 : trial + 1]),
        )
        caught, blamed = caught + (leakers <= named), blamed + len(named - leakers)
    yield trials, caught, blamed


if __name__ == "__main__":
    random.seed(0)
    torch.manual_seed(0)
    state, leaker = load(RESNET50), random.sample(NAMES, 1)
    (theirs,) = [cloned(state) for _ in sf.marked_copies(state, key(), leaker)]
    table(HEADINGS, leaks(state, theirs, leaker))
    table("Trials | All leakers named | Innocents named", innocents(state))
