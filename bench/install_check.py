"""Checks an installed srdw_fast: the main job, and that its kernels share torch's OpenMP runtime and threads.

    python -I bench/install_check.py

It needs Linux and the package's own dependencies, and no network.
"""

import json
import os
import subprocess
import sys
import sysconfig
import tempfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image
from safetensors.numpy import save_file

THREADS = 3
SITE = Path(sysconfig.get_path("platlib"))

# Each step runs in parallel. After each, the program prints the OpenMP runtimes and the number of threads.
STEPS = {
    "files": "import srdw_fast as sf; assert sf.verify('marked', sf.Key.load('owner.key')).intact",
    "torch": "import torch; torch.ones(1 << 22).exp()",
    "tensors": "import srdw_fast as sf; sf.ops.hash_blocks({'weight': torch.ones(1 << 22)})",
}
LOOK = """
import json, os, sys
runtimes = sorted({line.split()[-1] for line in open("/proc/self/maps") if "/libgomp" in line})
print(json.dumps([runtimes, len(os.listdir("/proc/self/task")), "torch" in sys.modules]))
"""


def run(folder: Path, *arguments: str | Path, threads: int = THREADS) -> str:
    settings = os.environ | {"OMP_NUM_THREADS": str(threads), "OMP_WAIT_POLICY": "passive", "OPENBLAS_NUM_THREADS": "1"}
    settings["MKL_DYNAMIC"] = "false"  # or torch takes no more threads than there are cores
    done = subprocess.run(arguments, cwd=folder, env=settings, capture_output=True, text=True)
    expect(done.returncode == 0, f"{arguments} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout


def expect(holds: object, fault: str) -> None:
    if not holds:
        sys.exit(f"FAILED: {fault}")


def check_main_job(folder: Path) -> None:
    def command(line: str) -> str:
        return run(folder, Path(sysconfig.get_path("scripts"), "srdw-fast"), *line.split())

    random = np.random.default_rng(0)
    weights = {f"layer{number}.weight": random.normal(0, 0.03, (1024, 1024)).astype("f4") for number in range(4)}
    (folder / "model").mkdir()
    save_file(weights, folder / "model/model.safetensors")
    (folder / "licensees.txt").write_text("Acme\nGlobex\n")

    command("keygen -o owner.key")
    command("protect model --key owner.key --message Acme -o marked")
    report = json.loads(command("verify marked --key owner.key --json"))
    expect(report["intact"] and report["message"] == "Acme", f"the mark did not read back: {report}")
    command("verify marked --public-key owner.key.pub")
    command("restore marked --key owner.key -o restored")
    original, restored = ((folder / name / "model.safetensors").read_bytes() for name in ("model", "restored"))
    expect(original == restored, "the original did not return")
    command("issue model --key owner.key --licensees licensees.txt -o release")
    [leak] = folder.glob("release/copies/globex-*/")
    trace = json.loads(command(f"trace {leak.relative_to(folder)} --key owner.key --ledger release/ledger.csv --json"))
    expect([suspect["name"] for suspect in trace["licensees"]] == ["Globex"], f"the leak was not traced: {trace}")
    print("The main job works.")
    print(command("doctor"), end="")
    Image.effect_mandelbrot((256, 256), (-2, -1.5, 1, 1.5), 50).convert("RGB").save(folder / "a.png")
    command("hidden embed a.png -o b.png")
    print("The bundled image model loads.")


def check_openmp(folder: Path, order: tuple[str, ...], threads: int = THREADS) -> None:
    code = "\n".join(STEPS[step] + LOOK for step in order)
    lines = run(folder, sys.executable, "-I", "-c", code, threads=threads).splitlines()
    torchs = [str((SITE / "torch/lib/libgomp.so.1").resolve())]
    for step, (runtimes, count, has_torch) in zip(order, map(json.loads, lines), strict=True):
        where = f"after the step {step!r} of {order}"
        expect(runtimes == torchs, f"{where}, the OpenMP runtimes are {runtimes}, not torch's alone")
        expect(count == threads, f"{where}, there are {count} threads, not {threads}")
        expect(not (has_torch and step == order[0] == "files"), "checking a file imported torch")
    print(f"{', then '.join(order)}: torch's OpenMP runtime alone, and {threads} threads in all.")


def main() -> None:
    spec = find_spec("srdw_fast")
    expect(spec and spec.origin == str(SITE / "srdw_fast/__init__.py"), f"srdw_fast is not installed in {SITE}: {spec}")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        check_main_job(folder)
        check_openmp(folder, ("files", "torch", "tensors"))
        check_openmp(folder, ("torch", "tensors", "files"))
        check_openmp(folder, ("files",), threads=1)


if __name__ == "__main__":
    main()
