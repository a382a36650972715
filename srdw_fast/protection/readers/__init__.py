"""The list of the marks' readers. The verdict takes the best of them, so its bound is multiplied by their number.

A new mark is a file with a `read(case)` and a row here. A new version of a mark is a further row, and the old row
stays, since models that bear the old version must still be read.
"""

import numpy as np

from srdw_fast.marks import chance
from srdw_fast.protection.readers import digits, fingerprint, low_rank, scales, seal
from srdw_fast.protection.readers.interface import Case, Reader
from srdw_fast.protection.report import Evidence

READERS = (
    Reader("fingerprint", 1, fingerprint.read),
    Reader(low_rank.MARK, 1, low_rank.read),
    Reader(scales.MARK, 1, scales.read, fallback=True),
    Reader("digits", 1, digits.read, fallback=True),
    Reader("seal", 1, seal.read),
)


def read_all(case: Case) -> tuple[float, tuple[Evidence, ...], bytes | None, list[np.ndarray]]:
    """The bound, the evidence, the first summary of a message, and the bins. A reader passed over counts too."""
    evidence, held, readings = [], None, []
    for reader in READERS:
        if not (reader.fallback and held) and (found := reader.read(case)):
            evidence.append(Evidence(reader.mark, found.log10_p, found.detail))
            held = held or found.held
            readings += [] if found.sums is None else [found.sums]
    return chance.among(min(one.log10_p for one in evidence), len(READERS)), tuple(evidence), held, readings
