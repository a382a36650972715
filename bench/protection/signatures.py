"""The customer's check on real models: `python -m bench.protection.signatures --help`."""

import compileall
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import click
import timm
import torch
import transformers

import srdw_fast as sf
from bench.clock import timed
from bench.protection.subjects import RESNET50, key, table
from srdw_fast.checkpoints import locate
from srdw_fast.release.surroundings import file_digests

Rows = Iterator[tuple[object, ...]]
_MODELS = {
    RESNET50: ["timm"],
    "microsoft/resnet-50": ["AutoModelForImageClassification"],
    "sentence-transformers/all-MiniLM-L6-v2": ["AutoModel"],
    "openai-community/gpt2": ["AutoModelForCausalLM"],
    "google-bert/bert-base-uncased": ["AutoModel", "AutoModelForMaskedLM"],
}


def medians(*calls: Callable[[], object], rounds: int = 7) -> list[float]:
    """The processor's milliseconds for each call. They take turns, so that all meet the same machine."""
    times = [[timed(call).cpu for call in calls] for _ in range(rounds)]
    return [1e3 * statistics.median(column) for column in zip(*times, strict=True)]


def load(folder: Path, loader: str) -> Any:
    if loader == "timm":
        return timm.create_model(f"local-dir:{folder}", pretrained=True)
    return getattr(transformers, loader).from_pretrained(folder)


def loaded() -> Rows:
    for name, loaders in _MODELS.items():
        signature = sf.sign(folder := locate(name), key(0), signature="loaded.sig", overwrite=True).signature
        for loader in loaders:
            model = load(folder, loader)
            check = partial(sf.verify_signature, public_key=key(0).public_pem(), signature=signature)
            intact = check(model).intact and check(model.state_dict()).intact
            ours, hashing = medians(partial(check, model), partial(sf.ops.hash_blocks, model))
            matrices = [(tensor, weight) for tensor, weight in model.named_parameters() if weight.numel() > 1e5]
            tensor, weight = matrices[len(matrices) // 2]
            values, at = weight.data.view(-1), weight.numel() // 2
            values[at] = torch.nextafter(values[at], values[at] + 1)
            located = [(c.tensor, c.start <= at < c.stop) for c in check(model).changes] == [(tensor, True)]
            yield name, loader, intact, located, f"{ours:.0f}", f"{hashing:.0f}", f"{ours / hashing:.2f}"


def beside_model_signing(program: str) -> Rows:
    def passes(*line: object) -> bool:
        return subprocess.run(list(map(str, line)), capture_output=True).returncode == 0

    compileall.compile_dir(Path(sf.__file__).parent, quiet=1)  # as pip does, for the peer too
    own_program = Path(sys.executable).with_name("srdw-fast")
    Path("key.pub").write_bytes(key(0).public_pem())
    for form, source in (("folder", locate(RESNET50)), ("file", locate(RESNET50) / "model.safetensors")):
        shutil.copytree(source, f"sign-{form}") if source.is_dir() else shutil.copyfile(source, f"sign-{form}")
        sf.sign(f"sign-{form}", key(0))
        paths = {
            "protect": sf.protect_checkpoint(source, key(0), "Acme", f"protect-{form}").output,
            "issue": Path(f"issue-{form}", sf.issue(source, key(0), ["Acme"], f"issue-{form}").written[0].copy),
            "sign": Path(f"sign-{form}"),
        }
        for command, path in paths.items():
            options = "--signature", f"{path}.sig", "--public_key", "key.pub"
            theirs = partial(passes, program, "verify", "key", path, *options)
            ours = partial(passes, own_program, "verify", path, "--public-key", "key.pub")
            accepted, times = theirs() and ours(), medians(ours, theirs, rounds=5)
            with (path / "model.safetensors" if path.is_dir() else path).open("r+b") as file:
                file.seek(50_000_000)
                byte = file.read(1)[0]
                file.seek(-1, os.SEEK_CUR)
                file.write(bytes([byte ^ 1]))
            rejected = not (theirs() or ours())
            yield command, form, accepted, rejected, *(f"{ms:.0f}" for ms in times), f"{times[1] / times[0]:.1f}"


def issuing(copies: int = 20) -> Rows:
    source = locate(RESNET50)
    spent = timed(lambda: sf.issue(source, key(0), map(str, range(copies)), "release"))
    (hashing,) = medians(lambda: file_digests(source, ["model.safetensors"]))
    yield copies, f"{1e3 * spent.wall / copies:.0f}", f"{1e3 * spent.cpu / copies:.0f}", f"{hashing:.0f}"


@click.command()
@click.argument("stages", nargs=-1, type=click.Choice(["loaded", "peer", "issue"]))
@click.option("--model-signing", default="model_signing", show_default=True, help="The path of that program.")
def main(stages: tuple[str, ...], model_signing: str) -> None:
    """Runs the named STAGES, or all, in the folder for temporary files."""
    tables = {
        "loaded": ("Model | Loader | Intact | One weight located | Check, ms | Hashing, ms | Ratio", loaded()),
        "peer": (
            "Signed by | Form | Both accept it | Both reject one flipped bit | Ours, ms | model-signing, ms | Ratio",
            beside_model_signing(model_signing),
        ),
        "issue": ("Copies | Elapsed ms a copy | Processor ms a copy | Of which SHA-256", issuing()),
    }
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for stage in stages or tables:
            table(*tables[stage])


if __name__ == "__main__":
    main()
