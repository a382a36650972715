"""Reads the fingerprint's message from the best of its readings."""

from srdw_fast.marks import codes
from srdw_fast.marks.fingerprint import pattern
from srdw_fast.protection.readers.interface import Case, Found
from srdw_fast.protection.report import convinces


def read(case: Case) -> Found:
    evidence, sums = case.recognition.evidence, case.recognition.sums
    held = codes.decode(case.key, sums[pattern.MESSAGE]) if convinces(evidence.log10_p) else None
    return Found(evidence.log10_p, evidence.detail, held, sums)
