"""python -m bench.paths: times every feature beside its limit, and ranks the gaps."""

import compileall
import json
import pathlib
import re
import tempfile
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import asdict
from itertools import chain
from typing import TextIO

import click
from safetensors.torch import save_file
from tqdm import tqdm

import srdw_fast as sf
from bench.clock import Call, fastest
from bench.kernels.timing import require
from bench.paths import classifiers, commands, decoders, images, limits, marks, operations, report
from bench.paths.models import MODELS
from bench.paths.path import Path
from bench.paths.report import Row

_ON_DISK = ("lenet", "resnet50", "smollm", "resnet50x10", "10k-tensors")
_NAMES = 2000
Prepared = tuple[dict[str, Call], Iterable[Path]]  # the plain steps, and the paths
Timer = Callable[[Call, Call], tuple[float, object]]


def _weights(subject: str, folder: pathlib.Path) -> Prepared:
    model, file = MODELS[subject](), folder / "model.safetensors"
    save_file(model, file)
    on_disk = commands.paths(file) if subject in _ON_DISK else ()
    paths = chain(operations.paths(model), marks.paths(model, folder), on_disk)
    return limits.on_weights(list(model.values()), file), paths


def _photo(subject: str, folder: pathlib.Path) -> Prepared:
    image = images.photo(subject)
    return images.limits(image, folder), images.paths(image, folder)


_KINDS: dict[str, tuple[Collection[str], Callable[[str, pathlib.Path], Prepared]]] = {
    "weights": (MODELS, _weights),
    "classifiers": (classifiers.NETWORKS, classifiers.prepared),
    "llamas": (decoders.LLAMAS, decoders.prepared),
    "photos": (images.PHOTOS, _photo),
}
_PREPARERS = {subject: prepare for subjects, prepare in _KINDS.values() for subject in subjects}


def _timed(subject: str, paths: Iterable[Path], steps: Mapping[str, float], only: str, time: Timer) -> Iterator[Row]:
    for path in paths:
        if re.search(only, path.name):
            milliseconds, result = time(path.call, path.before)
            require(path.check(result), f"{path.name} gives the right result on {subject}")
            limit = " + ".join(step if count == 1 else f"{count:,} {step}" for step, count in path.limit.items())
            least = sum(count * steps[step] for step, count in path.limit.items())
            yield Row(path.name, subject, milliseconds / path.items, limit, least)


@click.command(help=__doc__)
@click.option(
    "--on", type=click.Choice([*_KINDS, *_PREPARERS]), multiple=True, help="A subject, or a kind.  [default: all]"
)
@click.option("--only", default="", metavar="REGEX", help="Time only the paths whose names match.")
@click.option("--seconds", default=0.25, show_default=True, help="Repeat each path for so long, and keep the best.")
@click.option("--cpu-time", is_flag=True, help="Count CPU time, as suits one thread of a busy machine.")
@click.option("--json", "saved", type=click.File("x"), help="Also write the rows to this new file.")
def main(on: tuple[str, ...], only: str, seconds: float, cpu_time: bool, saved: TextIO | None) -> None:
    def time(call: Call, before: Call = lambda: None) -> tuple[float, object]:
        best, result = fastest(call, seconds, before)
        return 1e3 * (best.cpu if cpu_time else best.wall), result

    warnings.simplefilter("ignore", sf.MarkWarning)
    compileall.compile_dir(pathlib.Path(sf.__file__).parent, quiet=1)  # as pip does
    name = time(lambda: [limits.name() for _ in range(_NAMES)])[0] / _NAMES
    subjects = [subject for one in on or _KINDS for subject in (_KINDS[one][0] if one in _KINDS else [one])]
    rows, times = list[Row](), dict[str, dict[str, float]]()
    for subject in tqdm(subjects, unit="subject", disable=None):
        with tempfile.TemporaryDirectory() as folder:
            steps, paths = _PREPARERS[subject](subject, pathlib.Path(folder))
            times[subject] = {step: time(steps.pop(step))[0] for step in list(steps)} | {"name": name}
            rows += _timed(subject, paths, times[subject], only, time)
    for kind, _ in _KINDS.values():
        if own := [row for row in rows if row.subject in kind]:
            used = {step.split()[-1] for row in own for step in row.limit.split(" + ")}
            shown = {row.subject: {s: ms for s, ms in times[row.subject].items() if s in used} for row in own}
            click.echo(f"{report.grid(own)}\n{report.steps(shown)}")
    click.echo(report.ranking(rows))
    if saved:
        saved.write(json.dumps([asdict(row) for row in rows], indent=1))


if __name__ == "__main__":
    main()
