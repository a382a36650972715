"""The check of a number that a user sets."""

import math
from numbers import Integral, Real
from typing import Any

from srdw_fast.errors import InputError


def check_number(
    name: str, value: Any, least: float, most: float = math.inf, whole: bool = False, above: bool = False
) -> None:
    """With `above`, `least` itself is refused. Infinity always is."""
    is_number = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
    if not is_number or not least <= value <= most or value == math.inf or (above and value == least):
        start = f"above {least:,}" if above else f"from {least:,}"
        end = f" to {most:,}" if most < math.inf else "" if above else " up"
        raise InputError(f"{name} must be a {'whole ' * whole}number {start}{end}; found {value!r}")
