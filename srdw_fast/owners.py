"""Recognises the owner's own files, which are never replaced or shipped.

The parsers accept only what is recognised here. Much that they refuse is recognised too: a damaged key is still secret.
"""

import re
from pathlib import Path

from srdw_fast import tables
from srdw_fast.stored import key_file
from srdw_fast.stored.magic import KEY_FORMAT, RECEIPT_MAGIC

SECRET_KEY, PUBLIC_KEY, RECEIPT, LEDGER = "a secret key", "a public key", "a receipt", "a ledger"
START_BYTES = 1 << 18  # a file is judged by so many

_LEDGER_COLUMNS = ("licensee", "copy", "model", "digest")
_LEDGER_ROW = re.compile(r"key:[0-9a-f]{16}\W.{0,200}srdw-fast ledger \d")
_ESCAPE = re.compile(r"\\u([0-9a-fA-F]{4})")
_SECRETS = [
    re.compile(rf"""{KEY_FORMAT}(?<=["']{KEY_FORMAT})\\?["']"""),
    re.compile(r"""secret\\?["']?\s*:\s*\\?["']?[0-9a-fA-F]{64}"""),
    # With the start of its body, since source code may hold the first line alone.
    re.compile(r"BEGIN [A-Z0-9 ]{0,30}PRIVATE KEY[A-Z ]{0,9}-+(?:\s|\\[rn])*(?:[A-Za-z0-9+/]{40}|[\w-]{1,30}: )"),
    re.compile(r"PuTTY-User-Key-File-\d+: "),
]


def owners_file(path: Path) -> str | None:
    """Says what a file is, if it is one of those that the owner must keep."""
    with path.open("rb") as file:
        return recognise(file.read(START_BYTES))


def recognise(data: bytes) -> str | None:
    """As `owners_file`, from a file's first START_BYTES."""
    if data.startswith(RECEIPT_MAGIC):
        return RECEIPT
    # All that is looked for is ASCII, which UTF-16 and UTF-32 only pad with zeros.
    text = data[:START_BYTES].replace(b"\0", b"").decode("utf-8-sig", "ignore")
    if tables.find_heading(tables.lines_of(text), _LEDGER_COLUMNS) or _LEDGER_ROW.search(text):
        return LEDGER
    text = _ESCAPE.sub(lambda escape: chr(int(escape[1], 16)), text)
    if any(pattern.search(text) for pattern in _SECRETS):
        return SECRET_KEY
    return PUBLIC_KEY if len(data) <= key_file.MAX_BYTES and "-----BEGIN PUBLIC KEY" in text else None
