"""Whether two processors write the same bytes. bench/aarch64_check.sh runs it on each.

python -P bench/architectures.py FOLDER              # records this processor's outcomes
python -P bench/architectures.py FOLDER --compare    # compares this processor's with them
"""

import argparse
import platform
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

import srdw_fast as sf
from srdw_fast import _native
from srdw_fast.ops import trials

KEY = sf.Key(bytes(range(32)))
DTYPES = ("float32", "bfloat16", "float16", "float64")


def originals() -> dict[str, dict[str, torch.Tensor]]:
    """A model in each dtype, large enough for every mark and for several threads."""
    random = np.random.default_rng(0)
    shapes = {"first": (1500, 1024), "second": (1024, 1001), "bias": (1001,)}
    weights = {name: torch.from_numpy(random.normal(0, 0.03, shape)) for name, shape in shapes.items()}
    return {dtype: {name: own.to(getattr(torch, dtype)) for name, own in weights.items()} for dtype in DTYPES}


def raw(model: dict[str, torch.Tensor]) -> list[bytes]:
    return [tensor.view(torch.uint8).numpy().tobytes() for tensor in model.values()]


def outcomes(models: dict[str, dict[str, torch.Tensor]]) -> Iterator[tuple[str, str, Any]]:
    for (kernel, dtype), trial in trials.all_trials("cpu").items():
        yield kernel, dtype, trial("cpu")
    for dtype, original in models.items():
        model = {name: tensor.clone() for name, tensor in original.items()}
        receipt = sf.protect(model, KEY, "Acme")
        yield "sf.protect", dtype, raw(model)
        report = sf.verify(model, KEY)
        yield "sf.verify", dtype, (report.verdict, report.message, [round(own.log10_p, 6) for own in report.evidence])
        sf.restore(model, KEY, receipt)
        yield "sf.restore", dtype, raw(model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--compare", action="store_true")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", sf.MarkWarning)
    print(f"{platform.machine()}: back end {_native.host_backend()}, torch {torch.__version__}")
    path = arguments.folder / "outcomes.pt"
    if not arguments.compare:
        models = originals()
        torch.save((models, {(name, dtype): outcome for name, dtype, outcome in outcomes(models)}), path)
        return

    models, expected = torch.load(path, weights_only=False)  # our own file, from a moment ago
    verdicts: dict[str, list[str]] = {"the same": [], "equal up to rounding": [], "DIFFERENT": []}
    for name, dtype, outcome in outcomes(models):
        other = expected.pop((name, dtype))
        if isinstance(outcome, torch.Tensor):  # only the kernels for images give one, and promise no more than this
            near = "equal up to rounding" if trials.is_near(outcome, other) else "DIFFERENT"
            verdict = "the same" if torch.equal(outcome, other) else near
        else:
            verdict = "the same" if outcome == other else "DIFFERENT"
        verdicts[verdict].append(f"{name} ({dtype})")
    verdicts["DIFFERENT"] += [f"{name} ({dtype}) was not run here" for name, dtype in expected]
    for verdict, cases in verdicts.items():
        print(f"{len(cases)} {verdict}: {', '.join(cases)}")
    sys.exit(bool(verdicts["DIFFERENT"]))


if __name__ == "__main__":
    main()
