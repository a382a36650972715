"""Reads the digit mark at every guess of its tensor and decimal."""

import numpy as np

from srdw_fast.marks import chance, codes, digits
from srdw_fast.protection.readers.interface import Case, Found
from srdw_fast.protection.report import convinces


def read(case: Case) -> Found:
    pilot, guesses = digits.pilot(case.key), digits.read(case.entries, case.key)
    scored = [(chance.correlation(signs[digits.PILOT], pilot)[1], signs) for signs in guesses]
    best, signs = min(scored, key=lambda item: item[0], default=(0.0, np.zeros(digits.MESSAGE.stop)))
    right, count = int((signs[digits.PILOT] == pilot).sum()), np.count_nonzero(signs[digits.PILOT])
    log10_p = chance.among(best, max(digits.TRIES, len(scored)))
    held = codes.decode(case.key, signs[digits.MESSAGE]) if convinces(log10_p) else None
    return Found(log10_p, f"{right} of {count} pilot digits are right", held)
