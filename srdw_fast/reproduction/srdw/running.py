"""Runs what a folder lacks of a reproduction, and writes its tables and plots."""

import time
import warnings
from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import product
from pathlib import Path

import torch

from srdw_fast import progress
from srdw_fast.devices import choose_device
from srdw_fast.errors import InputError, MarkWarning, NoRoomError
from srdw_fast.extras import require
from srdw_fast.files import PathLike
from srdw_fast.reproduction.srdw import experiments, hostile
from srdw_fast.reproduction.srdw.cases import CASES
from srdw_fast.reproduction.srdw.jobs import Job
from srdw_fast.reproduction.srdw.reporting.report import write_report
from srdw_fast.reproduction.srdw.scales import SCALES, Scale
from srdw_fast.reproduction.srdw.trial import Trial, open_domain
from srdw_fast.reproduction.store import Row, Store
from srdw_fast.srdw import EmbeddingError, WeakMarkWarning

STAGES = ("transfer", "attacks", "sweeps", "controls")


def reproduce(
    data: PathLike,
    output: PathLike,
    scale: str | Scale = "quick",
    *,
    cases: Sequence[str] = (),
    seeds: Sequence[int] = (),
    stages: Sequence[str] = (),
    parts: Sequence[str] = (),
    device: torch.device | str = "cpu",
    download: bool = False,
) -> Path:
    """Measures what `output` lacks, and returns its report.md, with the tables and plots of all that it holds.

    `data` is a folder of data sets, as `sf.transfer.domains` describes. `scale` is "quick", "cpu" or "paper". `cases`,
    `seeds` and `stages` narrow the run, so that several processes can share one folder. The stages are "transfer",
    "attacks", "sweeps" and "controls"; `parts` is another name for `stages`.
    """
    chosen = scale if isinstance(scale, Scale) else SCALES[_among("scale", [scale], SCALES)[0]]
    cases, stages = _among("case", cases or chosen.cases, CASES), _among("stage", [*stages, *parts] or STAGES, STAGES)
    if not all(isinstance(seed, int) and 0 <= seed < 2**32 for seed in seeds):
        raise InputError(f"seeds must be whole numbers from 0 up; found {list(seeds)}")
    require("matplotlib", "plotting the results")
    place = choose_device(device)
    domain = cache(lambda name: open_domain(Path(data), name, chosen.pacs_side, download))
    for case in map(CASES.__getitem__, cases):  # A missing data set shows now, and not hours later.
        for name in (*case.sources, *case.expanded, *case.targets):
            domain(name)
        if case.method == "rfa":
            require("timm", "ResNet-50")
    store = Store(Path(output), chosen)
    runs = list(product(stages, seeds or chosen.seeds, cases))
    with warnings.catch_warnings(), progress.steps("reproducing", len(runs), "stage") as step:
        for category in (MarkWarning, WeakMarkWarning):  # The tables hold what these warn of.
            warnings.simplefilter("ignore", category)
        for stage, seed, name in runs:
            trial = Trial(CASES[name], seed, chosen, store, domain, place)
            step(f"{trial.name}: {stage}")
            for job in _jobs(trial, stage):
                progress.LOG.info("reproducing: %s: %s", trial.name, job.name)
                store.result(f"{trial.name}/{job.name}", partial(_measured, trial, job))
    return write_report(store, chosen)


def _jobs(trial: Trial, stage: str) -> Iterator[Job]:
    swept = trial.seed in trial.scale.sweep_seeds
    if stage == "transfer" and (trial.case.main or swept):
        yield from experiments.transfer_jobs(trial)
    elif stage == "attacks" and trial.case.main:
        yield from hostile.attack_jobs(trial, control=False)
    elif stage == "sweeps" and trial.case.main and swept:
        yield from experiments.sweep_jobs(trial)
    elif stage == "controls" and trial.case.main:
        jobs = hostile.attack_jobs(trial, control=True)
        yield from (job for job in jobs if swept or job.variant in hostile.LATER_CHANGES)


def _measured(trial: Trial, job: Job) -> Row:
    start = time.process_time()
    try:
        found = job.measure()
    except (EmbeddingError, NoRoomError) as error:  # A result too, and seeded: it would stop every later run.
        found = {"failed": str(error)}
    labels = {"experiment": job.experiment, "variant": job.variant, "setting": job.setting}
    return {"case": trial.case.name, "seed": trial.seed, **labels, **found, "cpu_seconds": time.process_time() - start}


def _among(what: str, given: Sequence[str], known: Sequence[str] | dict) -> Sequence[str]:
    if unknown := [name for name in given if name not in known]:
        raise InputError(f"there is no {what} {unknown[0]!r}; choose from {', '.join(known)}")
    return given
