"""python -m bench.kernels.reading: verifying, hashing and pruning beside their targets, in CPU time on one thread."""

import json
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

import blake3
import click
import torch
from safetensors.torch import save_file
from tqdm import tqdm

import srdw_fast as sf
from bench.clock import Call, timed
from bench.kernels.ratios import Ratio, show
from bench.kernels.timing import require
from bench.paths import limits, marks
from bench.paths.models import MODELS
from bench.protection.subjects import MESSAGE, State, cloned, key
from srdw_fast import _native

_SUBJECTS = ("resnet50", "smollm", "10k-tensors")
_BESIDE_OLD = {
    "Host time of `verify`, checking a copy again": ("again", "host", 0.2),
    "The same, given a `Weights`": ("weights", "host", 0.2),
    "The same, at a copy's first check": ("first", "host", 0.2),
    "All of `verify`, at a copy's first check": ("first", "all", None),
    "All of `verify`, unmarked": ("unmarked", "all", None),
}
Line = tuple[str, str, float, float, float | None]  # the job, what it is set beside, both times, and the target ratio


def _least(turns: int, call: Call, before: Call = lambda: None) -> float:
    """Milliseconds, with cold caches."""
    flush, times = torch.ones(16 << 20), []
    for _ in range(turns):
        before()
        flush.sum()
        times.append(1e3 * timed(call).cpu)
    return min(times)


def _beside_old(old: str, files: list[Path]) -> Iterator[Line]:
    script = [str(Path(__file__).with_name("host_time.py")), *map(str, files)]
    ours, theirs = (
        json.loads(subprocess.check_output([python, "-P", *script], env=os.environ | {"OMP_NUM_THREADS": "1"}))
        for python in (sys.executable, old)
    )
    for job, (case, share, target) in _BESIDE_OLD.items():
        yield job, "0.2.0", ours[case][share], theirs[case][share], target


def _lines(subject: str, original: State, folder: Path, old: str | None, turns: int) -> Iterator[Line]:
    least, model = partial(_least, turns), cloned(original)
    steps = limits.on_weights(list(model.values()), folder / "unused")
    data = torch.cat([tensor.view(-1).view(torch.uint8) for tensor in model.values()]).numpy().data
    steps["hash"] = lambda: blake3.blake3(data).digest()
    times = {step: least(steps[step]) for step in ("walk", "read", "copy", "hash")}

    def beside(job: str, time: float, limit: Mapping[str, int], target: float | None) -> Line:
        words = " + ".join(step if count == 1 else f"{count} {step}" for step, count in limit.items())
        return job, words, time, sum(count * times[step] for step, count in limit.items()), target

    many = subject == "10k-tensors"
    if not many:
        weights = sf.Weights(model)
        reset = partial(torch._foreach_copy_, list(model.values()), list(original.values()))
        yield beside("`hash_blocks`", least(partial(sf.ops.hash_blocks, weights)), {"hash": 1}, 1 / 1.1)
        yield beside("`prune`", least(partial(sf.ops.prune, weights, 0.5), reset), {"read": 1, "copy": 1}, 1.5)
        reset()
    sf.protect(model, key(), MESSAGE)
    require(sf.verify(model, key()).intact, "the copy is intact")
    yield beside("`verify`", least(partial(sf.verify, model, key())), marks.VERIFY, 5 if many else None)
    if old:
        files = [folder / "unmarked.safetensors", folder / "marked.safetensors"]
        save_file(original, files[0])
        save_file(model, files[1])
        yield from ((*line[:-1], None if many else line[-1]) for line in _beside_old(old, files))
    marks.add_noise(model)
    compare = partial(sf.verify, model, key(), original=original)
    require(compare().message == MESSAGE, "the noisy copy's message reads")
    yield beside("`verify`, 20% noise, with the original", _least(2, compare), marks.COMPARE, 8)


@click.command(help=__doc__)
@click.option("--old", metavar="PYTHON", help="An interpreter with release 0.2.0, for the rows that compare with it.")
@click.option("--on", "subjects", type=click.Choice(_SUBJECTS), multiple=True, default=_SUBJECTS, help="Default: all.")
@click.option("--backend", type=click.Choice(_native.host_backends()), help="Force an instruction set, not on peers.")
@click.option("--turns", type=click.IntRange(1), default=5, show_default=True)
def main(old: str | None, subjects: tuple[str, ...], backend: str | None, turns: int) -> None:
    torch.set_num_threads(1)
    _native.use_host_backend(backend or _native.host_backend())
    warnings.simplefilter("ignore", sf.ReceiptRequiredWarning)
    rows = []
    for subject in tqdm(subjects, unit="model", disable=None):
        with tempfile.TemporaryDirectory() as folder:
            rows += [Ratio(subject, *line) for line in _lines(subject, MODELS[subject](), Path(folder), old, turns)]
    show(rows)


if __name__ == "__main__":
    main()
