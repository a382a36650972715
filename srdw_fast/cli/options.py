"""Options that several commands share."""

from pathlib import Path
from typing import Any

import click

from srdw_fast.files import read_limited
from srdw_fast.keys import Key

PATH = click.Path(path_type=Path, readable=False)
_INPUTS = "srdw_fast.inputs"


def load_key(context: click.Context, _parameter: click.Parameter, path: Path | None) -> Any:
    return None if path is None else Key.load(_input(context, path))


def given_files() -> list[Path]:
    """The key and payload files of this command, which must never be shipped."""
    return click.get_current_context().meta.get(_INPUTS, [])


def _input(context: click.Context, path: Path) -> Path:
    context.meta.setdefault(_INPUTS, []).append(path)
    return path


def load_payload(path: Path | None) -> bytes | None:
    from srdw_fast.marks.fingerprint.payloads import MAX_BYTES

    return None if path is None else read_limited(_input(click.get_current_context(), path), MAX_BYTES, "a payload")


def payload_for(output: Path, path: Path | None) -> bytes | None:
    """The payload to embed in OUTPUT. Its file is an input, so nothing that `protect` writes may replace it."""
    from srdw_fast.release.outputs import check_apart

    for suffix in ("", ".receipt", ".sig"):
        check_apart(Path(f"{output}{suffix}"), [path] if path else [])
    return load_payload(path)


key_option = click.option("--key", type=PATH, required=True, callback=load_key, help="The owner's secret key file.")
device_option = click.option("--device", help="cpu, cuda or cuda:N.  [default: a GPU if one can be used]")
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
force_option = click.option("--force", is_flag=True, help="Replace existing outputs (never an input or a key).")
receipt_option = click.option("--receipt", type=PATH, help="The receipt that was written with the marked model.")
include_option = click.option(
    "--include", multiple=True, metavar="PATTERN", help="Also ship these files of the folder. It may be repeated."
)
original_option = click.option("--original", metavar="MODEL", help="The unmarked model: it undoes permuted units.")
