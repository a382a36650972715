"""python copy_times.py MODEL TURNS: the CPU time of `protect` and of a further copy, in all and outside the kernels.

It prints JSON, and uses nothing of bench/, so that an interpreter with another release can run it.
"""

import json
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial

import torch
from safetensors.torch import load_file

import srdw_fast as sf
from srdw_fast import _native


class _Stopwatch:
    """Every native function tells it how long it took."""

    def __init__(self, turns: int) -> None:
        self._turns, self._native, self._flush = turns, list[float](), torch.ones(16 << 20)
        vars(_native).update({name: partial(self._call, own) for name, own in vars(_native).items() if callable(own)})

    def least(self, job: Callable[[], object], before: Callable[[], object] = lambda: None) -> dict[str, float]:
        """Milliseconds, with cold caches."""
        wholes, hosts = [], []
        for _ in range(self._turns):
            before()
            self._flush.sum()
            self._native.clear()
            start = time.process_time()
            job()
            wholes.append(time.process_time() - start)
            hosts.append(wholes[-1] - sum(self._native))
        return {"all": 1e3 * min(wholes), "host": 1e3 * min(hosts)}

    def _call(self, kernel: Callable[..., object], *arguments: object) -> object:
        start, result = time.process_time(), kernel(*arguments)
        self._native.append(time.process_time() - start)
        return result


def main(path: str, turns: str) -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", sf.ReceiptRequiredWarning)
    watch, key, original = _Stopwatch(int(turns)), sf.Key(bytes(32)), load_file(path)
    model = {name: tensor.clone() for name, tensor in original.items()}
    reset = partial(torch._foreach_copy_, list(model.values()), list(original.values()))
    times = {"protect": watch.least(lambda: sf.protect(model, key, "licensee 0"), reset)}
    first = sf.ops.hash_blocks(model)
    reset()
    copies = sf.marked_copies(model, key, (f"licensee {number}" for number in range(1000)))
    next(copies)
    if not torch.equal(sf.ops.hash_blocks(model), first):
        sys.exit("the first copy is not what protect wrote")
    times["copy"] = watch.least(lambda: next(copies))
    last = sf.ops.hash_blocks([sf.ops.hash_blocks(model)], block_bytes=1 << 40).numpy().tobytes()
    copies.close()
    print(json.dumps(times | {"digest": last.hex()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
