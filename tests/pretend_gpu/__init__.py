"""Two strict pretend GPUs, made of host memory. Turn them on with `pytest -p pretend_gpu`, or with `install()`.

A "CUDA" tensor is a CPU tensor whose storage bears a tag. A function mode shows the tag as the device. A dispatch mode
hands it on, and raises where CUDA would. The kernels run on the CUDA emulator.
docs/development/building.md says what this shows.
"""

import threading

from pretend_gpu import launches, runtime
from pretend_gpu.events import counts, sites
from pretend_gpu.functions import Functions
from pretend_gpu.operators import Operators

__all__ = ["counts", "install", "installed", "sites"]

_installed = False


def installed():
    return _installed


def install():
    """Lasts until the process ends. Call it before anything else of srdw_fast is used."""
    global _installed
    if _installed:
        return
    runtime.replace()
    launches.replace()
    run = threading.Thread.run

    def run_in_modes(thread):
        with Functions(), Operators():
            run(thread)

    threading.Thread.run = run_in_modes
    Functions().__enter__()
    Operators().__enter__()
    _installed = True


def pytest_load_initial_conftests():
    install()
