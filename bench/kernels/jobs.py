"""Every job by name. A job checks the library's result on a model, and then offers the contenders to time."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

import srdw_fast as sf
from bench.clock import Call
from bench.kernels import digits, hashing, marks, optimisers, pruning
from bench.kernels.cases import Model
from bench.kernels.timing import OURS, Contender

LIMITS, COPY, READ = "limits", "device copy", "one read"


def _limits(model: Model) -> Iterator[Contender]:
    """The same bytes in one array: copied by torch, and summed as float32."""
    words = torch.ones(model.nbytes // 4, device=model.device)

    def copy() -> Call:
        return partial(torch.zeros_like(words).copy_, words)

    yield Contender(COPY, copy)
    yield Contender(READ, lambda: words.sum)


JOBS: dict[str, Callable[[Model], Iterator[Contender]]] = {
    LIMITS: _limits,
    "Weights": lambda model: iter([Contender(OURS, lambda: partial(sf.Weights, model.tensors))]),
    "embed_digits": digits.embed_digits,
    "extract_digits": digits.extract_digits,
    "hash_blocks": hashing.hash_blocks,
    "hash_blocks_4k": hashing.hash_blocks_4k,
    "prune": pruning.prune,
    "prune_per_tensor": pruning.prune_per_tensor,
    "masked_adam": partial(optimisers.masked_step, "Adam", 0.0005),
    "masked_adam_half": partial(optimisers.masked_step, "Adam", 0.5),
    "masked_adam_dense": partial(optimisers.masked_step, "Adam", 1),
    "masked_sgd": partial(optimisers.masked_step, "SGD", 0.0005),
    **{name: partial(marks.kernel, name) for name in marks.KERNELS},
    **{name: partial(marks.protection, name) for name in ("protect", "verify", "restore")},
    "further_copy": marks.further_copy,
}
