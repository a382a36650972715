"""What each thread is in the middle of."""

import contextlib
import threading

import torch

HOST = -1
GPU_COUNT = 2

without_functions = torch._C.DisableTorchFunction


class State(threading.local):
    def __init__(self):
        self.current = 0  # the current GPU
        self.streams = {}  # each GPU's current stream, unless that is the default one
        self.graph = None  # the graph that is being captured
        self.sync_mode = "default"
        # The function mode tells the dispatch mode what the call in progress asked for.
        self.forced = None  # the device that it names
        self.ambient = HOST  # the device of its tensors
        self.lenient = False  # torch makes tensors of its own in it, which bear no tag
        self.makes_constants = False  # it is Python that calls torch.tensor(..., device=...) past the function mode
        self.raw_copy = False  # it is an exported graph's transfer


state = State()


@contextlib.contextmanager
def changed(**values):
    old = {name: getattr(state, name) for name in values}
    vars(state).update(values)
    try:
        yield
    finally:
        vars(state).update(old)


def number(device):
    """The GPU's index, HOST for the CPU, or None for any other device. No device means the current GPU."""
    if device is None:
        return state.current
    with without_functions():
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type != "cuda":
        return HOST if device.type == "cpu" else None
    index = state.current if device.index is None else device.index
    if index >= GPU_COUNT:
        raise RuntimeError("pretend GPU: CUDA error: invalid device ordinal")
    return index
