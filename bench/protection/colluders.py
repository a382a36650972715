"""Colluders among 10,000 licensees of ResNet-50: `python -m bench.protection.colluders FIGURE.png`."""

import random
import sys
from collections.abc import Callable, Iterator

import matplotlib.pyplot as plt
import numpy as np
import torch

import srdw_fast as sf
from bench.protection.subjects import RESNET50, State, cloned, key, load, table
from bench.protection.tracing import HEADINGS, NAMES, outcome
from srdw_fast.attacks import Average, Quantise, apply
from srdw_fast.forensics import decoding
from srdw_fast.marks import names
from srdw_fast.marks.fingerprint import pattern

COUNTS = (2, 8, 16, 32, 48, 64, 80, 96, 128)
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


def averages(state: State, guilty: list[str], readings: list[np.ndarray]) -> Iterator[tuple[object, ...]]:
    """Also keeps each copy's reading."""
    total = {name: torch.zeros_like(tensor) for name, tensor in state.items() if tensor.is_floating_point()}
    for count, _ in enumerate(sf.marked_copies(state, key(), guilty), 1):
        entries = names.in_order(sf.Weights(state).read())[0]
        readings.append(pattern.read(entries, key(), pattern.slots(entries)).sums)
        for name, tensor in total.items():
            tensor += state[name]
        if count in COUNTS:
            mean = {name: tensor / count for name, tensor in total.items()}
            yield f"{count} copies: average", *outcome(mean, guilty[:count])
            if 32 <= count <= 80:
                yield f"{count} copies: average, then int8", *outcome(Quantise(8)(mean), guilty[:count])


def mixes(state: State, guilty: list[str]) -> Iterator[tuple[object, ...]]:
    copies = [cloned(state) for _ in sf.marked_copies(state, key(), guilty)]
    for name, mix in MIXES.items():
        yield f"4 copies: {name}", *outcome(mixed(copies, mix), guilty[: 3 if "third" in name else 4])
    yield "4 copies: average, then int4", *outcome(apply(copies[0], Average(copies[1:]), Quantise(4)), guilty)


def innocents(guilty: list[str], readings: list[np.ndarray], figure: str, trials: int = 1000) -> Iterator[tuple]:
    """Each trial mixes the readings of 2 to 24 real copies in random shares, and adds noise."""
    decoder, draw = decoding.Decoder(key(), NAMES), np.random.default_rng(0)
    rows, scores, leakers, caught, blamed = decoder._rows(slice(None)), [], 0, 0, 0
    for trial in range(trials):
        chosen = draw.choice(len(guilty), draw.integers(2, 25), replace=False)
        reading = draw.dirichlet(np.full(len(chosen), 4)) @ np.array(readings)[chosen]
        reading += 0.02 * readings[0].std() * draw.standard_normal(len(reading))
        named, involved = set(decoder.name([reading])[0]), {guilty[at] for at in chosen}
        leakers, caught, blamed = leakers + len(chosen), caught + len(named & involved), blamed + len(named - involved)
        if trial % 10 == 0:
            scores.append(np.delete(joint_scores(rows, reading), [NAMES.index(name) for name in involved]))
    plot(np.abs(np.concatenate(scores)), figure)
    yield trials, f"{caught:,} of {leakers:,}", blamed


def joint_scores(rows: np.ndarray, reading: np.ndarray) -> np.ndarray:
    """Every name's. For one that is never picked, the fit without it is the fit with all."""
    halves = reading[pattern.COPY], reading[pattern.MESSAGE][:256]
    even = np.concatenate([half / half.std() for half in halves]).astype(np.float32)
    (left,) = decoding._fit(rows, even, np.empty(0, np.int64))[1]
    scores = rows @ left / np.linalg.norm(left)
    picked, _, both = decoding._jointly(rows, even)
    scores[picked] = both
    return scores


def plot(scores: np.ndarray, path: str) -> None:
    levels = np.linspace(0, 6, 121)
    figure, axes = plt.subplots(figsize=(5.5, 3.4), layout="constrained")
    axes.semilogy(levels, np.minimum(1, 2 * np.exp(-(levels**2) / 2)), "k--", label="the bound")
    seen = 1 - np.sort(scores).searchsorted(levels) / len(scores)
    axes.semilogy(levels[seen > 0], seen[seen > 0], label=f"{len(scores):,} innocents among colluders")
    axes.set(xlabel="|z| on what the other names leave", ylabel="share at least this high")
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    random.seed(0)
    torch.manual_seed(0)
    model, colluders, read = load(RESNET50), random.sample(NAMES, max(COUNTS)), list[np.ndarray]()
    table(HEADINGS, [*averages(model, colluders, read), *mixes(model, colluders[:4])])
    table("Trials | Leakers named | Innocents named", innocents(colluders, read, sys.argv[1]))
