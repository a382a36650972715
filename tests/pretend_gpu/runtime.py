"""Stand-ins for torch.cuda, and for the other parts of torch that would look for a real GPU."""

import importlib
import os

import torch
from torch.utils._python_dispatch import _disable_current_modes

from pretend_gpu import streams
from pretend_gpu.events import note
from pretend_gpu.memory import place, tensors_in
from pretend_gpu.randomness import Generator, default_generators
from pretend_gpu.state import GPU_COUNT, HOST, changed, number, state

_export = torch.export.export

_CUDA = {
    "is_available": lambda: True,
    "device_count": lambda: GPU_COUNT,
    "current_device": lambda: state.current,
    "set_device": lambda device: setattr(state, "current", number(device)),
    "device": lambda device: changed(current=number(device)),
    "get_device_capability": lambda device=None: (9, 0) if os.environ.get("PRETEND_BF16") else (7, 5),
    "get_device_name": lambda device=None: "Pretend GPU",
    "synchronize": lambda device=None: note("wait"),
    "set_sync_debug_mode": lambda mode: setattr(state, "sync_mode", mode),
    "get_sync_debug_mode": lambda: state.sync_mode,
    "Stream": streams.Stream,
    "stream": streams.on_stream,
    "current_stream": streams.current_stream,
    "CUDAGraph": streams.CUDAGraph,
    "graph": streams.capturing,
    "is_current_stream_capturing": lambda: state.graph is not None,
    "default_generators": default_generators,
    "manual_seed": lambda seed: default_generators[state.current].manual_seed(seed),
    "manual_seed_all": lambda seed: [generator.manual_seed(seed) for generator in default_generators],
    "get_rng_state": lambda device=None: default_generators[number(device)].get_state(),
    "set_rng_state": lambda new_state, device=None: default_generators[number(device)].set_state(new_state),
    "mem_get_info": lambda device=None: (2**32, 2**32),
    "empty_cache": lambda: None,
    "reset_peak_memory_stats": lambda device=None: None,
    "memory_allocated": lambda device=None: 0,
    "max_memory_allocated": lambda device=None: 0,
}


class _Autocast(torch.autocast):
    def __init__(self, device_type, *args, **kwargs):
        super().__init__("cpu", *args, **kwargs)


def _exported(module, args, **kwargs):
    """Exports on the CPU, then writes the GPU into the graph wherever an export on CUDA would have."""
    where = max(map(place, tensors_in(args)))
    modes = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
    is_available, torch.cuda.is_available = torch.cuda.is_available, lambda: False
    try:
        with _disable_current_modes():
            program = _export(module, args, **kwargs)
    finally:
        torch.cuda.is_available = is_available
        for mode in reversed(modes):
            torch._C._push_on_torch_function_stack(mode)
    for node in program.graph.nodes if where != HOST else ():
        if node.kwargs.get("device") is not None:
            node.update_kwarg("device", torch.device("cuda", where))
        if node.target is torch.ops.aten.lift_fresh_copy.default and node.meta["val"].ndim:
            node.target, node.kwargs = torch.ops.aten._to_copy.default, {"device": torch.device("cuda", where)}
    return program


def replace():
    importlib.import_module("torch._dynamo")  # It inspects torch.cuda as it loads.
    vars(torch.cuda).update(_CUDA)
    torch.accelerator.current_accelerator = lambda check_available=False: None
    torch.Tensor.record_stream = lambda tensor, stream: None
    torch.Generator, torch.autocast, torch.export.export = Generator, _Autocast, _exported
