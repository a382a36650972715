"""The commands, each as a whole process on safetensors files."""

import os
import pathlib
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from functools import partial

from safetensors.torch import load_file

import srdw_fast as sf
from bench.paths.marks import COMPARE, DISPUTE, MARK, VERIFY, licensees
from bench.paths.path import Path
from bench.protection.subjects import MESSAGE, key

_ISSUED_BYTES, _MOST_ISSUED = 1 << 30, 20


def command(name: str, line: str, limit: Mapping[str, float], folder: pathlib.Path, code: int = 0) -> Path:
    """What a command writes has a name that starts with `out`."""
    arguments = [sys.executable, "-m", "srdw_fast", *line.split()]
    environment = os.environ | {"PYTHONPATH": str(pathlib.Path(sf.__file__).parents[1])}
    call = partial(subprocess.run, arguments, cwd=folder, env=environment, capture_output=True)
    return Path(f"$ {name}", call, limit, partial(clear, folder), lambda done: done.returncode == code)


def paths(source: pathlib.Path) -> Iterator[Path]:
    folder, start = source.parent, {"start": 1}
    for seed, name in enumerate(("owner", "thief")):
        key(seed).save(folder / name)
    (folder / "public").write_bytes(key(0).public_pem())
    names = licensees(max(2, min(_ISSUED_BYTES // source.stat().st_size, _MOST_ISSUED)))
    issue = partial(sf.issue, source, key(0), names, folder / "out")
    yield Path("issue, each", issue, {"write": 1, "sha256": 1}, partial(clear, folder), items=len(names))
    sent = partial(issue, copies_to=folder / "out-of-house")
    yield Path("issue to a URL, each", sent, {"write": 1, "sha256": 1}, partial(clear, folder), items=len(names))
    yield Path("open_copy", partial(_streamed, source), MARK | {"sha256": 1})
    clear(folder)
    sf.issue(source, key(0), names[:1], folder / "issued")
    ledger, public = folder / "issued/ledger.csv", key(0).public_pem()
    marks = sf.protect_checkpoint(source, key(0), MESSAGE, folder / "marked").marks
    with pathlib.Path(shutil.copyfile(folder / "marked", folder / "changed")).open("r+b") as changed:
        changed.seek(-4, os.SEEK_END)
        changed.write(b"edit")
    (folder / "names.txt").write_text("\n".join(names[:2]))

    signed, suspects = {"sha256": 1, "hash": 1}, [folder / "marked", folder / "changed"]
    yield Path("sign", partial(sf.sign, source, key(0), signature=folder / "out.sig"), signed, partial(clear, folder))
    for form, suspect in (("file", folder / "marked"), ("loaded", load_file(folder / "marked"))):
        call = partial(sf.verify_signature, suspect, public, folder / "marked.sig")
        yield Path(f"verify_signature, {form}", call, {"hash": 1}, check=lambda found: found.intact)
    yield Path("scan, each", lambda: list(sf.scan(suspects, key(0), [ledger])), VERIFY, items=len(suspects))

    model, written = source.name, start | MARK | {"write": 1}
    for name, line, limit, code in (
        ("protect", f"protect {model} --key owner --message Acme -o out", written, 0),
        ("restore", "restore marked --key owner --receipt marked.receipt -o out", written, 0),
        ("issue, 2 copies", f"issue {model} --key owner --licensees names.txt -o out", written | {"write": 2}, 0),
        ("verify --key", "verify marked --key owner", start | VERIFY, 0),
        ("verify --public-key", "verify marked --public-key public", start | {"hash": 1}, 0),
        ("verify --receipt", "verify changed --key owner --receipt marked.receipt", start | VERIFY, 1),
        ("verify --original", f"verify changed --key owner --original {model}", start | COMPARE, 1),
        ("trace", "trace marked --key owner --ledger issued/ledger.csv", start | VERIFY, 0),
        ("scan", "scan marked --key owner --ledger issued/ledger.csv", start | VERIFY, 0),
        ("sign", f"sign {model} --key owner -o out.sig", start | signed, 0),
        ("report", "report marked --key owner -o out.html", start | VERIFY, 0),
        ("commit", f"commit {model} --key owner", start | {"hash": 1}, 0),
    ):
        yield command(name, line, limit, folder, code)
    if "fingerprint" in marks:
        sf.protect_checkpoint(folder / "marked", key(1), "mine", folder / "stolen")
        yield command("dispute", f"dispute stolen --first owner {model} --second thief marked", start | DISPUTE, folder)


def _streamed(source: pathlib.Path) -> None:
    with sf.open_copy(source, key(0), MESSAGE) as stream:
        while stream.read(1 << 20):
            pass


def clear(folder: pathlib.Path) -> None:
    for path in folder.glob("out*"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
