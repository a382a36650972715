"""Options that say which network a checkpoint holds, and what input it takes."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from srdw_fast.vision.pixels import InputFormat

architecture_option = click.option(
    "--architecture",
    help="For a bare weight file: timm:NAME, torchvision:NAME, FILE.py:FUNCTION or MODULE:FUNCTION.",
)


def _numbers(kind: Callable[[str], Any], separator: str) -> Callable[..., tuple | None]:
    def parse(_context: click.Context, _parameter: click.Parameter, text: str | None) -> tuple | None:
        try:
            return None if text is None else tuple(map(kind, text.split(separator)))
        except ValueError:
            raise click.BadParameter(f"expected numbers joined by {separator!r}; found {text!r}") from None

    return parse


def format_options(command: Any) -> Any:
    command = click.option(
        "--std", callback=_numbers(float, ","), help="With --shape: like 0.229,0.224,0.225.  [default: 1]"
    )(command)
    command = click.option(
        "--mean", callback=_numbers(float, ","), help="With --shape: like 0.485,0.456,0.406.  [default: 0]"
    )(command)
    command = click.option(
        "--shape", callback=_numbers(int, "x"), help="The model's input, like 3x224x224, if it declares none."
    )(command)
    return command


def format_of(
    shape: tuple[int, ...] | None, mean: tuple[float, ...] | None, std: tuple[float, ...] | None
) -> "InputFormat | None":
    """The format that `format_options` describe, if any."""
    if (shape is None and (mean or std)) or (shape is not None and len(shape) != 3):
        raise click.UsageError("give --shape as CHANNELSxHEIGHTxWIDTH; --mean and --std need it")
    if shape is None:
        return None
    from srdw_fast.vision.pixels import InputFormat

    return InputFormat(shape[0], shape[1], shape[2], mean or (0.0,), std or (1.0,))
