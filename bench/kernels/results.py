"""A run's results, with the hardware and the commit that gave them."""

import json
import os
import platform
import re
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

import torch
from tqdm import tqdm

from bench.kernels.cases import Model
from bench.kernels.jobs import JOBS
from bench.kernels.timing import OURS, ColdRuns, Timing
from srdw_fast import _native
from srdw_fast.files import write_new

ROOT = Path(__file__).parents[2]


@dataclass(frozen=True)
class Row:
    case: str
    dtype: str
    job: str
    contender: str
    weight_bytes: int
    timing: Timing


@dataclass(frozen=True)
class Results:
    device: str
    hardware: str
    software: str
    commit: str
    command: str
    rows: list[Row]

    def find(self, case: str, dtype: str, job: str, contender: str = OURS) -> Row | None:
        return self._index.get((case, dtype, job, contender))

    @cached_property
    def _index(self) -> dict[tuple[str, str, str, str], Row]:
        return {(row.case, row.dtype, row.job, row.contender): row for row in self.rows}

    def distinct(self, field: str) -> list[str]:
        return list(dict.fromkeys(getattr(row, field) for row in self.rows))

    def save(self, path: Path) -> None:
        """Whole or not at all, since a run may be cut off at any time."""
        write_new(path, (json.dumps({"version": 1, **asdict(self)}, indent=1) + "\n").encode(), overwrite=True)

    @classmethod
    def load(cls, path: Path) -> "Results":
        fields = json.loads(path.read_text())
        if fields.pop("version", None) != 1:
            raise ValueError(f"{path} is not version 1 of the benchmark's results")
        return cls(**fields | {"rows": [Row(**row | {"timing": Timing(**row["timing"])}) for row in fields["rows"]]})


def measure(
    device: str, cases: Sequence[str], dtypes: Sequence[str], jobs: Sequence[str], peers: bool, seconds: float
) -> Iterator[list[Row]]:
    """Each job's rows, as soon as they are measured."""
    cold_runs = ColdRuns(device, seconds)
    with tqdm(total=len(cases) * len(dtypes) * len(jobs), unit="job", disable=None) as progress:
        for case in cases:
            for dtype in dtypes:
                model = Model(case, getattr(torch, dtype), device)
                for job in jobs:
                    progress.set_description(f"{case} {dtype} {job}")
                    model.reset()
                    rows = []
                    for contender in JOBS[job](model):
                        rows.append(Row(case, dtype, job, contender.name, model.nbytes, cold_runs(contender)))
                        if contender.name == OURS and not peers:
                            break
                    progress.update()
                    yield rows


def describe_hardware(device: str) -> str:
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    host = f"{names[0]}, {_native.usable_threads(torch.get_num_threads())} threads, {_native.host_backend()}"
    return f"{torch.cuda.get_device_name()} with {host}" if device == "cuda" else host


def describe_commit() -> str:
    """With "-dirty" if the timed code has uncommitted changes. SRDW_FAST_COMMIT serves outside a checkout."""
    if not (ROOT / ".git").exists():
        return os.environ.get("SRDW_FAST_COMMIT") or "unknown"

    def git(*arguments: str) -> str:
        return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, text=True).stdout.strip()

    return git("rev-parse", "--short", "HEAD") + "-dirty" * bool(
        git("diff", "--name-only", "HEAD", "csrc", "srdw_fast")
    )
