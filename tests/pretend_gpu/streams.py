"""Streams, on which all work is done at once, and graphs, which replay what they recorded."""

import contextlib

import torch
from torch.utils._python_dispatch import _disable_current_modes

from pretend_gpu.events import counts
from pretend_gpu.memory import tensors_in
from pretend_gpu.state import changed, number, state, without_functions


class Stream:
    def __init__(self, device=None, default=False):
        self.index = number(device)
        self.cuda_stream = 0 if default else id(self)
        counts["stream"] += not default

    def wait_stream(self, stream):
        pass

    def synchronize(self):
        pass


def current_stream(device=None):
    index = number(device)
    return state.streams.get(index) or Stream(index, default=True)


def on_stream(stream):
    return changed(streams=state.streams | {stream.index: stream}, current=stream.index)


class CUDAGraph:
    """A capture has to run its operators to learn their results' shapes, so it undoes their writes when it ends."""

    def __init__(self):
        self._steps, self._overwritten = [], []

    def will_write(self, tensors):
        self._overwritten += [(tensor.detach(), tensor.clone()) for tensor in tensors]

    def record(self, step, outputs=()):
        """A replay copies the tensors that step() returns into `outputs`, but for those that are None."""
        self._steps.append((step, outputs))

    def capture_begin(self, pool=None, capture_error_mode="global"):
        if not current_stream().cuda_stream:
            raise RuntimeError("pretend GPU: CUDA graphs must be captured on a non-default stream")
        counts["capture"] += 1
        state.graph = self

    def capture_end(self):
        state.graph = None
        with without_functions(), _disable_current_modes(), torch.no_grad():
            while self._overwritten:
                tensor, before = self._overwritten.pop()
                tensor.data.copy_(before)

    def replay(self):
        counts["replay"] += 1
        counts["replayed op"] += len(self._steps)
        with without_functions(), _disable_current_modes(), torch.no_grad(), torch._C._DisableAutocast():
            for step, outputs in self._steps:
                for kept, new in zip(outputs, tensors_in(step()), strict=True):
                    if kept is not None:
                        kept.copy_(new)


@contextlib.contextmanager
def capturing(graph, pool=None, stream=None, capture_error_mode="global"):
    with on_stream(stream or Stream()):
        graph.capture_begin()
        try:
            yield
        finally:
            graph.capture_end()
