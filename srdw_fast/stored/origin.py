"""The note beside a ledger that says where the issued model lay."""

import json
from contextlib import suppress
from pathlib import Path

from srdw_fast.files import publish, read_limited, sync
from srdw_fast.stored.magic import ORIGIN_FORMAT

NAME = "origin.json"
_MAX_BYTES = 1 << 16


def write(ledger: Path, model: Path, stage: Path) -> None:
    path, data = ledger.with_name(NAME), json.dumps({"format": ORIGIN_FORMAT, "path": str(model.absolute())}).encode()
    if not path.is_file() or path.read_bytes() != data:
        (stage / NAME).write_bytes(data)
        sync(stage / NAME)
        publish(stage / NAME, path, overwrite=True)


def read(ledger: Path) -> Path | None:
    """None unless something still lies there. The note is only a hint, so a damaged one is no error."""
    with suppress(OSError, ValueError, TypeError, KeyError, RecursionError):
        path = Path(json.loads(read_limited(ledger.with_name(NAME), _MAX_BYTES, "a note"))["path"])
        return path if path.exists() else None
    return None
