"""Every use of a private name of torch: the file to check when torch has a new release.

Importing it does not import torch.
"""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

    from torch import nn

F = TypeVar("F", bound=Callable[..., Any])


def compiler_is_loaded() -> bool:
    """`torch.compiler.is_compiling` tells only of this moment, and is false between a compiled function's graphs."""
    return "torch._dynamo" in sys.modules


def never_compile_frame(function: Callable[..., Any]) -> None:
    """Needs the compiler loaded. `torch.compiler.disable` makes a new function, and leaves this one as it is."""
    sys.modules["torch._dynamo.eval_frame"].skip_code(function.__code__)


def disable_compiler_lazily(function: F) -> F:
    """`torch.compiler.disable` would import the compiler at once, which takes over a second."""
    import torch

    return torch._disable_dynamo(function)  # type: ignore[return-value]


def cpu_has_bfloat16() -> bool:
    """`torch.backends.cpu.get_cpu_capability` says "AVX512" with and without the bfloat16 instructions."""
    import torch

    return torch.cpu._is_avx512_bf16_supported()


def release_capture_pool(device_index: int, pool: Any) -> None:
    """After a capture that CUDA rejected. Only `capture_end` does this in public, and it raises before it gets here."""
    import torch

    torch._C._cuda_endAllocateToPool(device_index, pool)
    torch._C._cuda_releasePool(device_index, pool)


def is_batch_norm(module: object) -> bool:
    """Batch norms of every rank, lazy, synchronised or a library's own, share no public base class."""
    from torch.nn.modules.batchnorm import _BatchNorm

    return isinstance(module, _BatchNorm)


def uncompiled(module: "nn.Module") -> "nn.Module":
    """The module that was given to `torch.compile`, whose wrapper has no public name for it."""
    inner = dict(module.named_children()).get("_orig_mod")
    return module if inner is None else uncompiled(inner)


def leaves(value: Any) -> list[Any]:
    """What nested containers hold. Libraries register their output classes with torch's private pytree alone."""
    from torch.utils._pytree import tree_leaves

    return tree_leaves(value)


def watching_operations(note: Callable[[Any, dict[str, Any], Any], None]) -> "AbstractContextManager[Any]":
    """Calls `note(operation, arguments, output)` after each ATen operation. The arguments have their schema's names.

    The public `TorchFunctionMode` sees Python's functions, and not the operations that they come down to.
    """
    from torch.utils._python_dispatch import TorchDispatchMode

    class Watcher(TorchDispatchMode):
        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # Otherwise the first call imports torch's compiler.

        def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
            output = func(*args, **(kwargs or {}))
            names = (item.name for item in func._schema.arguments)
            note(func, dict(zip(names, args, strict=False)) | (kwargs or {}), output)
            return output

    return Watcher()
