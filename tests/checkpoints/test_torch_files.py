"""Checkpoints of torch.save, with torch.load as the oracle."""

import argparse
import collections
import dataclasses
import enum
import io
import os
import pickle
import subprocess
import sys
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import network, same_bits
from torch import nn

import srdw_fast as sf
from srdw_fast.checkpoints.formats import format_of
from srdw_fast.ops.tensors.transfers import to_tensor

VECTORS = Path(__file__).parents[1] / "vectors" / "1"
pytestmark = pytest.mark.filterwarnings("ignore:.*too small for a fingerprint")


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass
class Options:
    rate: float
    parent: object = None


class Wrapped(torch.Tensor):
    pass


class Runs:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(value, name="m.pt", zipped=True, **options):
    Path(name).unlink(missing_ok=True)
    torch.save(value, name, _use_new_zipfile_serialization=zipped, **options)
    return Path(name)


def opened(path, writable=False):
    return format_of(Path(path)).open(Path(path), writable)


def loaded(path):
    return torch.load(path, weights_only=False)


def bits(tensor):
    flat = tensor.resolve_conj().flatten().clone(memory_format=torch.contiguous_format)
    return tensor.dtype, tensor.shape, flat.view(torch.uint8).tolist() if len(flat) else []


def rezipped(path, edit=lambda members: members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as source:
        members = [(name, source.read(name)) for name in source.namelist()]
    with zipfile.ZipFile(out := path.with_name("again.pt"), "w", compression) as target:
        for name, data in edit(members):
            target.writestr(name, data)
    return out


def with_pickle(path, edit):
    return rezipped(path, lambda members: [(n, edit(d) if n.endswith("data.pkl") else d) for n, d in members])


def module():
    net = nn.Sequential(nn.Conv2d(64, 64, 3), nn.BatchNorm2d(64), *(nn.Linear(256, 256) for _ in range(3)))
    net.add_module("again", net[2])
    net.register_buffer("cache", torch.ones(3), persistent=False)
    net.anchors, net[0].parent = torch.ones(2), [net]
    return net.to(memory_format=torch.channels_last)


def round_trip(path, key):
    sf.protect_checkpoint(path, key, "Acme", "out.pt")
    assert sf.verify_checkpoint("out.pt", key).intact
    sf.restore_checkpoint("out.pt", key, "back.pt", "out.pt.receipt")
    assert not zipfile.is_zipfile("out.pt") or zipfile.ZipFile("out.pt").testzip() is None
    return loaded("out.pt"), Path("back.pt").read_bytes() == Path(path).read_bytes()


@st.composite
def views(draw):
    names = [
        "float32",
        "bfloat16",
        "float64",
        "int64",
        "bool",
        "uint16",
        "float8_e5m2",
        "float4_e2m1fn_x2",
        "complex128",
    ]
    dtype, shape = getattr(torch, draw(st.sampled_from(names))), draw(st.lists(st.integers(0, 3), max_size=3))
    dice = torch.Generator().manual_seed(draw(st.integers(0, 9)))
    flat = torch.randint(2 if dtype == torch.bool else 64, (64 * dtype.itemsize,), generator=dice).byte().view(dtype)
    view = flat.as_strided(shape, [draw(st.integers(0, 9)) for _ in shape], draw(st.integers(0, 9)))
    return view.conj() if dtype.is_complex and draw(st.booleans()) else view


def flattened(value, prefix=""):
    if torch.is_tensor(value):
        return {prefix[:-1] or "0": value}
    pairs = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list | tuple) else ()
    return {name: t for key, item in pairs for name, t in flattened(item, f"{prefix}{key}.").items()}


def nested(inner):
    tables = st.dictionaries(st.sampled_from(["a", "é", 7]), inner, max_size=3)
    return st.lists(inner, max_size=3) | st.tuples(inner, inner) | tables | tables.map(collections.OrderedDict)


@settings(max_examples=120)
@given(
    st.recursive(views() | st.sampled_from([1.5, None, "x", b"\xff"]), nested, max_leaves=6), st.sampled_from([2, 4])
)
def test_tensors_are_those_that_torch_loads_and_can_be_written_again(value, protocol):
    path = saved(value, pickle_protocol=protocol)
    file, expected = opened(path), {name: bits(t) for name, t in flattened(loaded(path)).items()}
    assert {name: bits(to_tensor(entry, "cpu")) for name, entry in file.groups[""].items()} == expected
    file.rewrite(file.groups, Path("new.pt"))
    assert {name: bits(t) for name, t in flattened(loaded("new.pt")).items()} == expected
    assert opened("new.pt").settings() == file.settings() == opened(saved(loaded(path), "old.pt", False)).settings()


@pytest.mark.parametrize("form", ["zip", "legacy", "rezipped", "protocol 5"])
def test_a_pickled_module_is_marked_in_place_and_restored_byte_for_byte(key, form):
    net, options = module(), Options(0.1)
    options.parent = {"child": options, "net": net}
    extras = {"colour": Colour.RED, "mean": np.arange(3.0), "options": options, "kind": np.dtype(object)}
    path = saved(
        {"model": net, "ema": None, **extras}, zipped=form != "legacy", pickle_protocol=5 if "5" in form else 2
    )
    path = rezipped(path) if form == "rezipped" else path
    assert [set(group) for group in opened(path).groups.values()] == [set(net.state_dict())]
    out, same = round_trip(path, key)
    assert same and sf.verify(out["model"], key).intact and out["options"].parent["net"] is out["model"]
    assert opened("out.pt").settings() == opened(path).settings() == opened(saved(out, "resaved.pt")).settings()


def test_reading_imports_and_runs_nothing():
    saved({"model": module(), "x": Runs()})
    code = "from srdw_fast.checkpoints import *; import pathlib, sys; c = Checkpoint(pathlib.Path('m.pt'))\n"
    subprocess.run([sys.executable, "-c", code + "assert c.settings() and 'torch' not in sys.modules"], check=True)
    assert not Path("ran").exists()


def test_views_of_one_buffer_are_marked_where_they_lie(key):
    buffer = torch.randn(513, 512) * 0.05
    state = {"left": buffer[1:, :256], "right": buffer[1:, 256:].t(), "packed": torch.zeros(8, dtype=torch.uint16)}
    out, same = round_trip(saved(state), key)
    assert same and sf.verify(out, key).intact and out["right"].stride() == (1, 512)


@pytest.mark.parametrize("sharing", ["the dictionary", "every tensor", "one tensor", "prefixed"])
def test_groups_that_share_storage_each_load_as_intact(key, sharing):
    state = network(256)
    ema = {
        "the dictionary": state,
        "every tensor": {name: tensor.detach() for name, tensor in state.items()},
        "one tensor": {name: t if name == "body.2.weight" else t.clone() for name, t in state.items()},
        "prefixed": {f"module.{name}": tensor for name, tensor in state.items()},
    }[sharing]
    out, same = round_trip(saved({"state_dict": state, "ema": ema, "args": argparse.Namespace(a={1})}), key)
    assert sf.verify(out["state_dict"], key).intact and sf.verify(out["ema"], key).intact
    assert same == (opened("m.pt").repeats == ["ema"]) == (sharing in ("the dictionary", "every tensor"))
    assert same_bits(loaded("back.pt")["ema"], ema) and same_bits(loaded("back.pt")["state_dict"], state)
    assert opened("out.pt").settings() == opened("m.pt").settings()


def optimiser(tensor):
    return {"state": {0: {"x": tensor}}, "param_groups": [{"lr": np.float64(0.1)}]}


TWINS = {
    "master copy": lambda w: optimiser(w.double()),
    "transposed": lambda w: optimiser(w.t().contiguous()),
    "piece of a flat buffer": lambda w: optimiser(w.flatten()[1001:30000].clone()),
    "numpy": lambda w: w[:40].half().numpy(),
    "bytes": lambda w: b"odd" + w[:40].numpy().tobytes(),
    "compressed bytes": lambda w: zlib.compress(w.numpy().tobytes()),
    "tensor of bytes": lambda w: w.bfloat16().flatten().view(torch.uint8),
    "numbers": lambda w: w[:40].tolist(),
    "uncovered": lambda w: w.clone()[0, :3],
    "bare storage": lambda w: w.clone().untyped_storage(),
}


@pytest.mark.parametrize("form", [*TWINS, "member", "trailer", "attribute"])
def test_no_unmarked_twin_ships_inside_a_file(key, form):
    state = {f"w{n}": torch.randn(256, 256) for n in range(4)}
    path = saved({"model": state, "other": TWINS.get(form, lambda w: 0)(state["w1"])}, zipped=form != "trailer")
    if form == "member":
        path = rezipped(path, lambda members: [*members, ("m/data/old", state["w1"].numpy().tobytes())])
    elif form == "trailer":
        path.write_bytes(path.read_bytes() * 2)
    elif form == "attribute":
        net = module()
        net.backup = net[3].weight.detach().clone()
        path = saved(net)
    with pytest.raises(sf.InputError, match=r"further copy|much of its data"):
        sf.protect_checkpoint(path, key, "Acme", "out.pt")
    assert not Path("out.pt").exists()


def test_a_checkpoint_that_the_first_release_marked_is_intact_and_restored():
    path, key = VECTORS / "training.ckpt", sf.Key.load(VECTORS / "test.key")
    assert sf.verify_checkpoint(path, key, f"{path}.receipt").intact
    marked = loaded(path)
    assert sf.verify_signature(saved(marked), VECTORS / "test.key.pub", f"{path}.sig").intact
    sf.restore_checkpoint(path, key, "back.pt", f"{path}.receipt")
    back = loaded("back.pt")
    assert same_bits(back["state_dict"], back["ema"]) and not same_bits(marked["state_dict"], back["state_dict"])


def test_other_data_is_no_twin():
    state = {f"w{n}": torch.randn(512, 256)[:256] for n in range(8)}
    other = [optimiser(state["w1"] * 1e-4), np.random.default_rng(0).normal(size=(70, 70)), os.urandom(9000)]
    file = opened(saved({"model": state, "other": other}))
    assert (file.twin, file.fault) == (None, None)


ODD = {
    "sparse": lambda w: w.to_sparse(),
    "quantised": lambda w: torch.quantize_per_tensor(w, 0.1, 0, torch.qint32),
    "of a subclass": lambda w: w.as_subclass(Wrapped),
    "bytes": lambda w: w.numpy().tobytes(),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ODD)
def test_a_model_made_mostly_of_unreadable_tensors_is_inconclusive(key, kind):
    plain = {f"plain{n}": torch.randn(512, 512) for n in range(4)}
    assert sf.verify_checkpoint(saved(plain), key).verdict == "unmarked"
    path = saved(
        {"model": plain | {f"odd{n}": ODD[kind](torch.randn(1100, 1100)) for n in range(1 + (kind == "quantised") * 3)}}
    )
    assert sf.verify_checkpoint(path, key).verdict == "inconclusive"
    with pytest.raises(sf.InputError, match=kind):
        sf.protect_checkpoint(path, key, "Acme", "out.pt")


def test_a_leak_is_found_however_it_is_stored(key):
    sf.protect(state := network(512), key, "Acme")
    leaks = [
        saved({name: tensor.numpy() for name, tensor in state.items()}, "numpy.pt"),
        saved({"model": state | {"meta": torch.empty(3, device="meta")}, "x": Runs()}, "meta.pt"),
        rezipped(saved(state), compression=zipfile.ZIP_DEFLATED),
    ]
    for path, fault in zip(leaks, ["numpy arrays", "'model.meta' is on the meta device", "compressed"], strict=True):
        assert sf.verify_checkpoint(path, key).owned and fault in opened(path).fault


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_torchscript_program_is_only_read():
    torch.jit.script(net := nn.Sequential(nn.Linear(70, 70), nn.Linear(70, 70))).save("m.pt")
    assert opened("m.pt").groups[""].keys() == net.state_dict().keys() and "TorchScript" in opened("m.pt").fault


def test_settings_cover_all_but_weights_and_optimiser_state():
    net = module()
    assert (
        opened(saved(net.state_dict())).settings() == opened(saved({"state_dict": net.state_dict()})).settings() == {}
    )
    adam = torch.optim.Adam(net.parameters())
    base = {"model": net, "threshold": 0.5, "labels": torch.arange(3), "names": {"a", "b"}}
    before = opened(saved(base)).settings()
    assert before.keys() == base.keys()
    for state in (optimiser(torch.ones(3)), [optimiser(torch.ones(3))], adam, None):
        assert opened(saved(base | {"optimizer": state})).settings() == before

    def changed(path):
        return {name for name, _ in opened(path).settings().items() ^ before.items()}

    for name, value in [("threshold", 0.9), ("labels", torch.arange(1, 4)), ("names", {"a"}), ("new", Colour.RED)]:
        assert changed(saved(base | {name: value})) == {name}
    assert changed(saved(base | {"optimizer": optimiser(Runs())})) == {"(calls while loading)"}
    for dropped in (b"cos\nmkdir\nU\x03ran\x85R0", b"cthis\ns\n0"):
        assert changed(with_pickle(saved(base), lambda d, x=dropped: d[:2] + x + d[2:])) == {"(calls while loading)"}
    net[1].eps = 1.0
    assert changed(saved(base)) == {"model"}


PICKLES = {
    "more than 64 parts": b"})" + b"\x85" * 100_000 + b"Ns.",
    "more than 64 parts ": b"})" + b"2\x86" * 60 + b"Ns.",
    "collide": b"}(" + b"".join(pickle.dumps(n * (2**61 - 1), 2)[2:-1] + b"N" for n in range(1, 99)) + b"u.",
    "expected 4611686018427387904 bytes": b"\x8e" + (1 << 62).to_bytes(8, "little"),
    "alters a tensor, a class": b"ctorch\nTensor\n}b.",
    "crosses the end of a frame": b"\x95\x01" + bytes(7) + b"K\x01.",
    "EXT1": b"\x82\x01.",
}


@pytest.mark.parametrize("cause", PICKLES)
def test_hostile_pickles_are_refused(cause):
    with pytest.raises(sf.InputError, match=cause.strip()):
        opened(with_pickle(saved({}), lambda _: b"\x80\x02" + PICKLES[cause]))


def test_a_huge_memo_index_and_deep_lists_cost_nothing():
    assert opened(with_pickle(saved({}), lambda _: b"\x80\x02}r\xff\xff\xff\xff.")).groups == {"": {}}
    deep = opened(with_pickle(saved({}), lambda _: b"\x80\x02" + b"]" * 50_000 + b"a" * 49_999 + b"."))
    with pytest.raises(sf.InputError, match="nests entries"):
        deep.settings()


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_what_torch_could_read_otherwise_is_refused():
    path = saved({"w": torch.ones(5)})
    edits = {
        "name twice": lambda members: [*members, ("m/DATA/0", bytes(20))],
        "big-endian": lambda members: [(n, b"big" if n.endswith("byteorder") else d) for n, d in members],
        "wrong size": lambda members: [(n, d * 2 if n.endswith("data/0") else d) for n, d in members],
        "past the end": lambda members: [(n, d.replace(b"QK\x00", b"QK\x01")) for n, d in members],
        "did not write": lambda members: [("a.txt", b"")],
    }
    for cause, edit in edits.items():
        with pytest.raises(sf.InputError, match=cause):
            opened(rezipped(path, edit))
    Path("two.pt").write_bytes(path.read_bytes() + saved({"w": torch.zeros(5)}, "n.pt").read_bytes())
    with pytest.raises(sf.InputError, match="damaged"):
        opened("two.pt")
