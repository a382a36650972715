"""Whether this installation works on each device: what `srdw-fast doctor` reports."""

import platform
import warnings
from collections import defaultdict
from dataclasses import dataclass
from importlib.metadata import version

import torch

from srdw_fast import _native, devices
from srdw_fast.errors import SrdwError
from srdw_fast.keys import Key
from srdw_fast.ops.tensors.weights import Weights
from srdw_fast.ops.trials import wrong_kernels
from srdw_fast.protection.applying.protecting import protect
from srdw_fast.protection.restoring import restore
from srdw_fast.protection.verifying import findings_on

OK = "ok"


@dataclass(frozen=True)
class Checkup:
    facts: dict[str, str | int]
    checks: dict[str, str]  # for each device, "ok" or what failed

    @property
    def ok(self) -> bool:
        return all(result == OK for result in self.checks.values())


def check_up() -> Checkup:
    gpus = range(torch.cuda.device_count())
    problems = {"cpu": None} | {f"cuda:{index}": devices.cuda_problem(index) for index in gpus}
    names = [torch.cuda.get_device_name(index) if torch.cuda.is_available() else "unusable" for index in gpus]
    facts: dict[str, str | int] = {
        "srdw_fast": version("srdw-fast"),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cpu_kernels": _native.host_backend(),
        "threads": _native.usable_threads(torch.get_num_threads()),
        "cuda_kernels": _native.CUDA_ARCHITECTURES or "not built: reinstall with nvcc on PATH to use CUDA tensors",
        "gpus": ", ".join(names) or "none",
    }
    key, checks = Key.generate(), {}
    marked: list[torch.Tensor] = []
    for device, problem in problems.items():
        fault = problem or _kernel_faults(device) or _round_trip_fault(key, device, marked)
        checks[device] = f"FAILED: {fault}" if fault else OK
    return Checkup(facts, checks)


def _kernel_faults(device: str) -> str:
    grouped: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for (kernel, dtype), fault in wrong_kernels(device).items():
        grouped[fault][kernel].append(dtype)
    return "; ".join(
        f"{fault} in " + ", ".join(f"{kernel} ({', '.join(dtypes)})" for kernel, dtypes in kernels.items())
        for fault, kernels in grouped.items()
    )


def _round_trip_fault(key: Key, device: str, marked: list[torch.Tensor]) -> str | None:
    """Adds the marked weights to those of the earlier devices, which they must equal."""
    original = torch.randn(2048, 2048, generator=torch.Generator().manual_seed(0))
    try:
        model = {"weight": original.to(device, copy=True)}
        with warnings.catch_warnings(action="ignore"):
            protect(model, key, "doctor")
        marked.append(model["weight"].to("cpu", copy=True))
        report = findings_on(Weights(model), key, None, ()).report
        restore(model, key)
        if not report.intact or report.message != "doctor" or not torch.equal(model["weight"].cpu(), original):
            return "the marks did not read back, or the original did not return"
    except (SrdwError, RuntimeError) as error:
        return str(error)
    return None if torch.equal(marked[-1], marked[0]) else "protect wrote other bytes than on the CPU"
