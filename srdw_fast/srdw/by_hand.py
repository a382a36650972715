"""Key samples as PNG files, for a service that must be queried by hand, and the sheet that its answers go on."""

import os
import re
from pathlib import Path

from srdw_fast import tables
from srdw_fast.errors import InputError
from srdw_fast.files import PathLike, read_limited
from srdw_fast.keys import Key
from srdw_fast.protection.receipt import Receipt
from srdw_fast.srdw.blackbox import KeyReport, judge
from srdw_fast.srdw.samples.key_samples import KeySamples
from srdw_fast.staging import publish, staging

SHEET = "answers.csv"
COLUMNS = ("file", "class")
MAX_SHEET_BYTES = 1 << 20
_CLASS = re.compile(r"(\d{1,9})(?:[.,]00?)?")  # pandas writes 7.0 in a column with blanks; 1.000 could be a thousand


def file_names(count: int) -> list[str]:
    return [f"{number:03}.png" for number in range(count)]


def export(key: Key, receipt: Receipt | PathLike, folder: PathLike) -> list[Path]:
    """Write the key samples and a blank answers.csv into a new folder, readable by its owner alone.

    The labels are left out, so that whoever fills in the sheet cannot be swayed by them.
    """
    samples, folder = KeySamples.of(key, receipt), Path(folder)
    if os.path.lexists(folder):
        raise InputError(f"{folder} already exists: choose another name")
    if not folder.parent.is_dir():
        raise InputError(f"cannot write {folder}: the folder {folder.parent} does not exist")
    names = file_names(len(samples))
    with staging(folder.parent) as stage:
        draft = stage / "samples"
        draft.mkdir(mode=0o700)
        for name, data in zip(names, samples.as_png(), strict=True):
            (draft / name).write_bytes(data)
        (draft / SHEET).write_text("file,class\n" + "".join(f"{name},\n" for name in names))
        publish(draft, folder, overwrite=False)
    return [folder / name for name in names]


def verify_answers(sheet: PathLike, key: Key, receipt: Receipt | PathLike) -> KeyReport:
    """Judge a filled-in answers.csv. A blank or absent row counts as a miss."""
    samples = KeySamples.of(key, receipt)
    return judge(read_sheet(sheet, len(samples)), key, samples)


def read_sheet(path: PathLike, count: int) -> list[int | None]:
    """The answers in the key samples' order. Rows and columns may be in any order, and further columns are free."""
    path = Path(path)
    text = tables.decoded(read_limited(path, MAX_SHEET_BYTES, "an answer sheet"), path)
    table = tables.find_table(tables.lines_of(text), path, COLUMNS)
    if table is None or [table.columns.count(column) for column in COLUMNS] != [1, 1]:
        raise InputError(f"{path} must have one column headed 'file' and one headed 'class'")
    names, answers = file_names(count), dict[str, int | None]()
    for line, cells in table.records():
        name, answer = (cells[table.columns.index(column)] for column in COLUMNS)
        if not (name := name.lower()) and not answer:
            continue
        if name not in names or name in answers:
            raise InputError(f"{path}, line {line}: {name[:60]!r} is listed twice, or is not {names[0]} to {names[-1]}")
        if not (number := _CLASS.fullmatch(answer)) and answer:
            raise InputError(f"{path}, line {line}: give the class's number, counted from 0, not {answer[:60]!r}")
        answers[name] = int(number[1]) if number else None
    if all(answer is None for answer in answers.values()):
        raise InputError(f"{path} holds no answers: fill in its class column")
    return [answers.get(name) for name in names]
