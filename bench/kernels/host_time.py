"""python host_time.py UNMARKED MARKED: the CPU time of `verify`, and how much of it is spent outside the kernels.

It prints JSON, and uses nothing of bench/, so that an interpreter with another release can run it.
"""

import json
import sys
import time
from collections.abc import Callable
from functools import partial

import torch
from safetensors.torch import load_file

import srdw_fast as sf
from srdw_fast import _native

KEY = sf.Key(bytes(32))
_TURNS = 7
_in_kernels = [0.0]


def _clocked(kernel: Callable[..., object], *arguments: object) -> object:
    start = time.process_time()
    try:
        return kernel(*arguments)
    finally:
        _in_kernels[0] += time.process_time() - start


def _least(model: object, verdict: str, turns: int = _TURNS) -> dict[str, float]:
    """Milliseconds."""
    runs = []
    for _ in range(turns):
        _in_kernels[0], start = 0.0, time.process_time()
        report = sf.verify(model, KEY)
        runs.append((spent := time.process_time() - start, spent - _in_kernels[0]))
        if report.verdict != verdict:
            sys.exit(f"verify gave {report.verdict!r}, not {verdict!r}")
    return {"all": 1e3 * min(spent for spent, _ in runs), "host": 1e3 * min(host for _, host in runs)}


def main(unmarked: str, marked: str) -> None:
    torch.set_num_threads(1)
    for name, kernel in list(vars(_native).items()):
        if callable(kernel):
            setattr(_native, name, partial(_clocked, kernel))
    sf.protect(other := {"weight": torch.randn(2048, 2048)}, KEY, "another model")
    _least(other, "intact", 1)  # this imports what is needed
    original, copy = ({name: t.clone() for name, t in load_file(path).items()} for path in (unmarked, marked))
    times = {"first": _least(copy, "intact", 1), "again": _least(copy, "intact")}
    times |= {"weights": _least(sf.Weights(copy), "intact"), "unmarked": _least(original, "unmarked", 2)}
    print(json.dumps(times))


if __name__ == "__main__":
    main(*sys.argv[1:])
