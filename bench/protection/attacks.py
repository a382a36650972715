"""Seconds for each attack on ResNet-50: `SRDW_FAST_DATA=... python -m bench.protection.attacks [WORD...]`."""

import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

import srdw_fast as sf
from bench.clock import timed
from bench.protection.subjects import RESNET50, table
from srdw_fast.checkpoints import locate
from srdw_fast.srdw.loading import load_classifier

IMAGES = 32
SHORT = "steps=2,batch=8"


def seconds(work: Callable[[], object]) -> str:
    """Wall and, in brackets, CPU."""
    elapsed = timed(work)
    return f"{elapsed.wall:.2f} ({elapsed.cpu:.2f})"


def rows(words: list[str], scratch: Path) -> Iterator[tuple[str, str, str]]:
    root, folder = locate(RESNET50), scratch / "images"
    folder.mkdir()
    for path in sorted(Path(os.environ["SRDW_FAST_DATA"], "imagenet-sample", "val").iterdir())[:IMAGES]:
        (folder / path.name).mkdir()
        (folder / path.name / "0.jpg").symlink_to(min(path.iterdir()))
    model, data = load_classifier(root), sf.srdw.open_dataset(folder)
    texts = ["prune:0.4", "quantise:8", "cast:float16", "noise:0.1", f"average:{root}", "overwrite", "permute", "fold"]
    texts += [f"new-head:{SHORT}", "recalibrate", f"fine-tune:{SHORT}", f"distil:{SHORT}", f"adapt:dann,{SHORT}"]
    for number, text in enumerate(text for text in texts if not words or text.partition(":")[0] in words):
        attack = sf.attacks.parse(text, data, data)
        line = ["attack", root, text, "--data", folder, "--target", folder, "-o", scratch / str(number)]
        command = partial(subprocess.run, [sys.executable, "-m", "srdw_fast", *line], check=True, capture_output=True)
        yield f"`{text.replace(str(root), 'COPY')}`", seconds(partial(attack, model)), seconds(command)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(f"<!-- {torch.get_num_threads()} thread(s) -->")
    with tempfile.TemporaryDirectory() as temporary:
        table("Attack | Python | Command", rows(sys.argv[1:], Path(temporary)))
