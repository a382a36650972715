import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import srdw_fast as sf
from srdw_fast.release import signing


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch, key):
    monkeypatch.chdir(tmp_path)
    Path("key.pub").write_bytes(key.public_pem())
    Path("tiny/docs").mkdir(parents=True)
    save_file({"w": torch.randn(256, 256) * 0.03}, "tiny/model.safetensors")
    Path("tiny/config.json").write_text("{}")
    Path("tiny/docs/README.md").write_text("Tiny")


@pytest.fixture
def set_day(monkeypatch):
    return lambda day: monkeypatch.setattr(signing, "now", lambda: f"{day}T23:59:59Z")


def flip(path, at=-1):
    data = bytearray(Path(path).read_bytes())
    data[at] ^= 1
    Path(path).write_bytes(data)


def changes(path, **options):
    return [(c.tensor, c.kind, c.start, c.stop) for c in sf.verify_signature(path, "key.pub", **options).changes]


def test_model_signing_accepts_all_that_is_signed_and_rejects_each_once_changed(key):
    from click.testing import CliRunner

    peer = pytest.importorskip("model_signing._cli")

    def accepts(path):
        line = ["verify", "key", str(path), "--signature", f"{path}.sig", "--public_key", "key.pub"]
        return CliRunner().invoke(peer.main, line).exit_code == 0

    torch.save(load_file("tiny/model.safetensors"), "tiny.pt")
    paths = []
    for at, source in enumerate(("tiny", "tiny/model.safetensors", "tiny.pt")):
        paths.append(sf.protect_checkpoint(source, key, "Acme", f"marked{Path(source).suffix}").output)
        paths += [Path(f"release{at}", row.copy) for row in sf.issue(source, key, ["A", "B"], f"release{at}").written]
    for name in (".git/HEAD", ".github/ci.yml", ".gitattributes", "docs/.gitignore", "docs/Thumbs.db", "docs.txt"):
        Path("tiny", name).parent.mkdir(exist_ok=True)
        Path("tiny", name).write_text(name)
    Path("export.gguf").write_bytes(b"GGUF" + bytes(99))
    for source in ("tiny", "tiny.pt", "export.gguf"):
        paths.append(sf.sign(source, key).signature.with_suffix(""))
    for path in paths:
        if path.is_dir():
            (path / ".DS_Store").write_text("left by a Mac")
        assert accepts(path) and sf.verify_signature(path, "key.pub").intact, path
        flip(path / "model.safetensors" if path.is_dir() else path, 5000 if path.suffix == ".pt" else -1)
        assert not accepts(path), path


def test_the_terms_are_stated_and_can_be_insisted_on(key, set_day):
    set_day("2027-03-01")
    sf.protect_checkpoint("tiny", key, "Café", "out")
    report = sf.verify_signature("out", "key.pub", licensee="Cafe\u0301", product="tiny", since="2027-03-01")
    assert (report.intact, report.licensee, report.product, report.date) == (True, "Café", "tiny", "2027-03-01")
    for term in ({"licensee": "Globex"}, {"licensee": ""}, {"product": "large"}, {"since": "2027-03-02"}):
        report = sf.verify_signature("out", "key.pub", **term)
        assert (report.intact, report.changes, len(report.unmet)) == (False, (), 1)
        old = Path(__file__).parents[1] / "vectors/1/marked.safetensors"
        assert "states no" in sf.verify_signature(old, "key.pub", **term).unmet[0]
    with pytest.raises(sf.InputError, match="YYYY-MM-DD"):
        sf.verify_signature("out", "key.pub", since="1/3/2027")
    assert not sf.verify_signature("out", sf.Key.generate().public_pem()).signed


def test_a_copy_that_is_made_again_on_a_later_day_has_the_same_signature(key, set_day):
    set_day("2027-03-01")
    done = sf.issue("tiny", key, ["Acme", "Globex"], "release", product="Tiny 2")
    copy = Path("release", done.written[0].copy)
    before = Path(f"{copy}.sig").read_bytes(), done.ledger.read_bytes()
    shutil.rmtree(copy), Path(f"{copy}.sig").unlink()
    set_day("2027-04-01")
    sf.issue("tiny", key, ["Acme"], "release")
    assert (Path(f"{copy}.sig").read_bytes(), done.ledger.read_bytes()) == before
    (new,) = sf.issue("tiny", key, ["Initech"], "release").written
    assert sf.verify_signature(f"release/{new.copy}", "key.pub", product="Tiny 2", since="2027-04-01").intact
    shutil.rmtree(copy), Path(f"{copy}.sig").unlink()
    sf.issue("tiny", key, ["Acme"], "release", product="Tiny 3")
    assert sf.verify_signature(copy, "key.pub", product="Tiny 3").date == "2027-03-01"


def test_a_killed_protect_goes_on_the_next_day(key, set_day):
    set_day("2027-03-01")
    sf.protect_checkpoint("tiny", key, "Acme", "out")
    shutil.rmtree("out")
    set_day("2027-03-02")
    sf.protect_checkpoint("tiny", key, "Acme", "out")
    assert sf.verify_signature("out", "key.pub").date == "2027-03-01"
    shutil.rmtree("out")
    sf.protect_checkpoint("tiny", key, "Globex", "out", overwrite=True)
    assert sf.verify_signature("out", "key.pub").date == "2027-03-02"


def test_any_file_is_signed_as_it_is_and_a_change_is_located_in_its_bytes(key):
    Path("export").mkdir(), Path("export/empty").touch()
    Path("export/model.engine").write_bytes(data := os.urandom(150_000))
    for path, name in (("export", "model.engine"), ("export/model.engine", "model.engine")):
        Path("export/model.engine").write_bytes(data)
        sf.sign(path, key, signature="own.sig", overwrite=True)
        assert changes(path, signature="own.sig") == [] and Path("export/model.engine").read_bytes() == data
        flip("export/model.engine", 70_000)
        assert changes(path, signature="own.sig") == [(name, "modified", 65536, 131072)]
        Path("export/model.engine").write_bytes(data + b"\0")
        assert changes(path, signature="own.sig") == [(name, "modified", 0, 150_001)]
    sf.sign("export", key)
    Path("export/empty").rename("export/new")
    assert changes("export") == [("empty", "missing", 0, 0), ("new", "added", 0, 0)]


def test_an_exports_graph_is_covered(key):
    from onnx import helper, numpy_helper

    def export(operator):
        weight = numpy_helper.from_array(torch.ones(128, 128).numpy(), "w")
        graph = helper.make_graph([helper.make_node(operator, ["x", "w"], ["y"])], "g", [], [], [weight])
        Path("model.onnx").write_bytes(helper.make_model(graph).SerializeToString())

    export("Add")
    sf.sign("model.onnx", key)
    assert changes("model.onnx") == []
    export("Mul")
    assert changes("model.onnx") == [("model.onnx", "modified", 0, 65536)]


def test_signed_weights_are_seen_through_another_container(key):
    sf.sign("tiny", key, signature="tiny/model.sig")
    state = load_file("tiny/model.safetensors")
    assert changes("tiny", signature="tiny/model.sig") == [] == changes(state, signature="tiny/model.sig")
    state["w"][200, 0] += 1
    torch.save(state, "tiny/pytorch_model.bin"), Path("tiny/model.safetensors").unlink()
    assert changes("tiny", signature="tiny/model.sig") == [("w", "modified", 49152, 65536)]


def test_sign_replaces_nothing_that_matters(key):
    sf.sign("tiny", key)
    Path("empty").mkdir()
    for path, options, cause in (
        ("tiny", {}, "already exists"),
        ("tiny", {"signature": "tiny/config.json", "overwrite": True}, "one of its files"),
        ("tiny/config.json", {"signature": "tiny/config.json", "overwrite": True}, "it is the model"),
        ("tiny", {"signature": "key.pub", "overwrite": True}, "never replaced"),
        ("tiny", {"licensee": " ", "overwrite": True}, "not empty"),
        ("empty", {}, "no file to sign"),
        ("absent", {}, "does not exist"),
    ):
        with pytest.raises(sf.InputError, match=cause):
            sf.sign(path, key, **options)
    assert changes("tiny") == []


def test_the_signature_is_found_through_links(key):
    sf.sign("tiny", key)
    Path("serving").mkdir(), Path("serving/v1").symlink_to("../tiny"), Path("current").symlink_to("serving/v1")
    assert sf.verify_signature("current", "key.pub").intact
