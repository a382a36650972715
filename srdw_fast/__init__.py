"""Prove ownership of a model, locate tampering and restore the original bit for bit.

import srdw_fast as sf

key = sf.Key.generate()
receipt = sf.protect(model, key, "Acme / licensee 17")
report = sf.verify(model, key)
sf.restore(model, key)
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from srdw_fast.errors import InputError, NoFingerprintWarning, ReceiptRequiredWarning, RestoreError, SrdwError

if TYPE_CHECKING:
    from srdw_fast import attacks, hidden, ops, reference, reproduction, srdw, transfer
    from srdw_fast.forensics.disputes import Claim, check_commitment, commit, settle
    from srdw_fast.forensics.examining import verify_checkpoint
    from srdw_fast.forensics.page import write_report
    from srdw_fast.forensics.payloads import payload_error_rate, read_payload
    from srdw_fast.forensics.tracing import trace
    from srdw_fast.keys import Key
    from srdw_fast.ops import MaskedAdam, MaskedSGD, Weights
    from srdw_fast.protection import (
        THRESHOLD,
        Change,
        Cost,
        Edit,
        Evidence,
        Receipt,
        Report,
        SealSettings,
        fingerprint_cost,
        protect,
        restore,
        verify,
    )
    from srdw_fast.protection.copies import marked_copies
    from srdw_fast.release.issuing import issue
    from srdw_fast.release.manifest import verify_signature
    from srdw_fast.release.marking import protect_checkpoint, restore_checkpoint

__all__ = [
    "THRESHOLD",
    "Change",
    "Claim",
    "Cost",
    "Edit",
    "Evidence",
    "InputError",
    "Key",
    "MaskedAdam",
    "MaskedSGD",
    "NoFingerprintWarning",
    "Receipt",
    "ReceiptRequiredWarning",
    "Report",
    "RestoreError",
    "SealSettings",
    "SrdwError",
    "Weights",
    "attacks",
    "check_commitment",
    "commit",
    "fingerprint_cost",
    "hidden",
    "issue",
    "marked_copies",
    "ops",
    "payload_error_rate",
    "protect",
    "protect_checkpoint",
    "read_payload",
    "reference",
    "reproduction",
    "restore",
    "restore_checkpoint",
    "settle",
    "srdw",
    "trace",
    "transfer",
    "verify",
    "verify_checkpoint",
    "verify_signature",
    "write_report",
]

# Names load on first use, so that the import is quick and file commands never load torch.
_HOMES = {
    "Key": "keys",
    "MaskedAdam": "ops",
    "MaskedSGD": "ops",
    "Weights": "ops",
    "THRESHOLD": "protection",
    "Change": "protection",
    "Cost": "protection",
    "fingerprint_cost": "protection",
    "Edit": "protection",
    "Evidence": "protection",
    "Receipt": "protection",
    "Report": "protection",
    "SealSettings": "protection",
    "protect": "protection",
    "restore": "protection",
    "verify": "protection",
    "marked_copies": "protection.copies",
    "protect_checkpoint": "release.marking",
    "restore_checkpoint": "release.marking",
    "verify_checkpoint": "forensics.examining",
    "verify_signature": "release.manifest",
    "read_payload": "forensics.payloads",
    "payload_error_rate": "forensics.payloads",
    "issue": "release.issuing",
    "trace": "forensics.tracing",
    "commit": "forensics.disputes",
    "check_commitment": "forensics.disputes",
    "settle": "forensics.disputes",
    "Claim": "forensics.disputes",
    "write_report": "forensics.page",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = import_module(f"{__name__}.{_HOMES.get(name, name)}")
    globals()[name] = getattr(module, name) if name in _HOMES else module
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
