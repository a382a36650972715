"""Replay a training step as one CUDA graph: above the cut its kernels are so small that launching them is the cost."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Step = Callable[[], Sequence[Tensor]]


def replayable(step: Step, device: torch.device) -> Step:
    """On CUDA, a function that replays `step` and returns the same tensors, refilled. Elsewhere, `step` itself.

    `step` must be safe to run extra times, read only tensors that are updated in place, and never wait for the device.
    """
    if device.type != "cuda":
        return step
    with torch.cuda.device(device):
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(3):  # Libraries allocate and pick algorithms on first use, which a capture forbids.
                step()
        torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            results = step()

    def replay() -> Sequence[Tensor]:
        graph.replay()
        return results

    return replay
