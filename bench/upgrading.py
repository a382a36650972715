"""Stores one of everything with release 0.2.0, or opens it all with this code. bench/upgrade_check.sh runs both."""

import shlex
import shutil
import sys
from importlib import import_module
from pathlib import Path

import torch
from click.testing import CliRunner
from safetensors.torch import load_file

import srdw_fast as sf
from srdw_fast.cli import main
from srdw_fast.extras import require

KEY = "--key owner.key"
NETWORK = "--architecture small/network.py:build"
MODELS = ("model.safetensors", "half.pt", "training.ckpt", "sharded", "small/model.safetensors")


def command(line: str, says: str = "") -> str:
    result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)
    if result.exit_code or says not in result.output:
        sys.exit(f"FAILED: srdw-fast {line} exited with {result.exit_code}, and should say {says!r}:\n{result.output}")
    print(f"ok: srdw-fast {line}")
    return result.stdout


def store(tests: str) -> None:
    sys.path.insert(0, tests)
    context = import_module("docs.context")  # the models and pictures that the manual of 0.2.0 starts with
    key = sf.Key(bytes(range(32)))
    context.prepare(Path(), Path("issuing.md"), key)
    Path("small").mkdir()
    context.prepare(Path("small"), Path("srdw.md"), key)
    weights = load_file("model.safetensors")
    torch.save({name: own.half() if own.is_floating_point() else own for name, own in weights.items()}, "half.pt")
    torch.save({"state_dict": weights, "epoch": 3}, "training.ckpt")
    transformers = require("transformers")
    config = transformers.GPT2Config(vocab_size=3000, n_embd=384, n_head=6, n_layer=2, n_positions=64)
    transformers.GPT2LMHeadModel(config).bfloat16().save_pretrained("sharded", max_shard_size="4MB")

    for model in MODELS:
        name = model.replace("/", "-")
        command(f"protect {model} {KEY} --message Acme -o marked-{name}")
        command(f"issue {model} {KEY} --licensees licensees.txt -o release-{name}")
        Path(f"commitment-{name}").write_text(command(f"commit {model} {KEY}"))
    command("keygen -o other.key")
    command("protect model.safetensors --key other.key --message Acme --payload licensees.txt -o payload.safetensors")
    taught = f"{NETWORK} --shape 3x16x16 {KEY} --message Acme --source images -o taught.safetensors"
    command(f"srdw protect small/model.safetensors {taught}")
    command(f"srdw export {KEY} --receipt taught.safetensors.receipt -o sheet")
    command("hidden embed photo.jpg --number 17")
    command(f"hidden protect {KEY} --message Acme -o codec.safetensors")
    command("hidden embed photo.jpg --model codec.safetensors --number 17 --validation 143 -o paired.jpg")
    command("hidden train photos -o trained.safetensors --bits 48 --steps 2")


def same_bytes(first: Path, second: Path) -> None:
    pairs = [(own, second / own.name) for own in first.iterdir()] if first.is_dir() else [(first, second)]
    if any(own.read_bytes() != other.read_bytes() for own, other in pairs):
        sys.exit(f"FAILED: {second} differs from {first}")


def same_weights(first: str, second: str) -> None:
    """Release 0.2.0 saved a pickle afresh, so its marked copy no longer holds the original file's layout."""
    torch.testing.assert_close(torch.load(first), torch.load(second), rtol=0, atol=0)


def open_model(model: str) -> None:
    name = model.replace("/", "-")
    marked, release = f"marked-{name}", Path(f"release-{name}")
    command(f"verify {marked} {KEY} --receipt {marked}.receipt", "Acme")
    command(f"verify {marked} --public-key owner.key.pub")
    command(f"report {marked} {KEY} --receipt {marked}.receipt -o {name}.html")
    command(f"restore {marked} {KEY} --receipt {marked}.receipt -o restored-{name}")
    if model.endswith((".pt", ".ckpt")):
        same_weights(model, f"restored-{name}")
    else:
        same_bytes(Path(model), Path(f"restored-{name}"))
    command(f"commit {model} {KEY} --check commitment-{name}")

    [leak] = (path for path in release.glob("copies/globex-*") if path.suffix != ".sig")
    command(f"trace {leak} {KEY} --ledger {release}/ledger.csv", "Globex")
    command(f"verify {leak} --public-key owner.key.pub")
    lost = Path(shutil.move(leak, f"lost-{name}"))
    command(f"issue {model} {KEY} --licensees longer.txt -o {release}")
    command(f"verify {leak} --public-key owner.key.pub")
    if not model.endswith((".pt", ".ckpt")):
        same_bytes(lost, leak)


def open_all() -> None:
    Path("longer.txt").write_text(Path("licensees.txt").read_text() + "Umbrella\n")
    for model in MODELS:
        open_model(model)
    command("verify payload.safetensors --public-key other.key.pub")
    command("payload payload.safetensors --key other.key -o payload.txt")
    same_bytes(Path("licensees.txt"), Path("payload.txt"))

    taught = f"taught.safetensors {KEY} --receipt taught.safetensors.receipt"
    command(f"srdw verify {taught} {NETWORK}", "40 of 40")
    command(f"srdw verify-core {taught}")
    command(f"srdw export {KEY} --receipt taught.safetensors.receipt -o sheet-again")
    same_bytes(Path("sheet"), Path("sheet-again"))
    command(f"restore {taught} -o untaught.safetensors")
    same_bytes(Path("small/model.safetensors"), Path("untaught.safetensors"))

    command("hidden extract photo.marked.jpg --number", "17")
    command(f"hidden verify paired.jpg --model codec.safetensors {KEY}", "17")
    command(f"restore codec.safetensors {KEY} --receipt codec.safetensors.receipt -o plain-codec.safetensors")
    command("hidden extract photo.jpg --model trained.safetensors")


if __name__ == "__main__":
    step, *arguments = sys.argv[1:]
    if step == "store":
        store(*arguments)
    else:
        open_all()
