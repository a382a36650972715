"""Results as the plain values that `--json` prints."""

import os
from dataclasses import fields, is_dataclass
from typing import Any


def plain(value: Any) -> Any:
    """A result's fields, with lists for tuples and text for paths. Results inside it give their own `to_dict`."""
    if is_dataclass(value):
        return {field.name: _inner(getattr(value, field.name)) for field in fields(value)}
    return _inner(value)


def _inner(value: Any) -> Any:
    if is_dataclass(value):
        return value.to_dict() if hasattr(value, "to_dict") else plain(value)
    if isinstance(value, dict):
        return {name: _inner(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_inner, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value
