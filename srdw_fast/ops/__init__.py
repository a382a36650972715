"""One wrapper for each native kernel. `srdw_fast.reference` has a plain torch twin of each.

    sf.ops.embed_digits(model, "0110")
    sf.ops.extract_digits(model, 4)
    sf.ops.hash_blocks(model)

The names exported here are public. The modules also hold the kernels that only the marks use.
"""

from srdw_fast.ops.digits import embed_digits, extract_digits
from srdw_fast.ops.hashing import hash_blocks
from srdw_fast.ops.weights import Weights

__all__ = ["Weights", "embed_digits", "extract_digits", "hash_blocks"]
