"""Reads the fingerprint's message from the first of its readings that holds one."""

from srdw_fast.marks.fingerprint import pattern
from srdw_fast.protection.readers.interface import Case, Found
from srdw_fast.protection.report import convinces


def read(case: Case) -> Found:
    """The best pilot need not come with the message: a lean mark leaves alone the bins that read rightly already."""
    evidence, readings = case.recognition.evidence, case.recognition.readings
    held = pattern.first_summary(case.key, readings) if convinces(evidence.log10_p) else None
    return Found(evidence.log10_p, evidence.detail, held, readings[0])
