"""Mixed precision wherever the hardware has it, and full precision where outputs are compared.

torch has an old and a new way to set the precision of float32. Its `flags` and `set_flags` read the old one, which
raises once the new one has been used, and do not write back what they found. So nothing here calls them.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from srdw_fast.ops import torch_private


def fast_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where it runs natively, else float32. Emulated bfloat16 is far slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        native = device.type == "cpu" and torch_private.cpu_has_bfloat16()
    return torch.bfloat16 if native else torch.float32


def autocast(device: torch.device) -> torch.autocast:
    # A CUDA graph cannot hold autocast's cache of converted weights.
    enabled = fast_dtype(device) == torch.bfloat16
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled, cache_enabled=False)


@contextmanager
def exact_float32() -> Iterator[None]:
    """No product rounds to TF32 or bfloat16. cuDNN, which does so by default, is off."""
    backends: Any = torch.backends
    operations = backends.cuda.matmul, backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn
    with ExitStack() as undo:
        undo.callback(_switch, backends.cudnn, *_switch(backends.cudnn, False))
        for operation in operations:
            undo.callback(_set_precision, operation, operation.fp32_precision)
        if (old_style := _old_style_precision()) != "highest":  # Parts of torch insist that the two ways agree.
            undo.callback(torch.set_float32_matmul_precision, old_style)
            torch.set_float32_matmul_precision("highest")
        for operation in operations:
            if operation.fp32_precision not in ("none", "ieee"):
                operation.fp32_precision = "ieee"
        yield


@contextmanager
def precision_untouched() -> Iterator[None]:
    """For torch.export, which calls `set_flags` only to turn each back end off and on again."""
    with ExitStack() as undo:
        for backend in (torch.backends.cudnn, torch.backends.mkldnn):
            undo.callback(setattr, backend, "set_flags", backend.set_flags)
            backend.set_flags = partial(_switch, backend)  # type: ignore[attr-defined]
        yield


def _switch(backend: Any, enabled: bool) -> tuple[bool]:
    before, backend.enabled = backend.enabled, enabled
    return (before,)


def _old_style_precision() -> str:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # The new way is in use.
        return "highest"


def _set_precision(operation: Any, precision: str) -> None:
    """If the back end's setting gives this precision, the operation follows that again, as "none" makes it."""
    for value in ("none", precision):
        if operation.fp32_precision != precision:
            operation.fp32_precision = value
