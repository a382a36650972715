"""Coverage-guided fuzzing of one parser, with atheris.

    PYTHONPATH=tests python -m fuzz receipt --seconds 180

Each new kind of fault, slow input or huge allocation is saved in tests/fuzz/findings, where the tests replay it.
"""

import argparse
import hashlib
import os
import pkgutil
import random
import resource
import sys
import tempfile
import time
import traceback
from importlib import import_module
from pathlib import Path

import atheris
import psutil

SLOW_SECONDS, HUGE_BYTES = 2, 1 << 30

# atheris never frees the result of a comparison, so code that compares large arrays is left as it is.
NUMERIC = [f"srdw_fast.{name}" for name in ("ops", "matching", "marks.chance", "marks.codes", "marks.digits")]

with atheris.instrument_imports(include=["srdw_fast"], exclude=NUMERIC, enable_loader_override=False):
    from fuzz.targets import TARGETS

    import srdw_fast as sf

    for module in pkgutil.iter_modules(import_module("srdw_fast.release").__path__):
        import_module(f"srdw_fast.release.{module.name}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--seconds", type=float, default=180, help="of CPU time")
    parser.add_argument("--findings", type=Path, default=Path(__file__).parent / "findings")
    options = parser.parse_args()
    scratch = tempfile.TemporaryDirectory()
    target, faults, runs = TARGETS[options.target](Path(scratch.name)), set(), 0
    (corpus := Path(scratch.name, "corpus")).mkdir()
    for number, seed in enumerate(target.seeds()):
        (corpus / str(number)).write_bytes(seed)
    deadline = time.process_time() + options.seconds

    def run(data):
        nonlocal runs
        if runs % 1000 == 0:
            ceiling = psutil.Process().memory_info().vms + HUGE_BYTES
            resource.setrlimit(resource.RLIMIT_AS, (ceiling, resource.RLIM_INFINITY))
        runs, start, fault = runs + 1, time.process_time(), None
        try:
            target.run(data)
        except sf.SrdwError:
            pass
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            last = [frame for frame in frames if "srdw_fast" in frame.filename or frame is frames[1]][-1]
            fault, detail = f"{type(error).__name__} at {Path(last.filename).name}:{last.lineno}", str(error)[:100]
        if time.process_time() - start > SLOW_SECONDS:
            fault, detail = "slow", f"{time.process_time() - start:.0f} s"
        if fault and fault not in faults:
            faults.add(fault)
            path = options.findings / f"{options.target}.{hashlib.sha256(data).hexdigest()[:8]}"
            path.write_bytes(data)
            print(f"{path.name}: {fault}: {detail!r}", flush=True)
        if start > deadline:
            print(f"{options.target}: {runs:,} runs, {len(faults)} findings", flush=True)
            scratch.cleanup()
            os._exit(bool(faults))  # libFuzzer never returns

    def mutate(data, size, seed):
        return target.mutate(data, random.Random(seed))[:size] if seed % 3 else atheris.Mutate(data, size)

    flags = [
        "-max_len=32768",
        "-timeout=60",
        "-rss_limit_mb=0",
        "-verbosity=0",
        f"-artifact_prefix={options.findings}/{options.target}.",
    ]
    atheris.Setup([sys.argv[0], str(corpus), *flags], run, custom_mutator=mutate)
    atheris.Fuzz()


main()
