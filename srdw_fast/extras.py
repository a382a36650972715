"""Optional packages, imported where they are needed: `pyplot = require("matplotlib.pyplot")`."""

from importlib import import_module
from typing import Any

from srdw_fast.errors import InputError


def require(module: str, purpose: str = "this") -> Any:
    """The module, or an `InputError` that says what to install. A package that is installed but broken still raises."""
    package = module.partition(".")[0]
    try:
        import_module(package)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        raise InputError(f"{purpose} needs the optional package {package}: pip install {package}") from None
    return import_module(module)
