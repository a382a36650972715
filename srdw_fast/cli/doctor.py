"""`srdw-fast doctor`."""

import platform
import sys
import warnings
from importlib.metadata import version
from typing import Any

import click

import srdw_fast as sf
from srdw_fast.cli.options import json_option
from srdw_fast.cli.output import show


@click.command()
@json_option
def doctor(as_json: bool) -> None:
    """Print versions, and try a real protect, verify and restore on each device. Exits 1 if one fails."""
    import torch

    from srdw_fast import _native

    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    fields: dict[str, Any] = {
        "srdw_fast": version("srdw-fast"),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cpu_kernels": _native.host_backend(),
        "threads": _native.usable_threads(torch.get_num_threads()),
        "cuda_kernels": _native.CUDA_ARCHITECTURES or "not built: reinstall with nvcc on PATH to use CUDA tensors",
        "gpus": ", ".join(torch.cuda.get_device_name(gpu) for gpu in gpus) or "none",
    }
    key, receipts, checks = sf.Key.generate(), [], {}
    for device in ["cpu", *gpus]:
        try:
            receipts.append(_round_trip(key, device))
            checks[device] = "ok" if receipts[-1] == receipts[0] else "FAILED: it wrote other bytes than the CPU"
        except (sf.SrdwError, RuntimeError) as error:
            checks[device] = f"FAILED: {error}"
    lines = [f"{name.replace('_', ' ')}: {value}" for name, value in fields.items()]
    ok = all(result == "ok" for result in checks.values())
    show(
        as_json, fields | {"checks": checks, "ok": ok}, lines + [f"{name}: {result}" for name, result in checks.items()]
    )
    sys.exit(0 if ok else 1)


def _round_trip(key: "sf.Key", device: str) -> bytes:
    """The marked model's block hashes."""
    import torch

    original = torch.randn(2048, 2048, generator=torch.Generator().manual_seed(0)).to(device)
    model = {"weight": original.clone()}
    with warnings.catch_warnings(action="ignore"):
        sf.protect(model, key, "doctor")
    marked, report = sf.ops.hash_blocks(model).cpu().numpy().tobytes(), sf.verify(model, key)
    sf.restore(model, key)
    if not report.intact or report.message != "doctor" or not torch.equal(model["weight"], original):
        raise RuntimeError("the marks did not read back, or the original did not return")
    return marked
