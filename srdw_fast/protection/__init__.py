"""Protect, verify and restore: the order of the marks, receipts and reports."""

from srdw_fast.marks.changes import Change
from srdw_fast.marks.fingerprint.planning import Cost
from srdw_fast.marks.seal.sealing import SealSettings
from srdw_fast.protection.applying.edits import Edit
from srdw_fast.protection.applying.protecting import fingerprint_cost, protect
from srdw_fast.protection.receipt import Receipt
from srdw_fast.protection.report import THRESHOLD, Evidence, Match, Report
from srdw_fast.protection.restoring import restore

__all__ = [
    "THRESHOLD",
    "Change",
    "Cost",
    "Edit",
    "Evidence",
    "Match",
    "Receipt",
    "Report",
    "SealSettings",
    "fingerprint_cost",
    "protect",
    "restore",
]
