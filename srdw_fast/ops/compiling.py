"""Keeps torch.compile out of code that hands raw addresses to kernels. A compiled caller's graph breaks at the call."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from srdw_fast.ops import torch_private

P = ParamSpec("P")
T = TypeVar("T")


def never_compiled(function: Callable[P, T]) -> Callable[P, T]:
    """As torch.compiler.disable, but it imports nothing: until the compiler is loaded, nothing is being compiled."""
    disabled: list[Callable[P, T]] = []

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if not disabled:
            if not torch_private.compiler_is_loaded():
                return function(*args, **kwargs)
            disabled.append(sys.modules["torch"].compiler.disable(function))
            # Or this wrapper would itself be compiled anew for each function and shape, until torch warns.
            torch_private.never_compile_frame(call)
        return disabled[0](*args, **kwargs)

    return call
