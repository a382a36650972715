"""Runs the experiments on the shipped model, and writes report.md and figures.png."""

import re
from collections.abc import Iterable
from pathlib import Path

import torch

from srdw_fast import hidden
from srdw_fast.devices import choose_device
from srdw_fast.errors import InputError
from srdw_fast.extras import require
from srdw_fast.files import PathLike, write_new
from srdw_fast.reproduction import markdown
from srdw_fast.reproduction.hidden import figures
from srdw_fast.reproduction.hidden.experiments import Experiments, Row, Scale
from srdw_fast.text import printable


def reproduce(
    photos: PathLike, output: PathLike, scale: Scale | None = None, *, device: torch.device | str = "cpu"
) -> Path:
    """Measures on the images under `photos`, and returns the report.md in `output`, a new or empty folder.

    Table 2 has a row for each folder directly in `photos`.
    """
    output, scale = Path(output), scale or Scale()
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise InputError(f"{output} exists and is not an empty folder: choose a new one")
    require("matplotlib", "plotting the results")
    experiments = Experiments(hidden.load().to(choose_device(device)), Path(photos), scale)
    output.mkdir(parents=True, exist_ok=True)
    sections = [
        "# The multipurpose watermark, reproduced",
        f"On {len(experiments.covers):,} photos. Accuracy is the percentage of bits read right, averaged over HiDDeN's "
        'six distortions. "Paper" is Gu et al. (2021), with their own model and photos, so compare costs, not levels.',
        f"## Table 1: blocks moved by 0.01 (untouched: {experiments.baseline:.2f})",
        _table(experiments.table_1()),
        "## Table 2: W2 in 15% of the weights",
        _table(experiments.table_2()),
        f"## Table 3: capacity (Uchida after {scale.uchida_steps} steps of fine-tuning)",
        _table(experiments.table_3()),
        "## Locating tampering with the key alone",
        _table(experiments.tampering()),
        "## Figures 4-7",
        "![The paper's Figures 4 to 7](figures.png)",
    ]
    write_new(output / "figures.png", figures.sheet(experiments))
    write_new(output / "report.md", "\n\n".join(sections).encode() + b"\n")
    return output / "report.md"


def _table(rows: Iterable[Row]) -> str:
    """The first row has the headings."""
    headings, *body = ([_cell(value) for value in row] for row in rows)
    return markdown.table(headings, body).rstrip()


def _cell(value: object) -> str:
    """A folder's name stays text."""
    return f"{value:.2f}" if isinstance(value, float) else re.sub(r"[\\`*_\[\]<>|&]", r"\\\g<0>", printable(str(value)))
