"""protect, verify and restore, and the kernels that only they use."""

import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import Any

import numpy as np
import torch

import srdw_fast as sf
from bench.kernels import plain_torch
from bench.kernels.cases import Model
from bench.kernels.timing import OURS, Contender, require
from srdw_fast.marks.bearers.choosing import MIN_ELEMENTS
from srdw_fast.ops import elements, fingerprint, hashing, low_bits, survey
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.table import Span

PLAIN = "plain torch + blake3"
_STEPS = np.random.default_rng(0).integers(-20, 20, fingerprint.BINS)


def _spans(entries: Sequence[Entry], setting: int = 0, bits: int = 0) -> list[Span]:
    return [Span(entry, entry.format, seed, setting, bits=bits) for seed, entry in enumerate(entries)]


def _positions(entries: Sequence[Entry]) -> np.ndarray:
    return np.arange(0, sum(entry.count for entry in entries), 997)


# Each kernel with the arguments that it gets for some matrices.
KERNELS: dict[str, tuple[Callable, Callable[[Sequence[Entry]], tuple[Any, ...]]]] = {
    "read_fingerprint": (fingerprint.read_fingerprint, lambda own: (_spans(own, 4096),)),
    "shift_fingerprint": (fingerprint.shift_fingerprint, lambda own: (_spans(own, 4096), _STEPS)),
    "survey": (survey.survey, lambda own: (own,)),
    "find_edges": (elements.find_edges, lambda own: (_spans(own, 1 << own[0].format.mantissa - 2),)),
    "find_faint": (elements.find_faint, lambda own: (_spans(own, own[0].format.bias - 13), len(_positions(own)) * 8)),
    "gather": (elements.gather, lambda own: (own, _positions(own))),
    "scatter": (elements.scatter, lambda own: (own, _positions(own), _positions(own) % 999)),
    "exchange_low_bits": (low_bits.exchange_low_bits, lambda own: (_spans(own, bits=64), 0)),
    "hash_tiles": (hashing.hash_tiles, lambda own: (_spans(own), bytes(32))),
}


def kernel(name: str, model: Model) -> Iterator[Contender]:
    """The twins are slow, so the check covers the first rows of the first matrices."""
    function, arguments_for = KERNELS[name]
    heads = [tensor[:16] for tensor in model.tensors if tensor.ndim > 1][:4]
    outcomes = []
    for candidate in (function, getattr(sf.reference, name)):
        copies = [head.clone() for head in heads]
        result = candidate(*arguments_for(sf.Weights(copies).entries))
        pieces = result if isinstance(result, tuple) else (result,)
        outcomes.append(([np.asarray(piece).tolist() for piece in pieces], sf.ops.hash_blocks(copies).tolist()))
    require(outcomes[0] == outcomes[1], f"{name} equals its twin")
    arguments = arguments_for([entry for entry in model.weights.entries if len(entry.shape) > 1])
    yield Contender(OURS, lambda: lambda: function(*arguments))


class _Owner:
    """Keeps a model protected or plain, as the next timed call needs it."""

    def __init__(self, model: Model) -> None:
        self.model, self.key = model, sf.Key.generate()
        self.named = {f"layer{number}": tensor for number, tensor in enumerate(model.tensors)}

    def protect(self) -> None:
        with warnings.catch_warnings(action="ignore", category=sf.ReceiptRequiredWarning):
            self.receipt = sf.protect(self.named, self.key, "licensee 17")

    def protect_afresh(self) -> None:
        self.model.reset()
        self.protect()

    def verify(self) -> bool:
        report = sf.verify(self.named, self.key)
        return report.owned and report.intact and report.message == "licensee 17"

    def restore(self) -> None:
        sf.restore(self.named, self.key, self.receipt)


def further_copy(model: Model) -> Iterator[Contender]:
    """One turn of `marked_copies`, after the first."""
    if max(model.sizes) < MIN_ELEMENTS:
        return
    owner = _Owner(model)
    with closing(sf.marked_copies(owner.named, owner.key, (f"licensee {n}" for n in itertools.count(16)))) as copies:
        next(copies), next(copies)
        require(owner.verify(), "a further copy verifies")
        yield Contender(OURS, lambda: copies.__next__)


def protection(name: str, model: Model) -> Iterator[Contender]:
    """Through the public functions, on a mapping of tensors. Models too small to mark sit out."""
    if max(model.sizes) < MIN_ELEMENTS:
        return
    owner = _Owner(model)
    owner.protect()
    require(owner.verify(), "a protected model verifies")
    marked = sf.ops.hash_blocks(model.weights)
    if name == "restore":
        owner.restore()
        require(all(map(torch.equal, model.tensors, model.originals)), "restore gives back the original")
    before = {"protect": model.reset, "verify": lambda: None, "restore": owner.protect_afresh}[name]
    yield Contender(OURS, lambda: getattr(owner, name), before)
    if name == "restore" or model.device != "cpu":
        return

    def plainly() -> object:
        with plain_torch.in_place_of_kernels():
            return getattr(owner, name)()

    before()
    require(
        plainly() is not False and torch.equal(sf.ops.hash_blocks(model.weights), marked), f"torch can {name} alike"
    )
    yield Contender(PLAIN, lambda: plainly, before, warms_up=False)
