"""python -m bench.kernels.copies: marking, copies and streams beside their targets, in CPU time on one thread."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import blake3
import click
import torch
from safetensors.torch import save_file
from tqdm import tqdm

import srdw_fast as sf
from bench.clock import timed
from bench.kernels.ratios import Ratio, show
from bench.kernels.timing import require
from bench.paths import limits, marks
from bench.paths.models import MODELS
from bench.protection.subjects import State, key
from srdw_fast.reproduction.markdown import table

_MANY = "10k-tensors"
_JOBS = {"protect": "`protect`", "copy": "A further copy"}
_TARGETS = (("protect", {"hash": 2, "copy": 1}, 2.0), ("copy", {"hash": 1, "copy": 1}, 1.3))
_HOST_TARGETS = {"protect": 0.2, "copy": 0.1}
_STREAM = """
import json, re, sys, time, tracemalloc, srdw_fast as sf
open_copy, key = sf.open_copy, sf.Key(bytes(32))
tracemalloc.start()
start = time.process_time()
with open_copy(sys.argv[1], key, "licensee 0") as stream:
    opened = time.process_time()
    while stream.read(1 << 20):
        pass
stream.signature
resident = 1024 * int(re.findall(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[0])
times = opened - start, time.process_time() - opened
print(json.dumps([stream.size, *times, tracemalloc.get_traced_memory()[1], resident]))
"""


def _run(*command: object) -> Any:
    return json.loads(subprocess.check_output(list(map(str, command)), env=os.environ | {"OMP_NUM_THREADS": "1"}))


def _steps(state: State, file: Path, turns: int) -> dict[str, float]:
    """Milliseconds. The hash is the `blake3` package's, on one thread."""
    steps = limits.on_weights(list(state.values()), file)
    data = file.read_bytes()
    steps["hash"] = lambda: blake3.blake3(data).digest()
    return {step: min(1e3 * timed(steps[step]).cpu for _ in range(turns)) for step in marks.MARK}


def _times(subject: str, file: Path, old: str | None, turns: int) -> Iterator[Ratio]:
    save_file(state := MODELS[subject](), file)
    script = "-P", Path(__file__).with_name("copy_times.py"), file, turns
    steps, ours = _steps(state, file, turns), _run(sys.executable, *script)
    for job, limit, target in [("protect", marks.MARK, 5.0)] if subject == _MANY else _TARGETS:
        words = " + ".join(f"{count} {step}" for step, count in limit.items())
        yield Ratio(
            subject, _JOBS[job], words, ours[job]["all"], sum(steps[step] * limit[step] for step in limit), target
        )
    if old:
        theirs = _run(old, *script)
        require(ours["digest"] == theirs["digest"], "both releases write the same bytes")
        for job, name in _JOBS.items():
            yield Ratio(subject, name, "0.2.0", ours[job]["all"], theirs[job]["all"], None)
            share = None if subject == _MANY else _HOST_TARGETS[job]
            yield Ratio(subject, f"{name}, host time", "0.2.0", ours[job]["host"], theirs[job]["host"], share)


def _streams(file: Path, repeats: tuple[int, ...]) -> Iterator[list[str]]:
    """SmolLM2's layers so many times over, each time with their rows in another order."""
    state = MODELS["smollm"]()
    for count in repeats:
        save_file({f"{n}.{name}": tensor.roll(n, 0) for n in range(count) for name, tensor in state.items()}, file)
        size, opening, reading, allocated, resident = _run(sys.executable, "-c", _STREAM, file)
        yield [
            f"{size / 1e6:,.0f}",
            f"{opening:.2f}",
            f"{reading:.2f}",
            f"{allocated / 1e6:.0f}",
            f"{resident / 1e6:.0f}",
        ]


def _experts(turns: int) -> Iterator[Ratio]:
    """Experts of gpt-oss-20b's and of Mixtral's size beside an attention matrix: stacked, and each by itself."""
    noise = (0.02 * torch.randn(1 << 24)).bfloat16()
    for shape in ((8, 2880, 5760), (2, 28672, 4096)):
        stack = torch.cat([noise.roll(1009 * n) for n in range(14)])[: shape[0] * shape[1] * shape[2]].view(shape)
        times = []
        for experts in ({"experts": stack}, {f"experts.{n}": expert for n, expert in enumerate(stack)}):
            model = {name: t.clone() for name, t in experts.items()} | {"attention": noise.flip(0).view(4096, 4096)}
            copies = sf.marked_copies(model, key(), map(str, range(turns + 1)))
            plan = next(copies)[1].open(key()).record.fingerprint
            require(plan and len(plan.slots) == len(model), "every matrix bears the fingerprint")
            times.append(
                [
                    min(1e3 * timed(job).cpu for _ in range(turns))
                    for job in (copies.__next__, partial(sf.verify, model, key()))
                ]
            )
            copies.close()
        for job, stacked, apart in zip(("A further copy", "`verify`"), *times, strict=True):
            yield Ratio(str(shape), job, "the experts apart", stacked, apart)


@click.command(help=__doc__)
@click.option("--old", metavar="PYTHON", help="An interpreter with release 0.2.0, for the rows that compare with it.")
@click.option("--on", "subjects", type=click.Choice(list(MODELS)), multiple=True, help="Time only these models.")
@click.option("--turns", type=click.IntRange(2), default=5, show_default=True)
def main(old: str | None, subjects: tuple[str, ...], turns: int) -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        file, chosen = Path(folder, "model.safetensors"), tqdm(subjects or ("resnet50", "smollm", _MANY), disable=None)
        rows = [row for subject in chosen for row in _times(subject, file, old, turns)]
        rows += [] if subjects else _experts(2)
        show(rows)
        if not subjects:
            heads = ["`open_copy` of a file of, MB", "Opening, s", "Reading, s", "Allocated, MB", "Resident, MB"]
            click.echo(table(heads, list(_streams(file, (1, 4, 8))), left=0))


if __name__ == "__main__":
    main()
