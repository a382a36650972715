"""Each GPU draws from a generator of its own, and leaves the CPU's alone."""

import torch

from pretend_gpu.state import GPU_COUNT, HOST, number

default_generators = tuple(torch.Generator() for _ in range(GPU_COUNT))


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        self = super().__new__(cls)
        self.gpu = number(device)
        return self

    def __init__(self, device="cpu"):
        pass


def run_on(where, op, args, kwargs):
    if where == HOST or torch.Tag.nondeterministic_seeded not in op.tags:
        return op(*args, **kwargs)
    host = torch.default_generator.get_state()
    torch.default_generator.set_state(default_generators[where].get_state())
    try:
        return op(*args, **kwargs)
    finally:
        default_generators[where].set_state(torch.default_generator.get_state())
        torch.default_generator.set_state(host)
