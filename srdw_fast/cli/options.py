"""Options that several commands share."""

import os
import sys
from collections.abc import Callable
from functools import partial, wraps
from pathlib import Path
from typing import Any

import click

from srdw_fast.errors import InputError
from srdw_fast.files import read_limited
from srdw_fast.keys import PASSPHRASE_VARIABLE, Key, read_key_file, refuse_secret
from srdw_fast.stored import key_file

PATH = click.Path(path_type=Path, readable=False)
_INPUTS = "srdw_fast.inputs"


def load_key(context: click.Context, _parameter: click.Parameter | None, path: Path | None) -> Any:
    """From a file, from the variable that env:NAME names, or from the standard input for "-"."""
    if path is None:
        return None
    text: str | bytes
    if (source := str(path)) == "-":
        source, text = "the standard input", sys.stdin.buffer.read(key_file.MAX_BYTES + 1)
    elif source.startswith("env:"):
        refuse_secret(source)
        if not (text := os.environ.get(source.removeprefix("env:"), "")):
            raise InputError(f"{source} names an environment variable that is not set, or is empty")
    else:
        text = read_key_file(_input(context, path), "a key file")
    return Key.from_text(text, partial(ask_passphrase, source), source=source)


def ask_passphrase(source: str, new: bool = False) -> str:
    """From the environment, or else from a terminal. It is never an argument, since other users can see those."""
    if passphrase := os.environ.get(PASSPHRASE_VARIABLE):
        return passphrase
    if not sys.stderr.isatty():
        raise InputError(f"{source} needs a passphrase: put it in {PASSPHRASE_VARIABLE}, or type it at a terminal")
    return click.prompt(f"Passphrase for {source}", hide_input=True, confirmation_prompt=new, err=True)


def given_files() -> list[Path]:
    """The key and payload files of this command, which must never be shipped."""
    return click.get_current_context().meta.get(_INPUTS, [])


def _input(context: click.Context, path: Path) -> Path:
    context.meta.setdefault(_INPUTS, []).append(path)
    return path


def load_payload(path: Path | None) -> bytes | None:
    from srdw_fast.marks.fingerprint.payloads import MAX_BYTES

    return None if path is None else read_limited(_input(click.get_current_context(), path), MAX_BYTES, "a payload")


def _payload_for(output: Path, path: Path | None) -> bytes | None:
    """The payload to embed in OUTPUT. Its file is an input, so nothing that `protect` writes may replace it."""
    from srdw_fast.release.outputs import check_apart

    for suffix in ("", ".receipt", ".sig"):
        check_apart(Path(f"{output}{suffix}"), [path] if path else [])
    return load_payload(path)


def _seal(given: tuple[str, ...]) -> Any:
    from srdw_fast.marks.seal.sealing import SealSettings

    settings: dict[str, Any] = {"chunks": {}}
    for name, _, count in (text.rpartition("=") for text in given):
        if not count.isdecimal():
            raise InputError(f"--seal takes the bytes in a block, or TENSOR=BLOCKS, but {count!r} is no whole number")
        (settings["chunks"] if name else settings)[name or "block_bytes"] = int(count)
    return SealSettings(**settings) if given else None


def mark_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """The options of every command that marks. It gets them as `options`, the library's keyword arguments."""

    @click.option(
        "--max-change",
        type=float,
        help="The relative change of the weights that the fingerprint may cost. More lets a small model hold the "
        "message.  [default: 0.04, unless the command measures it or the model has its own]",
    )
    @click.option("--payload", type=PATH, help="A file of up to 4,096 bytes to embed, for `srdw-fast payload`.")
    @click.option(
        "--seal",
        multiple=True,
        metavar="BYTES|TENSOR=BLOCKS",
        help="How finely tampering is located: a block's bytes, or one tensor's count of blocks.  [default: 65536]",
    )
    @click.option(
        "--exclude", multiple=True, metavar="PATTERN", help="Tensors that must keep their values, such as '*.codebook'."
    )
    @wraps(command)
    def with_options(
        max_change: float | None, payload: Path | None, seal: tuple[str, ...], exclude: tuple[str, ...], **rest: Any
    ) -> Any:
        options = {"max_change": max_change, "payload": _payload_for(rest["output"], payload), "seal": _seal(seal)}
        return command(options=options | {"exclude": exclude}, **rest)

    return with_options


min_change_option = click.option(
    "--min-change",
    type=float,
    help="Raise the fingerprint until it costs this relative change, so that fewer answers trace a service.  "
    "[default: 0, unless the model has its own]",
)
key_option = click.option(
    "--key",
    type=PATH,
    required=True,
    callback=load_key,
    help="The owner's secret key: a file, env:VARIABLE, or - for the standard input.",
)
product_option = click.option("--product", help="The product that the signature names.  [default: the model's name]")
device_option = click.option("--device", help="cpu, cuda or cuda:N.  [default: a GPU if one can be used]")
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
force_option = click.option("--force", is_flag=True, help="Replace existing outputs (never an input or a key).")
receipt_option = click.option("--receipt", type=PATH, help="The receipt that was written with the marked model.")
include_option = click.option(
    "--include", multiple=True, metavar="PATTERN", help="Also ship these files of the folder. It may be repeated."
)
base_option = click.option("--base", metavar="MODEL", help="The public model of which yours is a fine-tune.")
original_option = click.option("--original", metavar="MODEL", help="The unmarked model: it undoes permuted units.")
