"""A short trial of each native kernel, whose outcome must be the same wherever it runs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from srdw_fast import _native
from srdw_fast.errors import InputError, first_line
from srdw_fast.ops import (
    cells,
    dequantising,
    digits,
    elements,
    fingerprint,
    gradients,
    hashing,
    low_bits,
    pictures,
    pressing,
    pruning,
    shifts,
    survey,
    transposing,
)
from srdw_fast.ops.optimising import optimisers
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.formats import FORMATS
from srdw_fast.ops.tensors.table import Span
from srdw_fast.ops.tensors.weights import Weights

ROWS = 300  # enough for several tiles in every dtype


def all_trials(device: str, rows: int = ROWS) -> dict[tuple[str, str], Callable[[str], Any]]:
    """Each kernel's trial, by kernel and dtype. A trial takes the device, and returns the kernel's outcome."""
    trials = {(name, dtype): partial(_outcome, name, dtype, rows) for name in WEIGHT_TRIALS for dtype in FORMATS}
    if device == "cpu":
        trials |= {(name, "uint8"): partial(_picture_outcome, name) for name in PICTURE_TRIALS}
        trials |= {(name, "uint8"): partial(_code_outcome, name) for name in CODE_TRIALS}
    return dict(trials)


def wrong_kernels(device: str, rows: int = ROWS) -> dict[tuple[str, str], str]:
    """What went wrong on a device, by kernel and dtype. The standard is the CPU without vector extensions."""
    faults = {}
    for (name, dtype), trial in all_trials(device, rows).items():
        with _baseline():
            expected = trial("cpu")
        try:
            outcome = trial(device)
        except (InputError, RuntimeError) as error:
            faults[name, dtype] = first_line(error)
            continue
        if not (is_near(outcome, expected) if name in PICTURE_TRIALS else outcome == expected):
            faults[name, dtype] = "other bytes than the CPU's"
    return faults


@contextmanager
def _baseline() -> Iterator[None]:
    chosen = _native.host_backend()
    _native.use_host_backend("baseline")
    try:
        yield
    finally:
        _native.use_host_backend(chosen)


def _noise(shape: tuple[int, ...], dtype: torch.dtype, device: Any, seed: int = 0) -> Tensor:
    """Narrow types go through float32: torch rounds float64 to float16 in one step on aarch64, and in two on x86-64."""
    values = torch.from_numpy(np.random.default_rng(seed).normal(0, 0.03, shape))
    return (values if dtype == torch.float64 else values.float()).to(dtype).to(device)


def _outcome(name: str, dtype: str, rows: int, device: str) -> list[bytes]:
    """The bytes of the kernel's results, and of the weights afterwards."""
    tensors = [_noise(shape, getattr(torch, dtype), device) for shape in ((rows, 257), (33, 71))]
    results = WEIGHT_TRIALS[name](tensors) or ()
    arrays = [own.cpu().view(torch.uint8).numpy() if isinstance(own, Tensor) else own for own in (*results, *tensors)]
    return [np.asarray(array).tobytes() for array in arrays]


def _entries(tensors: list[Tensor]) -> list[Entry]:
    return list(Weights(tensors).entries)


def _spans(tensors: list[Tensor], **settings: int) -> list[Span]:
    return [Span(entry, entry.format, seed, **settings) for seed, entry in enumerate(_entries(tensors))]


def _check_digits(tensors: list[Tensor]) -> Any:
    tensors[0][-1, -1] = torch.inf
    try:
        digits.embed_digits(tensors, "01101", 2, repeat=True)
    except InputError as refusal:
        return [str(refusal)]


def _hash_blocks(tensors: list[Tensor]) -> Any:
    runs = np.tile(np.array([1, 20, 10], np.int64), (len(_entries(tensors)), 1))
    cleared = hashing.hash_tiles(_spans(tensors, tile_bytes=1 << 30), bytes(32), runs)
    return [cleared, *(hashing.hash_blocks(tensors, None, size) for size in (1024, 65536))]


def _find_edges(tensors: list[Tensor]) -> Any:
    tensors[0][::7, 5] = torch.finfo(tensors[0].dtype).max
    return [elements.find_edges(_spans(tensors, setting=16))]


def _find_faint(tensors: list[Tensor]) -> Any:
    return elements.find_faint(_spans(tensors, setting=_entries(tensors)[0].format.bias - 11))


def _copy_elements(tensors: list[Tensor]) -> Any:
    positions = np.arange(0, sum(tensor.numel() for tensor in tensors), 97)
    patterns = elements.gather(_entries(tensors), positions)
    elements.scatter(_entries(tensors), positions, patterns[::-1])
    return [patterns]


def _exchange_low_bits(tensors: list[Tensor]) -> Any:
    spans = _spans(tensors, tile_bytes=8192, bits=64)
    bits, _ = low_bits.exchange_low_bits(spans, 1)
    return low_bits.exchange_low_bits(spans, 0, bits)


def _press(tensors: list[Tensor]) -> Any:
    """Also what the other kernels read under the same shift."""
    entries, spans = _entries(tensors), _spans(tensors, tile_bytes=8192, bits=64)
    origins, positions = shifts.origins(entries, 1), np.arange(0, sum(entry.count for entry in entries), 97)
    origins[:, shifts.COLUMNS :] = [[e.matrix[1], 1 << e.format.mantissa, 0, 0, 5, 4096] for e in entries]
    shift = shifts.Shift(origins, [np.arange(fingerprint.BINS) % 41 - 20])
    bits, runs = low_bits.exchange_low_bits(spans, 0, shift=shift)
    faint = elements.find_faint(_spans(tensors, setting=entries[0].format.bias - 11), shift=shift)
    copies = [torch.empty_like(tensor) for tensor in tensors]
    sheet = pressing.Sheet(_spans(copies, tile_bytes=8192), entries, [0, 0], [0, -(-entries[0].nbytes // 8192)])
    tagging = pressing.Tagging(bytes(32), runs, np.arange(len(runs), dtype=np.uint64), 7)
    pressing.press(
        sheet, shift, shifts.Sparse(positions, positions % 2), shifts.Sparse(positions, positions % 3 % 2), tagging
    )
    return [bits, *faint, *copies]


def _prune(tensors: list[Tensor]) -> Any:
    masks = [pruning.prune(tensors, *settings, return_masks=True) for settings in ((0.2, "tensor"), (0.6, "global"))]
    return [mask for own in masks for mask in (own or {}).values()]


def _step(kind: Any, variants: list[dict[str, float]], tensors: list[Tensor]) -> None:
    for settings in variants:
        optimiser = kind(tensors, [tensors[0] > 0, tensors[1] < 1], lr=0.01, weight_decay=0.1, **settings)
        for seed in (1, 2):
            for tensor in tensors:
                tensor.grad = _noise(tuple(tensor.shape), tensor.dtype, tensor.device, seed)
            optimiser.step()


# Each is named after its function in `_native`, takes two matrices and returns its results, if it has any.
WEIGHT_TRIALS: dict[str, Callable[[list[Tensor]], Any]] = {
    "check_digits": _check_digits,
    "embed_digits": lambda own: digits.embed_digits(own, "01101", 2, repeat=True),
    "extract_digits": lambda own: [digits.extract_digits(own, None, decimal) for decimal in (2, 9)],
    "hash_blocks": _hash_blocks,
    "survey": lambda own: [repr(survey.survey(_entries(own)))],
    "read_fingerprint": lambda own: fingerprint.read_fingerprint(_spans(own, setting=4096)),
    "shift_fingerprint": lambda own: fingerprint.shift_fingerprint(
        _spans(own, setting=4096), np.arange(fingerprint.BINS) % 41 - 20
    ),
    "bin_gradient": lambda own: [
        gradients.bin_gradient(_spans(own)[0], own[0].flip(0), own[0].new_full((1,), 1e8, dtype=torch.float32))
    ],
    "find_edges": _find_edges,
    "find_faint": _find_faint,
    "copy_elements": _copy_elements,
    "exchange_low_bits": _exchange_low_bits,
    "run_energies": lambda own: [cells.run_energies(_entries([own[0].view(-1)[:2304]]), run) for run in (1, 16, 64)],
    "press": _press,
    "prune": _prune,
    "masked_adam": partial(_step, optimisers.MaskedAdam, [{}]),
    "masked_sgd": partial(_step, optimisers.MaskedSGD, [{}, {"momentum": 0.9}]),
}

# These run on the CPU alone, and agree only up to rounding. Each takes pixels and a tile of noise.
PICTURE_TRIALS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum_repeats": lambda pixels, tile: pictures.sum_repeats(pixels, tile[0, 0, :3, :3], 1.0),
    "cell_variances": lambda pixels, tile: pictures.cell_variances(pixels, tile[0, 0, 0, :3]),
    "add_repeats": lambda pixels, tile: pictures.add_repeats(pixels, tile, torch.tensor(300.0)),
}


# These run on the CPU alone too, and agree exactly. Each takes rows of random bytes.
CODE_TRIALS: dict[str, Callable[[np.ndarray], list[np.ndarray]]] = {
    "bin_levels": lambda codes: [cells.bin_levels(codes[:, :9] / 7, codes.tobytes()[: 8 + 256 * 9], 3)],
    "transpose": lambda codes: [
        transposing.transposed(Entry.of_array("", "bfloat16", (256, 320), 2, codes), slice(1, None), np.arange(3, 100))
    ],
    "dequantise_blocks": lambda codes: [
        dequantising.dequantise_blocks(kind, codes[:, : 3 * kind.size])
        for kind in dequantising.BLOCK_TYPES.values()
        if kind.native
    ],
    "dequantise_groups": lambda codes: [
        dequantising.dequantise_groups(codes[:, :50], codes[:, :2] / 7, codes[:, :4] / 9, codes[:, 4:8] / 3, 100, 32)
    ],
}


def _code_outcome(name: str, device: str) -> list[bytes]:
    codes = np.random.default_rng(0).integers(256, size=(256, 640), dtype=np.uint8)
    return [np.nan_to_num(weights).tobytes() for weights in CODE_TRIALS[name](codes)]


def _picture_outcome(name: str, device: str) -> Any:
    pixels = torch.from_numpy(np.random.default_rng(0).integers(256, size=(2, 3, 70, 90), dtype=np.uint8))
    return PICTURE_TRIALS[name](pixels, _noise((1, 3, pictures.REPEAT, pictures.REPEAT), torch.float32, device))


def is_near(outcome: Any, expected: Any) -> bool:
    allowed = 1e-4 * expected.abs().max() if expected.is_floating_point() else 1
    return bool((outcome.float() - expected.float()).abs().max() <= allowed)
