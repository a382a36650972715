"""Times one call with cold caches, and measures its peak memory."""

import ctypes
import re
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from bench.clock import Call, Elapsed, timed

OURS = "srdw_fast"
_SLOW = 1.5  # seconds
_FLUSH_BYTES = {"cpu": 128 << 20, "cuda": 256 << 20}


class WrongResultError(Exception):
    """An operation disagreed with its check, so it was not timed."""


def require(holds: object, claim: str) -> None:
    if not holds:
        raise WrongResultError(f"it is not true that {claim}")


@dataclass(frozen=True)
class Contender:
    """One way to do a job. `prepare` returns the call to time, and `before` runs untimed ahead of each call."""

    name: str
    prepare: Callable[[], Call]
    before: Call = lambda: None
    warms_up: bool = True  # False if the first call does no more than later ones, so that a slow one need not repeat


@dataclass(frozen=True)
class Timing:
    milliseconds: float  # the median wall time
    fastest: float
    cpu_milliseconds: float  # of all threads
    repeats: int
    peak_bytes: int  # beyond the weights and gradients, while preparing and making the first call


class ColdRuns:
    """After a first call, repeats it for `seconds` and at least three times. Slow calls are timed once."""

    def __init__(self, device: str, seconds: float) -> None:
        self._device, self._seconds = device, seconds
        self._flush = torch.ones(_FLUSH_BYTES[device] // 4, device=device)

    def __call__(self, contender: Contender) -> Timing:
        contender.before()
        held = self._reset_peak()
        call = contender.prepare()
        runs = [self._once(call)]
        peak = max(self._peak() - held, 0)
        if contender.warms_up or runs[0].wall < _SLOW:
            runs, deadline = [], time.perf_counter() + self._seconds
            while len(runs) < (3 if not runs or runs[0].wall < _SLOW / 5 else 1) or time.perf_counter() < deadline:
                contender.before()
                runs.append(self._once(call))
        wall, cpu = [1e3 * run.wall for run in runs], [1e3 * run.cpu for run in runs]
        return Timing(statistics.median(wall), min(wall), statistics.median(cpu), len(runs), peak)

    def _once(self, call: Call) -> Elapsed:
        self._flush.sum().item()
        return timed(call, self._device)

    def _reset_peak(self) -> int:
        if self._device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        else:
            ctypes.CDLL(None).malloc_trim(0)  # freed memory would be reused unseen
            Path("/proc/self/clear_refs").write_text("5")
        return self._peak()

    def _peak(self) -> int:
        if self._device == "cuda":
            return torch.cuda.max_memory_allocated()
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
