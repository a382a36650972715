"""Replay a training step as one CUDA graph: above the cut its kernels are so small that launching them is the cost."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from srdw_fast.errors import first_line
from srdw_fast.ops import torch_private

Step = Callable[[], Sequence[Tensor]]

_abandoned: list[Any] = []
"""Graphs whose capture failed. torch's allocator of pinned memory may still point at them, so they are never freed."""


def replayable(step: Step, device: torch.device) -> Step:
    """A function that replays `step` and returns the same tensors, refilled; or `step`, if it cannot be captured.

    `step` must be safe to run extra times or partly, and read only tensors that are updated in place.
    """
    if device.type != "cuda":
        return step
    with torch.cuda.device(device), _side_stream():
        step()  # Libraries allocate and pick algorithms on first use, which a capture forbids.
        try:
            with _refusing_waits():  # A wait would spoil the capture, and torch recovers badly from that.
                step(), step()
            graph, results = _capture(step)
        except RuntimeError as error:
            reason = first_line(error)
            warnings.warn(f"the model cannot run as a CUDA graph, so its steps are slower: {reason}", stacklevel=2)
            return step

    def replay() -> Sequence[Tensor]:
        graph.replay()
        return results

    return replay


@contextmanager
def _side_stream() -> Iterator[None]:
    """It also brings back the caller's stream, which `torch.cuda.graph` does not after a failure."""
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    side.wait_stream(main)
    try:
        with torch.cuda.stream(side):
            yield
    finally:
        main.wait_stream(side)


@contextmanager
def _refusing_waits() -> Iterator[None]:
    """Reading a value, or copying from or to the host, raises a RuntimeError."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode does not see every wait
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def _capture(step: Step) -> tuple[torch.cuda.CUDAGraph, Sequence[Tensor]]:
    graph, pool, stream = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle(), torch.cuda.current_stream()
    try:
        # In the default mode, another thread that pins memory or polls NCCL would spoil the capture.
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            return graph, step()
    except RuntimeError:
        _abandoned.append(graph)
        _recover(pool, stream)
        raise


def _recover(pool: Any, stream: torch.cuda.Stream) -> None:
    """When CUDA rejects a capture, torch 2.11 leaves its allocator and its generator believing that it goes on."""
    index = torch.cuda.current_device()
    with suppress(RuntimeError):  # The pool was closed already.
        torch_private.release_capture_pool(index, pool)
    # Only a capture that ends well lets the generator draw outside one again.
    with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream, capture_error_mode="thread_local"):
        torch.zeros(1, device=torch.device("cuda", index))
