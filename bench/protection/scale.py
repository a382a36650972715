"""Issuing, and a very large model: `python -m bench.protection.scale --help`."""

import filecmp
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import click
import psutil
import torch
from safetensors.torch import save_file

import srdw_fast as sf
from bench.clock import stopwatch, timed
from bench.protection.subjects import RESNET50, key, load, table
from srdw_fast.checkpoints import locate
from srdw_fast.devices import choose_device
from srdw_fast.files import sync

Rows = Iterator[tuple[object, ...]]
_CAP = 2 << 30


def seconds(work: Callable[[], object]) -> float:
    return timed(work).wall


def run(line: str, cap: int | None = None) -> None:
    def limit() -> None:
        if cap:
            resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))

    program, *arguments = line.split()
    program = str(Path(sys.executable).with_name(program)) if program == "srdw-fast" else program
    subprocess.run([program, *arguments], check=True, capture_output=True, preexec_fn=limit)


def in_memory(count: int) -> Rows:
    for device in dict.fromkeys(["cpu", choose_device().type]):
        model, memory = {name: tensor.to(device) for name, tensor in load(RESNET50).items()}, []
        with stopwatch(device) as elapsed:
            for _ in sf.marked_copies(model, key(), (f"Licensee {number}" for number in range(count))):
                memory.append(psutil.Process().memory_info().rss >> 20)
        yield device, count, f"{count / elapsed.wall:.1f}", memory[count // 100], memory[-1]


def to_disk(count: int, batch: int = 50) -> Rows:
    """Each batch is deleted before the next. The three ways take turns."""
    source = Path(shutil.copyfile(locate(RESNET50) / "model.safetensors", "source.safetensors"))

    def copy(durable: bool) -> None:
        Path("out").mkdir()
        for number in range(batch):
            shutil.copyfile(source, f"out/{number}")
            if durable:
                sync(Path(f"out/{number}"))

    ways: dict[str, Callable[[], object]] = {
        "issue": lambda: sf.issue(source, key(), [f"Licensee {number}" for number in range(batch)], "out"),
        "copy and fsync": lambda: copy(True),
        "copy into the page cache": lambda: copy(False),
    }
    spent = dict.fromkeys(ways, 0.0)
    for _ in range(count // batch):
        for name, way in ways.items():
            spent[name] += seconds(way)
            shutil.rmtree("out")
            os.sync()
    for name, total in spent.items():
        yield name, count, f"{count / total:.1f}", f"{total / spent['issue']:.2f}"


def large(sizes: tuple[int, ...]) -> Rows:
    """Shards of 1 GB, each with 30 different 4,096 x 4,096 bfloat16 matrices."""
    noise = (torch.randn(2 * 4096 * 4096) * 0.02).bfloat16()
    for gigabytes in sizes:
        Path("large").mkdir()
        index: dict[str, str] = {}
        for shard in range(gigabytes):
            starts = {f"layers.{n}.weight": n * 50021 for n in range(30 * shard, 30 * shard + 30)}
            tensors = {name: noise[at : at + 4096**2].view(4096, 4096).clone() for name, at in starts.items()}
            save_file(tensors, f"large/model-{shard}.safetensors")
            index |= dict.fromkeys(tensors, f"model-{shard}.safetensors")
        Path("large/model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
        os.sync()
        lines = (
            "protect large --message Acme -o large-marked",
            "verify large-marked",
            "restore large-marked -o large-back",
        )
        times = [seconds(lambda: run(f"srdw-fast {line} --key owner.key", _CAP)) for line in lines]  # noqa: B023
        same = all(filecmp.cmp(path, Path("large-back", path.name), shallow=False) for path in Path("large").iterdir())
        yield gigabytes, *(f"{spent:.1f}" for spent in times), same
        for path in Path().glob("large*"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


@click.command()
@click.argument("stages", nargs=-1, type=click.Choice(["memory", "disk", "large"]))
@click.option("--copies", default=1000, show_default=True)
@click.option(
    "--gigabytes", multiple=True, default=(2, 4, 8), show_default=True, help="Needs three times that on disk."
)
def main(stages: tuple[str, ...], copies: int, gigabytes: tuple[int, ...]) -> None:
    """Runs the named STAGES, or all, in the folder for temporary files."""
    tables = {
        "memory": ("Device | Copies | Copies a second | MiB resident at 1% | at the end", in_memory(copies)),
        "disk": ("To disk | Copies | Copies a second | Speed of issue against it", to_disk(copies)),
        "large": ("GB | protect, s | verify, s | restore, s | Identical files", large(gigabytes)),
    }
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        run("srdw-fast keygen -o owner.key")
        for stage in stages or tables:
            table(*tables[stage])


if __name__ == "__main__":
    main()
