"""Plain torch twins of the native kernels. They are oracles for tests and peers for benchmarks, never fallbacks."""

from srdw_fast.reference.digits import embed_digits, extract_digits
from srdw_fast.reference.elements import exchange_low_bits, find_edges, find_faint, gather, scatter, survey
from srdw_fast.reference.fingerprint import read_fingerprint, shift_fingerprint
from srdw_fast.reference.gradients import bin_gradient
from srdw_fast.reference.hashing import hash_blocks, hash_tiles
from srdw_fast.reference.optimisers import MaskedAdam, MaskedSGD
from srdw_fast.reference.pressing import press
from srdw_fast.reference.pruning import prune

__all__ = [
    "MaskedAdam",
    "MaskedSGD",
    "bin_gradient",
    "embed_digits",
    "exchange_low_bits",
    "extract_digits",
    "find_edges",
    "find_faint",
    "gather",
    "hash_blocks",
    "hash_tiles",
    "press",
    "prune",
    "read_fingerprint",
    "scatter",
    "shift_fingerprint",
    "survey",
]
