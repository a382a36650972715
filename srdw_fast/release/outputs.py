"""Where a command may write, and how a finished model gets there."""

import filecmp
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from srdw_fast.checkpoints.formats import format_by_name, format_of
from srdw_fast.errors import InputError
from srdw_fast.files import check_new
from srdw_fast.staging import exclusive, publish, sync_all


def check_output(source: Path, output: Path, overwrite: bool, inputs: Iterable[Path] = ()) -> None:
    """A model's output has the model's form, and takes the place of no input."""
    check_apart(output, [source, *inputs])
    if source.is_dir() and output.is_dir() and not output.is_symlink() and not any(output.iterdir()):
        return
    check_new(output, overwrite and not source.is_dir())
    form, named = None if source.is_dir() else format_of(source), format_by_name(output.name)
    if form and (not form.markable or (form.name == "safetensors" and source.suffix == output.suffix)):
        return
    if named and named != form:
        what = f"a {form.name} file" if form else "a folder"
        raise InputError(f"the output is {what}, like the input, so it cannot be called {output.name}")


def deliver(
    staged: Path,
    source: Path,
    output: Path,
    overwrite: bool,
    inputs: Iterable[Path] = (),
    beside: Mapping[Path, bytes] | None = None,
) -> None:
    """Gives a finished model its name, after the files `beside` it: its receipt and its signature.

    The outputs are checked again, since they may have appeared during the work.
    """
    drafts = {path: staged.with_name(path.suffix) for path in beside or {}}
    for path, data in (beside or {}).items():
        drafts[path].write_bytes(data)
    for draft in (staged, *drafts.values()):
        sync_all(draft)
    with exclusive(output) as check_held:
        check_output(source, output, overwrite, inputs)
        for path, draft in drafts.items():
            check_apart(path, [source])
            repeated = path.is_file() and filecmp.cmp(path, draft, shallow=False)  # what a killed run left
            check_new(path, overwrite or repeated, is_receipt=path.suffix == ".receipt")
        check_held()
        if drafts and not output.is_dir():
            output.unlink(missing_ok=True)  # an older model must not outlast its receipt
        for path, draft in drafts.items():
            publish(draft, path, overwrite=True)
        publish(staged, output, overwrite)


def check_file(output: Path, overwrite: bool, inputs: Iterable[Path | None] = ()) -> None:
    """For an output that is one file of any kind. An input that was not given is None."""
    check_apart(output, filter(None, inputs))
    check_new(output, overwrite)


def paths_among(*given: object) -> list[Path]:
    """Those of some arguments that name a file or folder, rather than a hub id or something in memory."""
    return [Path(path) for path in given if isinstance(path, str | os.PathLike) and Path(path).exists()]


def check_apart(output: Path, inputs: Iterable[Path]) -> None:
    place = Path(os.path.realpath(output))
    for path in inputs:
        if place.is_relative_to(path.resolve()) or (output.exists() and output.samefile(path)):
            raise InputError(f"cannot write {output}: it is the input {path}, or lies inside it")
