"""The mark of a quantised model: it moves only scales, outlasts the next rounding, and comes off exactly."""

import hashlib
import json
import struct
from dataclasses import astuple
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from samples import cloned, same_bits

import srdw_fast as sf
from srdw_fast.checkpoints import Checkpoint
from srdw_fast.marks.scales import grids, pattern
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.transfers import to_matrix
from srdw_fast.protection.dequantising import dequantised
from srdw_fast.protection.readers import READERS
from srdw_fast.stored.directory import Directory, Layout, Listing
from srdw_fast.stored.scales import MAX_STEP, Move, Place, Shift, Window

pytestmark = pytest.mark.filterwarnings("ignore::srdw_fast.errors.ReceiptRequiredWarning")
KEY, NAMES = sf.Key(bytes(range(32))), [f"licensee {number}" for number in range(50)]
VECTORS = Path(__file__).parents[1] / "vectors" / "scales"


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def floats(layers=4, height=512, width=768):
    return {
        f"layers.{n}.weight": torch.randn(height, width) * (0.5 + torch.rand(height, 1)) / 30 for n in range(layers)
    }


def in_groups(weight, group, top):
    groups = weight.float().unflatten(1, (-1, group))
    steps = groups.abs().amax(2, keepdim=True) / top
    return (groups / steps).round(), steps


def rounded(model, group=128, top=7):
    return {n: torch.mul(*in_groups(w, group or w.shape[1], top)).flatten(1).to(w.dtype) for n, w in model.items()}


def gguf(model, kind="Q8_0"):
    """The queries' rows count as interleaved. Q4_K's blocks have random integers."""

    def text(value):
        return struct.pack("<Q", len(value)) + value.encode()

    header, data = b"GGUF" + struct.pack("<IQQ", 3, len(model), 3), b""
    for name, value in (("general.architecture", "llama"), ("tokenizer.chat_template", "be kind")):
        header += text(name) + struct.pack("<I", 8) + text(value)
    header += text("llama.attention.head_count") + struct.pack("<II", 4, 4)
    for at, weight in enumerate(model.values()):
        number = {"F16": 1, "Q8_0": 8, "Q4_K": 12}[kind]
        header += text(f"blk.{at}.{'attn_q' if at % 2 else 'ffn_up'}.weight")
        header += struct.pack("<I2QIQ", 2, *weight.shape[::-1], number, len(data))
        codes, steps = in_groups(weight, 32 if kind == "Q8_0" else 256, 127)
        parts = [steps.half().view(torch.int8), codes.to(torch.int8)]
        if kind == "Q4_K":  # with subnormal scales
            parts = [
                (steps[:, :1] * times).repeat(1, steps.shape[1], 1).half().view(torch.int8) for times in (0.03, 0.2)
            ]
            parts += [torch.full((*steps.shape[:2], 12), 0x33, dtype=torch.int8), codes[..., :128].to(torch.int8)]
        data += (weight.half() if kind == "F16" else torch.cat(parts, 2)).numpy().tobytes()
    return header + bytes(-len(header) % 32) + data


def packed(model, scheme):
    tensors = {}
    for name, weight in model.items():
        stem, (height, width) = name.removesuffix("weight"), weight.shape
        codes, steps = in_groups(weight, {"rows": width, "gptq": 128}.get(scheme, 64), 7)
        codes, steps = (codes + 8).to(torch.uint8).flatten(1), steps.squeeze(2)
        if scheme == "rows":
            tensors |= {name: codes.to(torch.int8) - 8, f"{name}_scale": steps}
        elif scheme == "gptq":
            words = (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int32)
            zeros = torch.full((steps.shape[1], height // 8), 0x77777777, dtype=torch.int32)
            tensors |= {f"{stem}qweight": words.T, f"{stem}qzeros": zeros, f"{stem}scales": steps.T.half()}
        else:
            state = {"shape": [height, width], "blocksize": 64}
            own = {"absmax": steps.flatten(), "quant_map": torch.arange(16.0) - 8}
            if scheme == "nested":
                rest = (steps - steps.mean()).view(-1, 256)
                tops, state = (
                    rest.abs().amax(1),
                    state | {"nested_blocksize": 256, "nested_offset": steps.mean().item()},
                )
                own |= {"nested_absmax": tops, "nested_quant_map": torch.linspace(-1, 1, 256)}
                own["absmax"] = ((rest / tops[:, None] + 1) * 127.5).round().to(torch.uint8).flatten()
            own["quant_state.bitsandbytes__nf4"] = torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)
            tensors[name] = (codes[:, ::2] << 4 | codes[:, 1::2]).view(-1, 1)
            tensors |= {f"{name}.{part}": value for part, value in own.items()}
    return {name: tensor.contiguous() for name, tensor in tensors.items()}


def unpacked(model):
    weights = Checkpoint(Path(model)).parts[""] if isinstance(model, str | Path) else sf.Weights(model)
    return {entry.name: torch.from_numpy(to_matrix(entry).copy()) for entry in dequantised(weights)}


def named(model, *known, ledger=NAMES):
    return [one.name for one in sf.trace(model, KEY, ledger, *known).licensees]


def change(marked, original):
    return max(float((marked[name] - one).norm() / one.norm()) for name, one in original.items())


@pytest.mark.parametrize(
    ("group", "top", "dtype"),
    [(32, 7, torch.bfloat16), (128, 7, torch.float32), (256, 3, torch.float64), (64, 127, torch.float16)],
)
def test_floats_on_a_grid_keep_their_mark_through_the_next_rounding(group, top, dtype):
    original = rounded({name: weight.to(dtype) for name, weight in floats().items()}, group, top)
    original["layers.0.weight"][5, 300:304] = torch.tensor([torch.inf, torch.nan, -0.0, torch.finfo(dtype).max])
    receipt = sf.protect(marked := cloned(original), KEY, NAMES[7])
    assert "scale pattern" in receipt.open(KEY).marks and sf.verify(marked, KEY).intact
    assert named(rounded(marked, group, top)) == [NAMES[7]]
    assert not sf.verify(rounded(original, group, top), KEY).owned
    sf.restore(marked, KEY, receipt)
    assert same_bits(marked, original)


def test_only_a_grid_of_groups_is_taken_for_one(dtype):
    weight = floats(1)["layers.0.weight"].to(dtype)
    others = [weight, weight * (weight.abs() > 0.05), torch.rand_like(weight) - 0.5, (weight * 60).round() / 60]
    assert not any(grids.mostly_rounded(sf.Weights([one]).entries) for one in others)
    for group in (32, 64, 128, 256, 768):
        assert grids.run_of(sf.Weights(rounded({"": weight}, group)).entries[0]) == group


@pytest.mark.parametrize("scheme", ["nf4", "nested", "gptq", "rows"])
def test_packed_weights_keep_their_integers(scheme):
    model = floats(4, 8192, 96) if scheme == "rows" else floats()
    original = packed(model, scheme) | {"head.weight": torch.randn(64, 768) / 30}
    if scheme in ("nf4", "gptq"):
        del original["head.weight"]
    receipt = sf.protect(
        marked := cloned(original), KEY, NAMES[7], max_change=(allowed := 0.15 if scheme == "rows" else 0.04)
    )
    moved = {name for name in original if not torch.equal(marked[name], original[name])}
    assert moved and all(name.endswith(("absmax", "scales", "scale", "head.weight")) for name in moved)
    assert sf.verify(marked, KEY).intact and 0 < change(unpacked(marked), unpacked(original)) < 1.1 * allowed
    assert named(rounded(unpacked(marked), 32, 15)) == [NAMES[7]] and not sf.verify(original, KEY).owned
    with pytest.raises(sf.InputError, match="already bears"):
        sf.protect(marked, KEY, NAMES[8], max_change=allowed)
    sf.restore(marked, KEY, receipt)
    assert same_bits(marked, original)


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_K", "F16"])
def test_a_gguf_is_issued_traced_and_restored(kind):
    Path("a.gguf").write_bytes(gguf(floats(), kind))
    issued = sf.issue("a.gguf", KEY, NAMES[:2], "out")
    copy = Path("out", issued.written[1].copy)
    assert sf.verify(copy, KEY).intact and sf.verify_signature(copy, KEY.public_pem()).intact
    assert named(rounded(unpacked(copy), 64), ledger=issued.ledger) == [NAMES[1]]
    assert named("a.gguf", ledger=issued.ledger) == []
    receipt = Path("out/receipts", f"{copy.name}.receipt")
    sf.restore(copy, KEY, receipt, output="b.gguf")
    assert Path("b.gguf").read_bytes() == Path("a.gguf").read_bytes()
    sf.protect("a.gguf", KEY, NAMES[1], output="c.gguf")
    assert Path("c.gguf").read_bytes() == copy.read_bytes()


@pytest.mark.parametrize("kind", ["Q8_0", "F16"])
def test_a_leak_with_rescaled_rows_is_traced_but_not_through_a_sisters_ledger(kind):
    model = floats()
    sister = {name: weight + 0.4 * weight.std() * torch.randn_like(weight) for name, weight in model.items()}
    for name, weights in (("a", model), ("b", sister)):
        Path(f"{name}.gguf").write_bytes(gguf(weights, kind))
        issued = sf.issue(f"{name}.gguf", KEY, NAMES[:1], name)
    leak = unpacked(Path("b", issued.written[0].copy))
    Path("a.gguf").unlink()  # so that its original must come from a copy
    assert named(leak, ledger="b/ledger.csv") == NAMES[:1] and named(leak, ledger="a/ledger.csv") == []
    even = {name: weight / weight.norm(dim=-1, keepdim=True) for name, weight in leak.items()}
    assert named(even, ledger="b/ledger.csv") == NAMES[:1]


def test_the_seal_covers_every_byte_of_a_gguf():
    Path("a.gguf").write_bytes(gguf(floats(3, 256, 512)))
    sf.protect("a.gguf", KEY, "Acme", max_change=0.1, output="b.gguf")
    data = Path("b.gguf").read_bytes()
    start = len(data) - 3 * 256 * 16 * 34
    frames = [start + 34 * block for block in (0, 63, 64, 400, 256 * 16 + 200)]
    for at in [data.index(b"kind"), 4, start - 1, *frames, start + 1, start + 2, len(data) - 34, len(data) - 1]:
        Path("c.gguf").write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
        assert sf.verify("c.gguf", KEY).verdict == "changed", at
    Path("c.gguf").write_bytes(data + b"\0")
    assert sf.verify("c.gguf", KEY).verdict == "changed"
    with pytest.raises(sf.RestoreError, match="needs its receipt"):
        sf.restore("b.gguf", KEY, output="d.gguf")


def test_a_folder_ships_no_unmarked_gguf():
    Path("model").mkdir()
    Path("model/Q8_0.gguf").write_bytes(gguf(floats(3)))
    Path("model/mmproj.gguf").write_bytes(gguf(floats(3), "F16"))
    for output, shipped in (("alone", {"Q8_0.gguf", "mmproj.gguf"}), ("beside", {"model.safetensors"})):
        sf.protect("model", KEY, "Acme", output=output)
        assert sf.verify(output, KEY).intact and {file.name for file in Path(output).iterdir()} == shipped
        assert all(sf.verify(file, KEY).owned for file in Path(output).iterdir())
        save_file(floats(), "model/model.safetensors")


def test_the_receipt_and_the_original_see_through_disguises():
    original = packed(floats(), "nf4")
    receipt = sf.protect(marked := cloned(original), KEY, NAMES[7])
    turned = {f"{9 - at}": weight.T.contiguous() for at, weight in enumerate(unpacked(marked).values())}
    shuffled = {name: weight[torch.randperm(512)] for name, weight in unpacked(marked).items()}
    assert named(turned) == named(shuffled) == []
    assert named(turned, receipt) == named(shuffled, None, original) == [NAMES[7]]


def test_other_keys_find_no_more_than_the_bound_allows():
    sf.protect(marked := rounded(floats(2, 256, 1024), 32), KEY, "Acme", max_change=0.1)
    reports = [sf.verify(marked, sf.Key(bytes([seed]) * 32)) for seed in range(8)]
    assert min(one.log10_p for report in reports for one in report.evidence if one.mark == "scale pattern") > -3


def test_what_cannot_be_marked_is_said():
    with pytest.raises(sf.InputError, match="no place for the seal"):
        sf.protect(packed(floats(4, 256, 4096), "rows"), KEY, "Acme")
    with pytest.warns(sf.NoFingerprintWarning, match="scales are too few"):
        sf.protect(packed(floats(), "rows") | {"head.weight": torch.randn(512, 512)}, KEY, "Acme")
    sf.protect(marked := floats(), KEY, "Acme")
    with pytest.raises(sf.InputError, match="quantise the unmarked original"):
        sf.protect(packed(marked, "nf4"), KEY, "Globex")


def test_an_intact_copy_is_traced_by_its_seal_alone():
    Path("a.gguf").write_bytes(gguf(floats(1, 64, 1024)))
    with pytest.warns(sf.NoFingerprintWarning):
        issued = sf.issue("a.gguf", KEY, NAMES[:1], "out")
    assert named(Path("out", issued.written[0].copy), ledger=issued.ledger) == NAMES[:1]


def test_the_report_page_explains_every_reader():
    page = Path(sf.__file__).parent / "forensics" / "page.html"
    assert all(f'"{reader.mark}": (' in page.read_text() for reader in READERS)
    sf.write_report(VECTORS / "marked.gguf", KEY, "report.html")
    assert "Scale pattern" in Path("report.html").read_text()


def test_excluded_scales_stay():
    original = packed(floats(6), "gptq")
    sf.protect(marked := cloned(original), KEY, NAMES[7], exclude="layers.0")
    assert torch.equal(marked["layers.0.scales"], original["layers.0.scales"]) and named(unpacked(marked)) == [NAMES[7]]


@given(
    st.sampled_from(["uint8", "float16", "bfloat16", "float32", "float64"]), st.integers(0, 1 << 34), st.integers(0, 99)
)
def test_any_patterns_come_back_and_keep_their_signs(dtype, gain, seed):
    size, generator = getattr(torch, dtype).itemsize, np.random.default_rng(seed)
    data = generator.choice(np.array([0, 1, 0x7B, 0x7F, 0x80, 0xE0, 0xFF, 0x3C], np.uint8), 512 * size)
    window, before = Window(0, dtype, 0, (16, 32), (32 * size, size)), data.copy()
    move = Move(window, generator.permutation(16), Place(16, 64, 0, 16), gain, 0)
    tensors = {0: Entry.of_array("", "uint8", data.shape, 1, data)}
    shift = pattern.apply(tensors, KEY, Shift(generator.integers(-MAX_STEP, MAX_STEP, 1536), (move,)))
    assert (window.over(data ^ before) <= window.magnitudes[0]).all()
    pattern.undo(tensors, KEY, shift)
    assert (data == before).all()


@given(st.lists(st.integers(0, 9), min_size=6, max_size=6), st.lists(st.integers(0, 9), max_size=3), st.integers(1, 4))
def test_a_stored_shift_is_refused_or_stays_inside_its_tensor(numbers, indices, cell):
    number, offset, height, width, down, across = numbers
    window, indices = (
        Window(number // 8, "float16", offset, (height + 1, width + 1), (down, across)),
        np.array(indices, "u8"),
    )
    directory = Directory(0, b"", [Listing(("a",), True, Layout("uint8", (64,), 64, None))], np.zeros(1))
    row = [
        np.full(1536, MAX_STEP + 999),
        [(astuple(window), indices[:0], (height + 1, 4, 0, cell), 1 << 30, 0)],
        [indices],
    ]
    data = np.ones(200, np.uint8)
    try:
        pattern.undo({0: Entry.of_array("a", "uint8", (64,), 1, data[:64])}, KEY, Shift.from_row(row, directory))
    except sf.InputError:
        assert (data == 1).all()
    assert (data[64:] == 1).all()


def test_the_frozen_copy_opens():
    marked, receipt = VECTORS / "marked.gguf", VECTORS / "marked.gguf.receipt"
    assert sf.verify(marked, KEY).intact and sf.verify(unpacked(marked), KEY).message == "Acme"
    sf.restore(marked, KEY, receipt, output="a.gguf")
    assert hashlib.sha256(Path("a.gguf").read_bytes()).hexdigest().startswith("dd1b0cc482676044db9367371e5a08da")
