"""Answers that were collected by hand, or by another program, in a CSV file."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from srdw_fast import tables
from srdw_fast.errors import InputError
from srdw_fast.files import PathLike, read_limited

MAX_BYTES, MAX_SCORES = 1 << 28, 1 << 26
_BATCH = 16


@dataclass(frozen=True)
class Sheet:
    """The batches of a sheet, for `trace_answers`. Inputs are prepared as they are needed."""

    inputs: list[str]  # the different cells of the column `input`
    answers: tuple[Tensor, ...]  # a row for each input: its scores, its label, or its top scores and their classes
    prepare: Callable[[list[str]], Any]  # turns some of the inputs into what the original takes

    def __len__(self) -> int:
        return math.ceil(len(self.inputs) / _BATCH)

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        for start in range(0, len(self.inputs), _BATCH):
            answers = tuple(one[start : start + _BATCH] for one in self.answers)
            yield self.prepare(self.inputs[start : start + _BATCH]), answers if answers[1:] else answers[0]


def read_answers(path: PathLike, prepare: Callable[[list[str]], Any], classes: Sequence[str] = ()) -> Sheet:
    """Reads a CSV file of answers. `prepare` turns a list of its `input` cells into the original's input.

    Its other columns are `class` and `score`, with a row for each of an input's top few; `class` alone; or a column
    for each number of the output. A class is one of `classes`, or its number.
    """
    path = Path(path)
    text = tables.decoded(read_limited(path, MAX_BYTES, "a sheet of answers"), path)
    found = next(
        tables.headings(tables.lines_of(text), lambda cells: "input" in cells and any(set(cells) - {"input"})), None
    )
    if not found:
        raise InputError(f"{path} has no row of headings with `input` and the answer's columns")
    # A heading of many dimensions is longer than the part by which it was found.
    rows = tables.split_rows(list(tables.lines_of(text))[found.line - 1 :], found.separator, path, found.line - 1)
    table = tables.Table(found.separator, [tables.heading(cell) for cell in next(rows)[1]], rows)
    columns, numbers = table.columns, {tables.heading(name): number for number, name in enumerate(classes)}
    repeated = {tables.heading(name) for number, name in enumerate(classes) if numbers[tables.heading(name)] != number}
    scored = [
        at for at, name in enumerate(columns) if (name == "score" if "class" in columns else name not in ("input", ""))
    ]
    given = defaultdict[str, dict[int, float]](dict)
    for line, cells in table.records():
        where, own = f"{path}, line {line}", dict(zip(columns, cells, strict=False))
        if not own["input"] or any(cells[len(columns) :]):
            raise InputError(f"{where}: a row needs an input, and no more cells than there are headings")
        scores = [_number(cells[at], where) for at in scored]
        answer = dict(enumerate(scores))
        if "class" in own:
            if tables.heading(own["class"]) in repeated:
                raise InputError(f"{where}: several classes are called {own['class']!r}: give its number")
            answer = {_class(own["class"], numbers, where): scores[0] if scores else 0.0} if own["class"] else {}
        for index, score in answer.items():
            if not math.isnan(score) and given[own["input"]].setdefault(index, score) != score:
                raise InputError(f"{where}: {own['input']!r} already has another score there")
    if not given:
        raise InputError(f"{path} holds no answers")
    width = max(map(len, given.values())) if "class" in columns else len(scored)
    if width * len(given) > MAX_SCORES:
        raise InputError(f"{path} holds more than {MAX_SCORES:,} scores")
    if "class" not in columns:
        dense = [[own.get(at, math.nan) for at in range(width)] for own in given.values()]
        return Sheet(list(given), (torch.tensor(dense, dtype=torch.float64),), prepare)
    indices = torch.tensor([[*own, *[-1] * (width - len(own))] for own in given.values()])
    if not scored:
        if width > 1:
            raise InputError(f"{path} gives an input several classes: add a column `score`, or keep only the first")
        return Sheet(list(given), (indices[:, 0],), prepare)
    values = [[*own.values(), *[math.nan] * (width - len(own))] for own in given.values()]
    return Sheet(list(given), (torch.tensor(values, dtype=torch.float64), indices), prepare)


def _number(cell: str, where: str) -> float:
    try:
        return (
            float(cell.removesuffix("%").replace(",", ".")) / (100 if cell.endswith("%") else 1) if cell else math.nan
        )
    except ValueError:
        raise InputError(f"{where}: {cell[:40]!r} is not a number") from None


def _class(cell: str, numbers: dict[str, int], where: str) -> int:
    if tables.heading(cell) in numbers:
        return numbers[tables.heading(cell)]
    if not (cell.isdecimal() and len(cell) < 10):
        raise InputError(f"{where}: {cell[:40]!r} is neither one of `classes` nor a class's number")
    return int(cell)
