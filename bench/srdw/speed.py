"""The time of the whole command `srdw-fast srdw protect`, with its output going to a log.

python -m bench.srdw.speed [--model timm/resnet50.a1_in1k] [--side 224] [--python OTHER_PYTHON ...]

It marks a pretrained classifier with the 1,000 ImageNet images, once with each interpreter, so that two installed
versions can be timed side by side.
"""

import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from bench.clock import stopwatch
from bench.srdw.harness import key_for, parser
from srdw_fast.vision.pixels import IMAGENET


def logged(command: list[str]) -> float:
    """Runs it, passes its lines on, and gives its longest silence in seconds."""
    times = [time.monotonic()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        for line in process.stdout or ():
            times.append(time.monotonic())
            print(f"  {times[-1] - times[0]:4.0f} s  {line}", end="", flush=True)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return max(later - earlier for earlier, later in pairwise(times))


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--model", default="timm/resnet18.a1_in1k")
    options.add_argument("--side", type=int, default=224, help="of the images, in pixels")
    options.add_argument("--python", nargs="+", default=[sys.executable])
    options.set_defaults(seeds=[0])
    arguments = options.parse_args()
    mean, std = (",".join(map(str, values)) for values in IMAGENET)
    for seed in arguments.seeds:
        for python in arguments.python:
            with tempfile.TemporaryDirectory() as folder:
                key_for(seed).save(key := Path(folder, "owner.key"))
                command = [
                    *(python, "-m", "srdw_fast", "srdw", "protect", arguments.model, "--key", key, "--message", "Acme"),
                    *("--source", arguments.data / "imagenet-sample/val", "-o", Path(folder, "marked")),
                    *("--shape", f"3x{arguments.side}x{arguments.side}", "--mean", mean, "--std", std),
                    *("--device", arguments.device),
                ]
                with stopwatch() as elapsed:
                    silence = logged(list(map(str, command)))
            times = f"{elapsed.cpu:.0f} s CPU, {elapsed.wall:.0f} s wall, silent for at most {silence:.0f} s"
            print(f"{python}, {arguments.model} at {arguments.side} pixels, seed {seed}: {times}", flush=True)


if __name__ == "__main__":
    main()
