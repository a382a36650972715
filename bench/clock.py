"""The stopwatch behind every time that is reported."""

import resource
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

Call = Callable[[], object]
_MOST_REPEATS = 9
_SLOW = 1.0  # seconds; a quicker call is always repeated, since the first one pays for fresh memory


@dataclass(order=True)
class Elapsed:
    """Seconds. `cpu` counts all threads, and child processes that have ended."""

    wall: float = 0.0
    cpu: float = 0.0


@contextmanager
def stopwatch(device: torch.device | str = "cpu") -> Iterator[Elapsed]:
    """Waits for a GPU before and after. The result is filled in when the block ends."""
    on_gpu, elapsed = torch.device(device).type == "cuda", Elapsed()
    if on_gpu:
        torch.cuda.synchronize(device)
    cpu, wall = _cpu_seconds(), time.perf_counter()
    yield elapsed
    if on_gpu:
        torch.cuda.synchronize(device)
    elapsed.wall, elapsed.cpu = time.perf_counter() - wall, _cpu_seconds() - cpu


def timed(call: Call, device: torch.device | str = "cpu") -> Elapsed:
    with stopwatch(device) as elapsed:
        call()
    return elapsed


def fastest(call: Call, seconds: float, before: Call = lambda: None) -> tuple[Elapsed, object]:
    """The best time of as many calls as start within `seconds`, and the last one's result."""
    runs, result = list[Elapsed](), None
    while sum(run.wall for run in runs) < (seconds if len(runs) > 1 else _SLOW) and len(runs) < _MOST_REPEATS:
        before()
        with stopwatch() as elapsed:
            result = call()
        runs.append(elapsed)
    return min(runs), result


def _cpu_seconds() -> float:
    return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
