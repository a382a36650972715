"""One wrapper for each native kernel. `srdw_fast.reference` has a plain torch twin of each.

    sf.ops.embed_digits(model, "0110")
    sf.ops.extract_digits(model, 4)
    sf.ops.hash_blocks(model)
    sf.ops.prune(model, 0.5)

The names exported here are public. The modules also hold the kernels that only the marks use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from srdw_fast.ops.digits import embed_digits, extract_digits
from srdw_fast.ops.hashing import hash_blocks
from srdw_fast.ops.pruning import prune
from srdw_fast.ops.tensors.weights import Weights

if TYPE_CHECKING:
    from srdw_fast.ops.optimising.optimisers import MaskedAdam, MaskedSGD

__all__ = ["MaskedAdam", "MaskedSGD", "Weights", "embed_digits", "extract_digits", "hash_blocks", "prune"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("srdw_fast.ops.optimising.optimisers"), name)  # on first use, because it imports torch
