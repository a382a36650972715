""" "Intact" covers all that decides a model's behaviour, or names what it did not look at."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file, save_file

import srdw_fast as sf
from srdw_fast.cli import main
from srdw_fast.stored import inventory

KEY = sf.Key(bytes(range(32)))


def weights(side=256):
    return {f"layers.{n}.weight": torch.randn(side, side) * 0.03 for n in range(2)}


def write(root, files):
    for name, content in files.items():
        (path := Path(root, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content) if isinstance(content, str) else save_file(content, path)


def swap(one, other):
    one.rename(spare := one.with_name("spare"))
    other.rename(one)
    spare.rename(other)


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    torch.manual_seed(0)
    place = tmp_path_factory.mktemp("released")
    pipeline = {"unet/model.safetensors": weights(320), "unet/config.json": "{}", "model_index.json": "{}"}
    pipeline |= {f"{name}/model.safetensors": weights() for name in ("text_encoder", "text_encoder_2")}
    pipeline |= {"tokenizer/vocab.txt": "a\nb\n", "modeling.py": "", "head/model.safetensors": {"w": torch.ones(2, 99)}}
    write(place / "model", pipeline)
    sf.protect_checkpoint(place / "model", KEY, "Acme", place / "out")
    write(place / "model", {"text_encoder/model.safetensors": weights()})
    sf.protect_checkpoint(place / "model", KEY, "Acme", place / "sister")
    (place / "key.pub").write_bytes(KEY.public_pem())
    KEY.save(place / "key")
    return place


@pytest.fixture
def copy(released, tmp_path):
    return shutil.copytree(released / "out", tmp_path / "copy")


def reports(model, place, name="out"):
    """The owner's by the key alone, the owner's with the receipt, and the customer's."""
    return [
        sf.verify_checkpoint(model, KEY),
        sf.verify_checkpoint(model, KEY, place / f"{name}.receipt"),
        sf.verify_signature(model, place / "key.pub", place / f"{name}.sig"),
    ]


EDITS = {
    "unet/config.json": lambda at: write(at, {"unet/config.json": '{"act": "relu"}'}),
    "tokenizer/vocab.txt": lambda at: (at / "tokenizer/vocab.txt").unlink(),
    "modeling.py": lambda at: write(at, {"modeling.py": "import os"}),
    "generation_config.json": lambda at: write(at, {"generation_config.json": "{}"}),
    "head/model.safetensors": lambda at: write(at, {"head/model.safetensors": {"w": -torch.ones(2, 99)}}),
    "unet/adapter.safetensors": lambda at: write(at, {"unet/adapter.safetensors": {"lora_A": torch.randn(2, 320)}}),
    "unet/big_adapter.safetensors": lambda at: write(at, {"unet/big_adapter.safetensors": weights(128)}),
    "text_encoder_2/model.safetensors": lambda at: shutil.rmtree(at / "text_encoder_2"),
    "unet/model.safetensors": lambda at: (at / "unet/model.safetensors").unlink(),
    "text_encoder/model.safetensors": lambda at: swap(at / "text_encoder", at / "text_encoder_2"),
}


@pytest.mark.parametrize("name", EDITS)
def test_every_check_finds_a_change_beside_the_large_matrices(released, copy, name):
    EDITS[name](copy)
    for report in reports(copy, released):
        assert not report.intact and any(change.tensor.startswith(name) for change in report.changes)


def test_an_untouched_copy_is_intact_with_nothing_unchecked_whatever_the_system_left_in_it(released, copy):
    write(copy, {".DS_Store": "x", "unet/._config.json": "x", "Thumbs.db": "x"})
    assert [(report.intact, report.unchecked) for report in reports(copy, released)] == [(True, ())] * 3


def test_a_network_of_the_same_customers_other_product_does_not_pass(released, copy):
    shutil.copy(released / "sister/text_encoder/model.safetensors", copy / "text_encoder")
    assert sf.verify_checkpoint(copy / "text_encoder", KEY).intact
    assert [change.tensor for change in sf.verify_checkpoint(copy, KEY).changes] == ["text_encoder/model.safetensors"]


def test_a_piece_of_a_copy_is_intact_but_for_what_it_names(released, copy):
    for piece in (copy / "unet", copy / "unet/model.safetensors"):
        report = sf.verify_checkpoint(piece, KEY)
        assert report.intact and {"modeling.py", "text_encoder/model.safetensors"} <= set(report.unchecked)
        assert ("unet/config.json" in report.unchecked) == piece.is_file()
    assert "unet/config.json" in sf.verify(load_file(copy / "unet/model.safetensors"), KEY).unchecked
    assert sf.verify_checkpoint(copy.parent, KEY).intact
    EDITS["unet/config.json"](copy)
    assert not sf.verify_checkpoint(copy / "unet", KEY).intact and not sf.verify_checkpoint(copy.parent, KEY).intact


def test_weights_that_were_marked_alone_name_what_now_lies_beside_them(released, tmp_path):
    sf.protect(model := weights(), KEY, "Acme")
    write(tmp_path, {"model.safetensors": model, "config.json": "{}"})
    result = CliRunner().invoke(main, ["verify", str(tmp_path), "--key", str(released / "key")])
    assert result.exit_code == 0 and result.output.splitlines()[0].endswith("(p < 1e-77); not checked: config.json")
    sf.write_report(tmp_path, KEY, page := tmp_path.with_suffix(".html"))
    assert "could not be checked: <bdi>config.json" in page.read_text() and "10<sup>77</sup>" in page.read_text()


def test_files_too_many_to_list_are_still_covered(released, tmp_path, monkeypatch):
    monkeypatch.setattr(inventory, "_MAX_LISTED_BYTES", 10)
    write(tmp_path / "model", {"model.safetensors": weights(), "config.json": "{}"})
    sf.protect_checkpoint(tmp_path / "model", KEY, "Acme", tmp_path / "out")
    assert sf.verify_checkpoint(tmp_path / "out", KEY).intact
    write(tmp_path / "out", {"config.json": "[]"})
    assert sf.verify_checkpoint(tmp_path / "out", KEY).verdict == "changed"


@pytest.mark.parametrize(
    ("edit", "intact"),
    [
        (lambda saved: None, True),
        (lambda saved: saved.pop("optimizer"), True),
        (lambda saved: saved.update(threshold=0.99), False),
        (lambda saved: saved.update(temperature=2), False),
        (lambda saved: saved.pop("labels"), False),
        (lambda saved: saved["labels"].add_(1), False),
        (lambda saved: saved["config"]["classes"].reverse(), False),
    ],
)
def test_only_the_optimisers_state_may_leave_a_pickle(released, tmp_path, edit, intact):
    optimiser = {"state": {0: {"exp_avg": torch.rand(9)}}, "param_groups": [{"lr": 0.1}]}
    rest = {"threshold": 0.5, "labels": torch.arange(9), "config": {"classes": ["a", "b"]}, "optimizer": optimiser}
    torch.save({"state_dict": weights(), **rest}, tmp_path / "model.pt")
    sf.protect_checkpoint(tmp_path / "model.pt", KEY, "Acme", tmp_path / "out")
    shutil.copy(released / "key.pub", tmp_path)
    edit(saved := torch.load(tmp_path / "out"))
    torch.save(saved, tmp_path / "edited.pt")
    assert [report.intact for report in reports(tmp_path / "edited.pt", tmp_path)] == [intact] * 3


def test_a_plain_state_dict_gains_no_entry_or_alias_unremarked(tmp_path):
    torch.save(weights(), tmp_path / "model.pt")
    sf.protect_checkpoint(tmp_path / "model.pt", KEY, "Acme", tmp_path / "out")
    marked = torch.load(tmp_path / "out")
    torch.save(marked | {"threshold": 0.9}, tmp_path / "entry.pt")
    torch.save(marked | {"layers.2.weight": marked["layers.0.weight"]}, tmp_path / "alias.pt")
    assert sf.verify(tmp_path / "entry.pt", KEY).verdict == "changed"
    assert sf.verify(tmp_path / "alias.pt", KEY).unchecked == ("layers.2.weight",)


def test_one_shard_under_an_unusual_index_is_intact(tmp_path):
    index = json.dumps({"weight_map": dict.fromkeys(model := weights(), "w.safetensors")})
    write(tmp_path / "model", {"w.safetensors": model, "w.safetensors.fp16.index.json": index, "config.json": "{}"})
    sf.protect_checkpoint(tmp_path / "model", KEY, "Acme", tmp_path / "out")
    assert sf.verify(tmp_path / "out", KEY).intact


def test_tables_and_masks_in_a_networks_own_file_stay_as_they_are_and_are_covered(released, tmp_path):
    angles = torch.arange(512.0)[:, None] * 10000 ** (-torch.arange(64.0) / 64)
    saved = {"model": weights(), "buffers": {"rope": angles.cos()}, "masks": {"0": torch.rand(99, 99).round()}}
    torch.save(saved, tmp_path / "model.pt")
    sf.protect_checkpoint(tmp_path / "model.pt", KEY, "Acme", tmp_path / "out")
    shutil.copy(released / "key.pub", tmp_path)
    assert all(report.intact for report in reports(tmp_path / "out", tmp_path))
    sf.restore_checkpoint(tmp_path / "out", KEY, tmp_path / "back", tmp_path / "out.receipt")
    assert (tmp_path / "back").read_bytes() == (tmp_path / "model.pt").read_bytes()
    marked = torch.load(tmp_path / "out")
    assert torch.equal(marked["buffers"]["rope"], angles.cos())
    torch.save(marked | {"buffers": {"rope": angles.sin()}}, tmp_path / "edited.pt")
    for report in reports(tmp_path / "edited.pt", tmp_path):
        assert [(change.tensor, change.kind) for change in report.changes] == [("buffers", "modified")]


def test_settings_in_a_safetensors_header_are_covered(released, tmp_path):
    save_file(weights(), tmp_path / "model.safetensors", {"alpha": "16"})
    sf.protect_checkpoint(tmp_path / "model.safetensors", KEY, "Acme", tmp_path / "out")
    shutil.copy(released / "key.pub", tmp_path)
    save_file(load_file(tmp_path / "out"), tmp_path / "edited", {"alpha": "1"})
    for report in reports(tmp_path / "edited", tmp_path):
        assert [(change.tensor, change.kind) for change in report.changes] == [("alpha", "modified")]


def test_json_gives_what_was_not_checked(released):
    arguments = ["verify", str(released / "out/unet"), "--key", str(released / "key"), "--json"]
    assert "modeling.py" in json.loads(CliRunner().invoke(main, arguments).output)["unchecked"]
