"""Prove ownership of a model, locate tampering and restore the original bit for bit.

import srdw_fast as sf

key = sf.Key.generate()
receipt = sf.protect(model, key, "Acme / licensee 17")
report = sf.verify(model, key)
sf.restore(model, key)
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from srdw_fast.errors import (
    InputError,
    MarkWarning,
    NoFingerprintWarning,
    NoRoomError,
    ReceiptRequiredWarning,
    RestoreError,
    SrdwError,
    WrongReceiptError,
)

if TYPE_CHECKING:
    from srdw_fast import attacks, hidden, ops, reference, reproduction, srdw, transfer
    from srdw_fast.forensics.answers.services.asking import Asked, ask
    from srdw_fast.forensics.answers.services.language import trace_transcript
    from srdw_fast.forensics.answers.services.sheets import read_answers
    from srdw_fast.forensics.answers.tracing import trace_answers
    from srdw_fast.forensics.answers.verdicts import AnswerTrace
    from srdw_fast.forensics.disputes import Claim, Ruling, check_commitment, commit, settle
    from srdw_fast.forensics.examining import verify
    from srdw_fast.forensics.examining import verify as verify_checkpoint
    from srdw_fast.forensics.page import write_report
    from srdw_fast.forensics.payloads import payload_error_rate, read_payload
    from srdw_fast.forensics.scanning import Scanned, scan
    from srdw_fast.forensics.tracing import Suspect, Trace, trace
    from srdw_fast.keys import Key
    from srdw_fast.ops import MaskedAdam, MaskedSGD, Weights
    from srdw_fast.protection import THRESHOLD, Change, Cost, Edit, Evidence, Match, Receipt, Report, SealSettings
    from srdw_fast.protection.applying.copies import marked_copies
    from srdw_fast.release.checking import SignatureReport, verify_signature
    from srdw_fast.release.copies.issuing import Issued, issue
    from srdw_fast.release.copies.streaming import CopyStream, open_copy
    from srdw_fast.release.marking import Protected, protect_checkpoint, restore_checkpoint
    from srdw_fast.release.models import fingerprint_cost, protect, restore
    from srdw_fast.release.signing import Signed, sign
    from srdw_fast.stored.ledger import Row

    __version__: str

__all__ = [
    "THRESHOLD",
    "AnswerTrace",
    "Asked",
    "Change",
    "Claim",
    "CopyStream",
    "Cost",
    "Edit",
    "Evidence",
    "InputError",
    "Issued",
    "Key",
    "MarkWarning",
    "MaskedAdam",
    "MaskedSGD",
    "Match",
    "NoFingerprintWarning",
    "NoRoomError",
    "Protected",
    "Receipt",
    "ReceiptRequiredWarning",
    "Report",
    "RestoreError",
    "Row",
    "Ruling",
    "Scanned",
    "SealSettings",
    "SignatureReport",
    "Signed",
    "SrdwError",
    "Suspect",
    "Trace",
    "Weights",
    "WrongReceiptError",
    "__version__",
    "ask",
    "attacks",
    "check_commitment",
    "commit",
    "fingerprint_cost",
    "hidden",
    "issue",
    "marked_copies",
    "open_copy",
    "ops",
    "payload_error_rate",
    "protect",
    "protect_checkpoint",
    "read_answers",
    "read_payload",
    "reference",
    "reproduction",
    "restore",
    "restore_checkpoint",
    "scan",
    "settle",
    "sign",
    "srdw",
    "trace",
    "trace_answers",
    "trace_transcript",
    "transfer",
    "verify",
    "verify_checkpoint",
    "verify_signature",
    "write_report",
]

# Names load on first use, so that the import is quick and file commands never load torch.
_NAMES = {
    "forensics.answers.services.asking": "Asked ask",
    "forensics.answers.services.language": "trace_transcript",
    "forensics.answers.services.sheets": "read_answers",
    "forensics.answers.tracing": "trace_answers",
    "forensics.answers.verdicts": "AnswerTrace",
    "forensics.disputes": "Claim Ruling check_commitment commit settle",
    "forensics.examining": "verify",
    "forensics.page": "write_report",
    "forensics.payloads": "payload_error_rate read_payload",
    "forensics.scanning": "Scanned scan",
    "forensics.tracing": "Suspect Trace trace",
    "keys": "Key",
    "ops": "MaskedAdam MaskedSGD Weights",
    "protection": "THRESHOLD Change Cost Edit Evidence Match Receipt Report SealSettings",
    "protection.applying.copies": "marked_copies",
    "release.copies.issuing": "Issued issue",
    "stored.ledger": "Row",
    "release.checking": "SignatureReport verify_signature",
    "release.copies.streaming": "CopyStream open_copy",
    "release.signing": "Signed sign",
    "release.marking": "Protected protect_checkpoint restore_checkpoint",
    "release.models": "fingerprint_cost protect restore",
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names.split()}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name == "__version__":
        value = import_module("importlib.metadata").version("srdw-fast")
    elif name == "verify_checkpoint":
        value = __getattr__("verify")
    else:
        module = import_module(f"{__name__}.{_HOMES.get(name, name)}")
        value = getattr(module, name) if name in _HOMES else module
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
