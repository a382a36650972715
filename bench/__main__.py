"""python -m bench: checks every operation's result, then times it beside its peers and the device's limits."""

import platform
import shlex
import sys
import time
from dataclasses import replace
from pathlib import Path

import click
import numpy as np
import torch

from bench.kernels import report
from bench.kernels.cases import CASES, DEFAULT_CASES
from bench.kernels.jobs import JOBS, LIMITS
from bench.kernels.results import ROOT, Results, describe_commit, describe_hardware, measure
from srdw_fast import _native
from srdw_fast.devices import choose_device
from srdw_fast.errors import InputError
from srdw_fast.files import write_new
from srdw_fast.ops.tensors.formats import FORMATS


@click.command(help=__doc__)
@click.option("--device", type=click.Choice(["cpu", "cuda"]), help="Default: cuda if a GPU can be used.")
@click.option("--case", "cases", type=click.Choice(list(CASES)), multiple=True, help="Repeat for several.")
@click.option("--op", "jobs", type=click.Choice(list(JOBS)), multiple=True, help="Repeat for several. Default: all.")
@click.option("--dtype", "dtypes", type=click.Choice(list(FORMATS)), multiple=True, help="Default: float32, bfloat16.")
@click.option("--backend", type=click.Choice(_native.host_backends()), help="Force a CPU instruction set.")
@click.option("--peers/--no-peers", default=None, help="Time the peers too. Default: yes, unless --quick.")
@click.option("--quick", is_flag=True, help="The smallest case and three repeats: a check that everything runs.")
@click.option("--out", type=click.Path(path_type=Path), help="A new folder. Default: build/bench/DATE-TIME.")
@click.option("--load", type=click.Path(exists=True, path_type=Path), help="Report this results.json; time nothing.")
@click.option("--plot", type=click.Path(path_type=Path), help="Where the plot goes. Default: plot.png in that folder.")
def main(
    device: str | None,
    cases: tuple[str, ...],
    jobs: tuple[str, ...],
    dtypes: tuple[str, ...],
    backend: str | None,
    peers: bool | None,
    quick: bool,
    out: Path | None,
    load: Path | None,
    plot: Path | None,
) -> None:
    out = out or ROOT / "build" / "bench" / time.strftime("%Y%m%d-%H%M%S")
    if (out / "results.json").exists():
        raise click.UsageError(f"{out} already holds results: choose another folder")
    try:
        device = choose_device(device).type
    except InputError as error:
        raise click.UsageError(str(error)) from None
    out.mkdir(parents=True, exist_ok=True)
    if load:
        results = Results.load(load)
        _write(results, out)
    else:
        _native.use_host_backend(backend or _native.host_backend())
        software = f"Python {platform.python_version()}, torch {torch.__version__}, numpy {np.__version__}"
        arguments = [word for at, word in enumerate(sys.argv[1:]) if "--out" not in (sys.argv[at], word[:5])]
        command = shlex.join(["python", "-m", "bench", *arguments])
        results = Results(device, describe_hardware(device), software, describe_commit(), command, [])
        for rows in measure(
            device,
            cases or (["hidden"] if quick else DEFAULT_CASES[device]),
            dtypes or ["float32", "bfloat16"],
            list(dict.fromkeys([LIMITS, *(jobs or JOBS)])),
            peers=not quick if peers is None else peers,
            seconds=0 if quick else 0.15,
        ):
            results = replace(results, rows=results.rows + rows)
            _write(results, out)
    click.echo(report.verdicts(results), err=True)
    click.echo(report.times(results))
    report.plot(results, plot := plot or out / "plot.png")
    click.echo(f"Wrote results.json and table.md in {out}, and {plot}", err=True)


def _write(results: Results, out: Path) -> None:
    results.save(out / "results.json")
    write_new(out / "table.md", report.markdown(results).encode(), overwrite=True)


if __name__ == "__main__":
    main()
