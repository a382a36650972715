"""What a receipt and a record must hold, checked before any of it reaches a kernel."""

from itertools import pairwise
from typing import Any

import numpy as np

from srdw_fast.matching.sketches import PATCH, anchors
from srdw_fast.ops.fingerprint import BINS
from srdw_fast.ops.tensors.entry import matrix_shape
from srdw_fast.ops.tensors.formats import FORMATS
from srdw_fast.stored.directory import Directory, Layout
from srdw_fast.stored.schema import COUNT, Fields, fits, insist

_WEIGHT, _STEP = range(1025), range(-(1 << 31), 1 << 31)
_SLOTS = {COUNT: (COUNT, _WEIGHT, str)}
_PATCHES = {COUNT: (np.ndarray, np.ndarray)}
_RECEIPT = Fields(
    {
        "directory": bytes,
        "record": bytes,
        "attachments": {str: bytes},
        "sketches": [(str, COUNT, _WEIGHT, (COUNT, COUNT), bytes)],
        "unmarked": bytes,
    },
    {"part": str, "parts": {str: bytes}},
)
_RECORD = Fields(
    {
        "digest": bytes,
        "edits": _PATCHES,
        "digits": _PATCHES,
        "tags": {COUNT: bytes},
        "frames": {COUNT: bytes},
        "notes": {str: bytes},
    },
    {
        "fingerprint": (_STEP, np.ndarray, _SLOTS, {COUNT: np.ndarray}, bool, float),
        "payload": (bytes, _STEP, _STEP, np.ndarray, _SLOTS),
        "excluded": [COUNT],
        "namesake": bytes,
    },
)


def check_receipt(fields: Any) -> None:
    insist(fits(fields, _RECEIPT) and 8 * len(fields["unmarked"]) == BINS, "the receipt")


def check_sketches(rows: list[list[Any]], directory: Directory) -> None:
    shapes = {item.names[0]: matrix_shape(item.layout.shape) for item in directory.listings if item.layout.grid}
    for name, _, _, (height, width), signs in rows:
        length = len(anchors((height, width))) * PATCH[0] * PATCH[1]
        insist(shapes.get(name) == (height, width) and 8 * len(signs) == length, "the receipt's sketch of a matrix")


def check_record(fields: Any, directory: Directory) -> None:
    insist(fits(fields, _RECORD), "the record")
    floats = {number: item.layout for number, item in enumerate(directory.listings) if item.layout.dtype in FORMATS}
    bearers = {number: floats[number] for number in directory.grids}
    for number, (gaps, patterns) in (*fields["edits"].items(), *fields["digits"].items()):
        insist(_inside(gaps, floats.get(number)) and len(gaps) == len(patterns), "the record of old values")
    tags = all(n in bearers and len(old) == 8 * bearers[n].blocks for n, old in fields["tags"].items())
    frames = all(n in bearers and 16 * len(old) <= bearers[n].count for n, old in fields["frames"].items())
    insist(tags and frames, "the record of the seal")
    excluded = [*fields.get("excluded", ()), len(directory.listings)]
    insist(all(left < right for left, right in pairwise(excluded)), "the record of excluded tensors")
    if "fingerprint" in fields:
        _, steps, slots, spared, *_ = fields["fingerprint"]
        inside = all(_inside(gaps, bearers.get(number)) for number, gaps in spared.items())
        insist(len(steps) == BINS and inside and _on_bearers(slots, bearers), "the record of the fingerprint")
    if "payload" in fields:
        *_, steps, slots = fields["payload"]
        insist(
            len(steps) % BINS == 0 and len(steps) <= 64 * BINS and _on_bearers(slots, bearers),
            "the record of the payload",
        )


def _inside(gaps: np.ndarray, layout: Layout | None) -> bool:
    """Whether the gaps lead to increasing indices of that tensor. Their sum in integers could wrap."""
    return layout is not None and bool(gaps[1:].all()) and float(gaps.sum(dtype=np.float64)) < layout.count


def _on_bearers(slots: dict[int, list[Any]], bearers: dict[int, Layout]) -> bool:
    return all(number in bearers and grid == bearers[number].grid for number, (_, _, grid) in slots.items())
