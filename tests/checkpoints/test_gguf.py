import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner

import srdw_fast as sf
from srdw_fast.checkpoints import Checkpoint
from srdw_fast.cli import main
from srdw_fast.ops.tensors import pages
from srdw_fast.protection.dequantising import dequantised

KEY = sf.Key(bytes(range(32)))
NAMES = [f"Licensee {number}" for number in range(20)]
LAYER = {"self_attn.q_proj": "attn_q", "self_attn.k_proj": "attn_k", "self_attn.o_proj": "attn_output"}
LAYER |= {"mlp.up_proj": "ffn_up", "mlp.down_proj": "ffn_down"}
SETTINGS = {"general.architecture": "llama", "llama.attention.head_count": 4}


def text(value):
    return struct.pack("<Q", len(value)) + value.encode()


def gguf(tensors, settings=SETTINGS, version=3, kind=8):
    """In Q8_0."""
    header, data = b"GGUF" + struct.pack("<IQQ", version, len(tensors), len(settings)), b""
    for name, value in settings.items():
        header += text(name) + (b"\x08\0\0\0" + text(value) if isinstance(value, str) else struct.pack("<II", 4, value))
    for name, tensor in tensors.items():
        header += text(name) + struct.pack(f"<I{tensor.ndim}QIQ", tensor.ndim, *tensor.shape[::-1], kind, len(data))
        steps = (tensor.reshape(-1, 32).abs().amax(1, keepdim=True) / 126).half()
        codes = (tensor.reshape(-1, 32) / steps).round().to(torch.int8)
        data += torch.cat([steps.view(torch.int8), codes], 1).numpy().tobytes()
    return header + bytes(-len(header) % 32) + data


def converted(tensors):
    found = {}
    for name, tensor in tensors.items():
        _, _, layer, own = name.removesuffix(".weight").split(".", 3)
        if own.endswith(("q_proj", "k_proj")):
            tensor = tensor.unflatten(0, (4, 2, -1)).transpose(1, 2).flatten(0, 2)
        found[f"blk.{layer}.{LAYER[own]}.weight"] = tensor
    return found


@pytest.fixture(scope="module")
def models():
    """All matrices have one shape, so each one's rank depends on the order of the names."""
    torch.manual_seed(0)
    original = {f"model.layers.{n}.{own}.weight": torch.randn(320, 320) / 30 for n in (2, 10) for own in LAYER}
    marked = {name: tensor.clone() for name, tensor in original.items()}
    sf.protect(marked, KEY, NAMES[3])
    return original, marked


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_tensors_get_back_their_names_and_rows(models):
    Path("a.gguf").write_bytes(gguf(converted(models[0])))
    entries = dequantised(Checkpoint(Path("a.gguf")).parts[""])
    assert {entry.name for entry in entries} == models[0].keys()
    for entry in entries:
        np.testing.assert_allclose(entry.view.values(slice(None), slice(None)), models[0][entry.name], atol=1e-3)


def test_a_layers_experts_come_apart():
    experts = torch.randn(3, 64, 64)
    Path("a.gguf").write_bytes(gguf({"blk.0.ffn_up_exps.weight": experts}))
    entries = dequantised(Checkpoint(Path("a.gguf")).parts[""])
    assert [entry.name for entry in entries] == [f"model.layers.0.mlp.experts.{n}.up_proj.weight" for n in range(3)]
    np.testing.assert_allclose([entry.view.values(slice(None), slice(None)) for entry in entries], experts, atol=0.03)


def test_a_leak_is_traced_under_any_name_and_its_control_is_unmarked(models):
    Path("control.gguf").write_bytes(gguf(converted(models[0])))
    Path("leak.bin").write_bytes(gguf(converted(models[1])))
    assert sf.verify("control.gguf", KEY).verdict == "unmarked"
    assert [one.name for one in sf.trace("leak.bin", KEY, NAMES).licensees] == [NAMES[3]]
    report = sf.verify("leak.bin", KEY, original=models[0])
    assert report.coverage == 1 and {match.tensor for match in report.matches} == converted(models[1]).keys()


def test_a_split_model_is_read_from_its_folder_or_any_file_and_a_lost_file_is_named(models):
    for tensors, verdicts in zip(models, [("unmarked", "inconclusive"), ("changed", "changed")], strict=True):
        items = list(converted(tensors).items())
        for at, own in enumerate((items[:4], items[4:9], items[9:])):
            Path(f"m-0000{at + 1}-of-00003.gguf").write_bytes(gguf(dict(own), {} if at else SETTINGS))
        reports = [sf.verify(path, KEY) for path in (".", "m-00001-of-00003.gguf", "m-00003-of-00003.gguf")]
        assert {(report.verdict, report.log10_p) for report in reports} == {(verdicts[0], reports[0].log10_p)}
        Path("m-00003-of-00003.gguf").unlink()
        report = sf.verify(".", KEY)
        assert report.verdict == verdicts[1] and "m-00003-of-00003.gguf" in report.notes[-1]


@pytest.mark.parametrize(
    ("change", "words"),
    [({"kind": 99}, "type 99"), ({"version": 3 << 24}, "big-endian"), ({"version": 1}, "version 1")],
)
def test_what_cannot_be_read_is_named_and_exits_as_inconclusive(models, change, words):
    Path("a.gguf").write_bytes(gguf(converted(models[1]), **change))
    KEY.save("owner.key")
    result = CliRunner().invoke(main, ["verify", "a.gguf", "--key", "owner.key"], catch_exceptions=False)
    assert result.exit_code == 4 and words in result.output


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda data: data[:-1], "cut off"),
        (lambda data: data[:60], "cut off"),
        (lambda data: data[:8] + struct.pack("<Q", 1 << 60) + data[16:], "the limit is"),
        (lambda data: data.replace(b"two", b"one"), "a name twice"),
        (lambda data: data.replace(struct.pack("<IQ", 8, 68), struct.pack("<IQ", 8, 32)), "overlap"),
        (lambda data: data.replace(struct.pack("<IQ", 2, 32), struct.pack("<IQ", 2, 31)), "whole blocks"),
    ],
)
def test_a_damaged_file_is_refused_with_its_cause(change, words):
    Path("a.gguf").write_bytes(change(gguf({"one": torch.randn(2, 32), "two": torch.randn(2, 32)})))
    with pytest.raises(sf.InputError, match=words):
        sf.verify("a.gguf", KEY)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_pages_are_let_go_and_the_verdict_stays(models, monkeypatch):
    def resident():
        lines = Path("/proc/self/smaps").read_text().partition(str(Path("a.gguf").resolve()))[2].splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith("Rss:"))

    Path("a.gguf").write_bytes(gguf(converted(models[1])))
    weights = Checkpoint(Path("a.gguf")).parts[""]
    report = sf.verify(weights, KEY)
    monkeypatch.setattr(pages, "BUDGET", 50_000)
    monkeypatch.setattr(pages, "_sizes", {})
    assert sf.verify(weights, KEY) == report and resident() == 0


@pytest.mark.slow
def test_examining_needs_no_torch(models):
    Path("a.gguf").write_bytes(gguf(converted(models[1])))
    code = "import sys, srdw_fast as sf; report = sf.verify('a.gguf', sf.Key(bytes(range(32))))"
    code += "; print(report.owned, 'torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "True False\n"
