"""Prove ownership of a model, locate tampering and restore the original bit for bit.

import srdw_fast as sf

key = sf.Key.generate()
receipt = sf.protect(model, key, "Acme / licensee 17")
report = sf.verify(model, key)
sf.restore(model, key)
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from srdw_fast.errors import InputError, SrdwError

if TYPE_CHECKING:
    from srdw_fast import hidden, ops, reference, srdw
    from srdw_fast.ops import Weights

__all__ = ["InputError", "SrdwError", "Weights", "hidden", "ops", "reference", "srdw"]

# Names load on first use, so that the import is quick and file commands never load torch.
_HOMES = {
    "Weights": "ops",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = import_module(f"{__name__}.{_HOMES.get(name, name)}")
    globals()[name] = getattr(module, name) if name in _HOMES else module
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
