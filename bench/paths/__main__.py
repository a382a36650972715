"""python -m bench.paths: times every feature beside its limit, and ranks the gaps."""

import compileall
import json
import pathlib
import re
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from itertools import chain
from typing import TextIO

import click
from safetensors.torch import save_file
from tqdm import tqdm

import srdw_fast as sf
from bench.clock import Call, fastest
from bench.kernels.timing import require
from bench.paths import commands, images, limits, marks, operations, report
from bench.paths.models import MODELS
from bench.paths.path import Path
from bench.paths.report import Row

_ON_DISK = ("lenet", "resnet50", "smollm", "resnet50x10", "10k-tensors")
_NAMES = 2000


def _prepared(subject: str, folder: pathlib.Path, on_disk: bool) -> tuple[dict[str, Call], Iterable[Path]]:
    if subject in images.PHOTOS:
        image = images.photo(subject)
        return images.limits(image, folder), images.paths(image, folder)
    model, file = MODELS[subject](), folder / "model.safetensors"
    save_file(model, file)
    in_memory = chain(operations.paths(model), marks.paths(model, folder))
    return limits.on_weights(list(model.values()), file), chain(in_memory, commands.paths(file) if on_disk else ())


def _timed(subject: str, paths: Iterable[Path], steps: Mapping[str, float], only: str, seconds: float) -> Iterator[Row]:
    for path in paths:
        if re.search(only, path.name):
            best, result = fastest(path.call, seconds, path.before)
            require(path.check(result), f"{path.name} gives the right result on {subject}")
            limit = " + ".join(step if count == 1 else f"{count:,} {step}" for step, count in path.limit.items())
            least = sum(count * steps[step] for step, count in path.limit.items())
            yield Row(path.name, subject, 1e3 * best.wall / path.items, limit, least)


@click.command(help=__doc__)
@click.option("--on", "subjects", type=click.Choice([*MODELS, *images.PHOTOS]), multiple=True, help="Default: all.")
@click.option("--only", default="", metavar="REGEX", help="Time only the paths whose names match.")
@click.option("--seconds", default=0.25, show_default=True, help="Repeat each path for so long, and keep the best.")
@click.option("--json", "saved", type=click.File("x"), help="Also write the rows to this new file.")
def main(subjects: tuple[str, ...], only: str, seconds: float, saved: TextIO | None) -> None:
    warnings.simplefilter("ignore", sf.ReceiptRequiredWarning)
    compileall.compile_dir(pathlib.Path(sf.__file__).parent, quiet=1)  # as pip does
    name = 1e3 * fastest(lambda: [limits.name() for _ in range(_NAMES)], seconds)[0].wall / _NAMES
    rows, times = list[Row](), dict[str, dict[str, float]]()
    for subject in tqdm(subjects or [*MODELS, *images.PHOTOS], unit="subject", disable=None):
        with tempfile.TemporaryDirectory() as folder:
            steps, paths = _prepared(subject, pathlib.Path(folder), bool(subjects) or subject in _ON_DISK)
            times[subject] = {step: 1e3 * fastest(steps.pop(step), seconds)[0].wall for step in list(steps)}
            rows += _timed(subject, paths, times[subject] | {"name": name}, only, seconds)
    sections = [f"One `name` takes {1e3 * name:.1f} µs.\n"]
    for kind in (MODELS, images.PHOTOS):
        if own := {subject: steps for subject, steps in times.items() if subject in kind}:
            sections += [report.grid([row for row in rows if row.subject in own]), report.steps(own)]
    click.echo("\n".join([*sections, report.ranking(rows)]))
    if saved:
        saved.write(json.dumps([asdict(row) for row in rows], indent=1))


if __name__ == "__main__":
    main()
