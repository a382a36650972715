"""Checks each launch of srdw_fast's kernels, and sends those for a GPU to the CUDA emulator."""

import ast
import ctypes
import os
import sys
import threading
from functools import partial, wraps
from pathlib import Path

import numpy as np
from torch.utils._pytree import tree_leaves

import srdw_fast
from pretend_gpu.events import counts, note
from pretend_gpu.memory import owners
from pretend_gpu.state import HOST, state
from pretend_gpu.streams import current_stream
from srdw_fast import _native
from srdw_fast.ops.tensors.table import _SPAN_WORDS

_ADDRESSES = range(1 << 40, 1 << 48)  # No count or setting is so large. A gradient's address may come negated.
_switching = threading.Lock()


def kernel_names():
    """The native functions that take a launch table."""
    stub = ast.parse(Path(srdw_fast.__file__).with_name("_native.pyi").read_text())
    functions = [node for node in stub.body if isinstance(node, ast.FunctionDef)]
    return [node.name for node in functions if any(argument.arg == "where" for argument in node.args.posonlyargs)]


def backend():
    return _native.host_backends()[0] if os.environ.get("PRETEND_FAST") else "cuda_emulator"


def replace():
    if "srdw_fast.ops.optimising.optimisers" in sys.modules:
        raise RuntimeError(
            "pretend GPU: install it before srdw_fast's optimisers are imported, which bind their kernels"
        )
    if backend() not in _native.host_backends():
        raise RuntimeError("pretend GPU: build with SRDW_FAST_CUDA_EMULATOR=ON, or set PRETEND_FAST=1")
    for name in kernel_names():
        setattr(_native, name, _checked(name, getattr(_native, name)))
    _native.CUDA_ARCHITECTURES = _native.CUDA_ARCHITECTURES or "pretend"
    _native.cuda_problem = lambda device: None


def _checked(name, kernel):
    @wraps(kernel)
    def launch(where, *arguments):
        spans, _, span_count, _, device, stream, _ = where
        if owners(_addresses(spans, span_count, arguments)) != {device}:
            raise RuntimeError(f"pretend GPU: {name} on device {device} got a foreign or freed address")
        if device == HOST:
            return kernel(where, *arguments)
        if stream != current_stream(device).cuda_stream:
            raise RuntimeError(f"pretend GPU: {name} was not launched on the current stream")
        note("launch")
        counts["launch " + name] += 1
        if name == "prune":
            note("wait")
        run = partial(_run, backend(), kernel, (*where[:4], HOST, 0, 1), arguments)
        return run() if state.graph is None else state.graph.record(run)

    return launch


def _addresses(spans, span_count, arguments):
    fields = np.frombuffer(ctypes.string_at(spans, 8 * _SPAN_WORDS * span_count), np.int64).reshape(-1, _SPAN_WORDS)
    numbers = [abs(leaf) for leaf in tree_leaves(arguments) if type(leaf) is int]
    return [spans, *fields[fields[:, 1] > 0, 0].tolist(), *(number for number in numbers if number in _ADDRESSES)]


def _run(chosen, kernel, where, arguments):
    with _switching:
        before = _native.host_backend()
        _native.use_host_backend(chosen)
        try:
            kernel(where, *arguments)
        finally:
            _native.use_host_backend(before)
