"""Tracing among 10,000 licensees, and collusion: `SRDW_FAST_DATA=... python -m bench.protection.tracing`."""

import random
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

import srdw_fast as sf
from bench.clock import timed
from bench.protection import subjects
from bench.protection.subjects import RESNET50, State, bound, cloned, key, load, table
from srdw_fast.attacks import Average, Prune, Quantise, apply
from srdw_fast.stored.ledger import COLUMNS, key_label
from srdw_fast.stored.magic import LEDGER_FORMAT as FORMAT

NAMES = [f"Licensee {number:05}" for number in range(10_000)]
Mix = Callable[[torch.Tensor], torch.Tensor]


def mixed(copies: list[State], mix: Mix) -> State:
    """Each tensor from the stack of the colluders' versions of it."""
    return {n: mix(torch.stack([copy[n] for copy in copies])) if t.dim() > 1 else t for n, t in copies[0].items()}


def picked(stack: torch.Tensor, choice: torch.Tensor) -> torch.Tensor:
    return stack.gather(0, choice[None])[0]


def spoiled(stack: torch.Tensor, strength: float) -> torch.Tensor:
    """The copies' differences show the pattern's signs in each bin, up to one sign: add them with a random weight."""
    return stack.mean(0) + strength * (stack[0] - stack[1]) * torch.randn(stack.shape[1:]).sign()


MIXES: dict[str, Mix] = {
    "median": lambda stack: stack.median(0).values,
    "each weight from a random copy": lambda stack: picked(stack, torch.randint(len(stack), stack.shape[1:])),
    "each tensor from a random copy": lambda stack: stack[random.randrange(len(stack))],
    "smallest magnitude": lambda stack: picked(stack, stack.abs().argmin(0)),
    "midpoint of the extremes": lambda stack: (stack.amax(0) + stack.amin(0)) / 2,
    "average, plus 10 x the differences with random signs": lambda stack: spoiled(stack, 10),
    "first + second - third": lambda stack: stack[0] + stack[1] - stack[2],
    "average + 3 x (first - second)": lambda stack: stack.mean(0) + 3 * (stack[0] - stack[1]),
}


def outcome(suspect: State, guilty: list[str]) -> tuple[object, ...]:
    found = sf.trace(suspect, key(), NAMES)
    caught = [one for one in found.licensees if one.name in guilty]
    worst = bound(max(one.log10_p for one in caught)) if caught else ""
    return found.report.owned, f"{len(caught)} of {len(guilty)}", len(found.licensees) - len(caught), worst


def leaks(original: State, copies: list[State], guilty: list[str]) -> Iterator[tuple[object, ...]]:
    for steps, rate in ((100, 1e-3), (100, 5e-3)):
        model = subjects.classifier(RESNET50, copies[0])
        moved = subjects.fine_tuned_on_images(model, steps, rate)
        yield (
            f"{steps} steps of AdamW at {rate:g} (matrices move {moved:.0%})",
            *outcome(model.state_dict(), guilty[:1]),
        )
    yield "int4", *outcome(Quantise(4)(copies[0]), guilty[:1])
    for amount in (0.8, 0.95):
        yield f"{amount:.0%} pruned", *outcome(Prune(amount)(copies[0]), guilty[:1])
    for count in (2, 8, 16):
        yield f"{count} copies: average", *outcome(Average(copies[1:count])(copies[0]), guilty[:count])
    yield "4 copies: average", *outcome(Average(copies[1:4])(copies[0]), guilty[:4])
    for name, mix in MIXES.items():
        yield f"4 copies: {name}", *outcome(mixed(copies[:4], mix), guilty[:4])
    yield "4 copies: average, then int4", *outcome(apply(copies[0], Average(copies[1:4]), Quantise(4)), guilty[:4])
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


def timing(suspect: State) -> Iterator[tuple[object, ...]]:
    with tempfile.TemporaryDirectory() as folder:
        lines = [
            ",".join(COLUMNS),
            *(f"{name},copies/x,model:0,sha256:0,{key_label(key())},2027,{FORMAT}" for name in NAMES),
        ]
        (ledger := Path(folder, "ledger.csv")).write_text("\n".join(lines))
        for name, work in (
            ("verify", lambda: sf.verify(suspect, key())),
            ("trace", lambda: sf.trace(suspect, key(), ledger)),
        ):
            times = [timed(work).wall for _ in range(5)]
            yield name, f"{1e3 * sorted(times)[2]:.0f}"


if __name__ == "__main__":
    random.seed(0)
    torch.manual_seed(0)
    state, colluders = load(RESNET50), random.sample(NAMES, 16)
    theirs = [cloned(state) for _ in sf.marked_copies(state, key(), colluders)]
    table("Leak | Owned | Leakers named | Innocents named | Worst p of those named", leaks(state, theirs, colluders))
    table("Call on a pruned copy | ms", timing(Prune(0.8)(theirs[0])))
    table("Trials | All leakers named | Innocents named", innocents(state))
