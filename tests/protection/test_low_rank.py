"""The pattern inside a fine-tune's update: exact to undo, the same on every run, and alive after merging tools."""

import hashlib
import json
import math
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from hypothesis import example, given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from samples import cloned, same_bits, with_specials

import srdw_fast as sf
from srdw_fast.attacks import Extract, ExtractAdapter, MergeAdapter, MergeBase, Quantise
from srdw_fast.checkpoints import hub
from srdw_fast.cli import main
from srdw_fast.marks.low_rank import exact, pattern
from srdw_fast.protection.applying import bases
from srdw_fast.stored.directory import Layout
from srdw_fast.stored.low_rank import MAX_GAIN, Projection, Push

pytestmark = pytest.mark.filterwarnings("ignore::srdw_fast.errors.ReceiptRequiredWarning")
SHAPES = {"layers.0.up": (768, 256), "layers.0.down": (256, 768), "layers.1.up": (768, 256), "layers.1.mix": (256, 256)}
NAMES = [f"licensee {number}" for number in range(200)]


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def base():
    return {f"{name}.weight": torch.randn(shape) * 0.03 for name, shape in SHAPES.items()}


@pytest.fixture
def adapter():
    factors = {}
    for name, (rows, columns) in SHAPES.items():
        factors[f"base_model.model.{name}.lora_A.weight"] = torch.randn(8, columns) * 0.03
        factors[f"base_model.model.{name}.lora_B.weight"] = torch.randn(rows, 8) * 0.1 * 0.8 ** torch.arange(8)
    return factors


@pytest.fixture
def tuned(base, adapter):
    """With another prefix than the base's, and a head of its own."""
    merged = MergeAdapter(adapter)(base)
    tuned = {f"body.{name}": tensor + 3e-4 * torch.randn_like(tensor) for name, tensor in merged.items()}
    return tuned | {"head.weight": torch.randn(4, 256)}


def saved(adapter, folder, base_name, **config):
    Path(folder).mkdir()
    save_file(adapter, f"{folder}/adapter_model.safetensors")
    config = {"peft_type": "LORA", "base_model_name_or_path": base_name, "r": 8, "lora_alpha": 16, **config}
    Path(folder, "adapter_config.json").write_text(json.dumps(config))
    return folder


def named(trace):
    return [suspect.name for suspect in trace.licensees]


def bound(report):
    return next(one.log10_p for one in report.evidence if one.mark == "low-rank pattern")


@given(
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16, torch.float64]),
    st.lists(st.integers(0, MAX_GAIN) | st.integers(0, 300), min_size=1, max_size=3),
    st.booleans(),
)
def test_any_push_is_undone_exactly_and_changes_no_sign_or_odd_value(dtype, gains, coarse):
    key, weights = sf.Key(bytes(32)), with_specials((40, 50), dtype, "cpu")
    weights = weights.bfloat16().to(dtype) if coarse else weights
    before, tensors, kept = weights.clone(), dict(enumerate(sf.Weights(weights).entries)), {0: np.array([3, 77])}
    directions = torch.randint(-128, 128, (len(gains), 50), dtype=torch.int8).numpy()
    pushes = {0: Push(5, "bfloat16" if coarse else tensors[0].dtype, tuple(gains), directions)}
    spared = pattern.apply(tensors, key, pushes, b"Acme", kept, ExitStack())
    odd = ~before.isfinite() | (before.abs() < torch.finfo(dtype).tiny)
    assert torch.equal(weights.signbit(), before.signbit()) and torch.equal(weights.isfinite(), before.isfinite())
    assert same_bits([weights[odd], weights.view(-1)[kept[0]]], [before[odd], before.view(-1)[kept[0]]])
    assert max(gains) < 1000 or not same_bits([weights], [before])
    assert not coarse or torch.equal(weights[~odd].bfloat16().to(dtype), weights[~odd])
    pattern.undo(tensors, key, pushes, b"Acme", {0: np.union1d(kept[0], spared.get(0, kept[0]))})
    assert same_bits([weights], [before])


def test_the_directions_are_singular_vectors_and_no_order_of_summing_changes_a_bit():
    rng = np.random.default_rng(0)
    matrix = (rng.normal(size=(300, 4)) * [8, 4, 2, 1]) @ rng.normal(size=(4, 200)) + rng.normal(size=(300, 200)) / 9
    start, rows, columns = rng.normal(size=(4, 300)), rng.permutation(300), rng.permutation(200)
    found = exact.leading([exact.Rounded.of(matrix)], start)
    assert np.abs(found @ np.linalg.svd(matrix)[0][:, :4]).diagonal().min() > 0.99
    assert np.array_equal(exact.leading([exact.Rounded.of(matrix[rows][:, columns])], start[:, rows]), found[:, rows])


def test_a_fine_tune_and_an_adapter_are_restored_exactly(key, base, tuned, adapter, dtype):
    for model in (tuned, adapter):
        model = {name: tensor.to(dtype) for name, tensor in model.items()}
        receipt = sf.protect(marked := cloned(model), key, "Acme", base=base)
        assert "low-rank pattern" in receipt.open(key).marks and sf.verify(marked, key).intact
        sf.restore(marked, key, receipt if receipt.required else None)
        assert same_bits(marked, model)


def test_it_names_the_licensee_after_extraction_and_never_owns_the_control(key, base, tuned):
    receipt = sf.protect(marked := cloned(tuned), key, NAMES[7], base=base)
    journeys = [Extract(base, 2)], [ExtractAdapter(base, 4), Quantise(4)], [Extract(base, 8), MergeBase(base, 0.2)]
    for journey in journeys:
        stolen, control = (sf.attacks.apply(model, *journey) for model in (marked, tuned))
        for known in ({"receipt": receipt}, {"original": tuned, "base": base}):
            found = sf.trace(stolen, key, NAMES, **known)
            assert named(found) == [NAMES[7]] and bound(found.report) < -9
            clean = sf.trace(control, key, NAMES, **known)
            assert not clean.licensees and not clean.report.owned and bound(clean.report) > -3


def test_names_and_orientation_do_not_matter(key, base, tuned):
    turned = {f"t{9 - at}": tensor.T.contiguous() for at, tensor in enumerate(base.values())}
    receipt = sf.protect(marked := cloned(tuned), key, "Acme", base=turned)
    for _ in sf.marked_copies(tuned, key, ["Acme"], base=base):
        assert same_bits(tuned, marked)
    factors = ExtractAdapter(base, 4)(marked)
    swapped = {name.replace("_A.", "_up.").replace("_B.", "_down."): one.T * 3 for name, one in factors.items()}
    assert bound(sf.verify(swapped, key, receipt)) < -30


def test_an_excluded_matrix_keeps_its_values_and_no_allowance_means_no_pattern(key, base, tuned):
    sf.protect(marked := cloned(tuned), key, "Acme", base=base, exclude="*.mix")
    assert [name for name in tuned if torch.equal(tuned[name], marked[name])] == [
        "body.layers.1.mix.weight",
        "head.weight",
    ]
    with pytest.raises(sf.InputError, match="max_change"):
        sf.protect(tuned, key, "Acme", base=base, max_change=0)


def test_a_wrong_base_is_refused_and_nothing_is_changed(key, base, tuned, adapter):
    stranger, before = {f"other.{at}": torch.randn_like(one) for at, one in enumerate(base.values())}, cloned(tuned)
    for model, wrong in ((tuned, stranger), (tuned, before), (adapter, stranger)):
        with pytest.raises(sf.InputError, match="no fine-tune or adapter of this base"):
            sf.protect(model, key, "Acme", base=wrong)
    with pytest.raises(sf.InputError, match="cannot read the base"):
        sf.issue(tuned, key, ["Acme"], "release", base="missing.safetensors")
    save_file(base, "base.safetensors")
    with pytest.raises(sf.InputError, match="it is the input"):
        sf.protect_checkpoint(tuned, key, "Acme", "base.safetensors", overwrite=True, base="base.safetensors")
    assert same_bits(tuned, before) and same_bits(load_file("base.safetensors"), base) and not Path("release").exists()


def test_a_release_folder_is_enough_and_a_rerun_or_a_copy_gives_the_same_bytes(key, base, tuned):
    key.save("key")
    save_file(base, "base.safetensors")
    save_file(tuned, "tuned.safetensors")
    Path("names.txt").write_text("Acme\nBolt")
    line = "issue tuned.safetensors --key key --licensees names.txt -o release --base base.safetensors"
    assert CliRunner().invoke(main, line.split()).exit_code == 0
    acme, bolt = sorted(Path("release").glob("copies/*.safetensors"))
    first = bolt.read_bytes()
    bolt.unlink()
    assert CliRunner().invoke(main, line.split()).exit_code == 0 and bolt.read_bytes() == first
    sf.issue(acme, key, ["Bolt"], "again", receipt=f"release/receipts/{acme.name}.receipt")
    assert Path("again/copies", bolt.name).read_bytes() == first
    with pytest.raises(sf.InputError, match="other options"):
        sf.issue("tuned.safetensors", key, ["Core"], "release")
    Path("base.safetensors").unlink()
    Path("tuned.safetensors").unlink()
    for attack in (Extract(base, 4), ExtractAdapter(base, 4)):
        assert named(sf.trace(attack(bolt), key, "release/ledger.csv")) == ["Bolt"]


def test_an_adapter_takes_its_base_from_its_config_and_is_traced_on_each_journey(key, base, adapter, monkeypatch):
    save_file(base, "base.safetensors")
    done = sf.issue(saved(adapter, "lora", "base.safetensors"), key, ["Acme", "Bolt"], "release")
    copy = Path("release", done.written[1].copy)
    merged, control = MergeAdapter(copy)(base), MergeAdapter("lora")(base)
    journeys = [Quantise(8)], [Extract(base, 4)], [ExtractAdapter(base, 4), Quantise(4)]
    for journey in journeys:
        assert named(sf.trace(sf.attacks.apply(merged, *journey), key, done.ledger)) == ["Bolt"]
        assert not sf.trace(sf.attacks.apply(control, *journey), key, done.ledger).report.owned
    assert named(sf.trace(merged, key, ["Acme", "Bolt"], original="lora")) == ["Bolt"]
    monkeypatch.setattr(hub, "fetch", lambda *_: pytest.fail("a suspect's config was followed"))
    suspect = saved(Quantise(4)(copy), "suspect", "thief/bait")
    assert named(sf.trace(suspect, key, done.ledger)) == ["Bolt"]
    assert named(sf.trace(suspect, key, ["Acme", "Bolt"], original="lora")) == ["Bolt"]


def test_an_adapter_whose_base_is_missing_gets_the_same_marks_and_is_traced_once_it_is_given(key, base, adapter):
    done = sf.issue(saved(adapter, "lora", "gone"), key, ["Acme"], "release")
    assert any("give the base" in note for note in done.notes)
    copy = Path("release", done.written[0].copy)
    sf.protect(adapter, key, "Acme", base=base)
    own = load_file(copy / "adapter_model.safetensors")
    assert all(torch.allclose(own[name], adapter[name], rtol=1e-5, atol=2e-3) for name in own)  # but for the seal
    merged = MergeAdapter(copy)(base)
    assert sf.trace(merged, key, done.ledger).report.verdict == "inconclusive"
    assert named(sf.trace(merged, key, done.ledger, base=base)) == ["Acme"]


def test_a_release_of_an_adapter_that_began_without_the_pattern_goes_on_without_it(key, adapter, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr("srdw_fast.protection.applying.bases.named_by", lambda _: None)
        sf.issue(saved(adapter, "lora", "gone"), key, ["Acme"], "release")
    assert len(sf.issue("lora", key, ["Acme", "Bolt"], "release").written) == 1


@given(st.binary(max_size=40) | st.sampled_from([b"[]", b'{"base_model_name_or_path": 7}', b"[" * 100000]))
def test_a_config_that_names_no_base_asks_for_no_pattern(text):
    Path("adapter_config.json").write_bytes(text)
    assert bases.named_by(Path()) is None


def test_odd_values_in_a_suspect_spoil_only_their_own_matrix(key, base, tuned):
    receipt = sf.protect(tuned, key, "Acme", base=base)
    stolen = Extract(base, 4)(tuned)
    stolen["body.layers.0.up.weight"][500, 3], stolen["body.layers.1.mix.weight"][0, 0] = torch.nan, torch.inf
    assert bound(sf.verify(stolen, key, receipt)) < -30


@pytest.mark.slow
def test_the_commands_do_not_import_torch(key, base, tuned):
    key.save("key")
    save_file(base, "base.safetensors")
    save_file(tuned, "tuned.safetensors")
    line = "protect tuned.safetensors --key key --message Acme -o copy.safetensors --base base.safetensors"
    code = f"import sys; from srdw_fast.cli import main; main({line.split()}, standalone_mode=False); "
    assert subprocess.run([sys.executable, "-c", code + "sys.exit('torch' in sys.modules)"]).returncode == 0
    assert "low-rank pattern" in sf.Receipt.load("copy.safetensors.receipt").open(key).marks


def test_the_frozen_vector_is_read_restored_and_made_again(key):
    folder = Path(__file__).parents[1] / "vectors" / "low-rank"
    model, receipt, base = (
        folder / name for name in ("marked.safetensors", "marked.safetensors.receipt", "base.safetensors")
    )
    sf.restore_checkpoint(model, key, "original.safetensors", receipt)
    digest = hashlib.sha256(Path("original.safetensors").read_bytes()).hexdigest()
    assert digest == "073ce3113aa8be6a2e4449dfbb71c23985f2c6a0ed17b41adc7eb56a34e19869"
    for known in ({"receipt": receipt}, {"original": "original.safetensors", "base": base}):
        assert bound(sf.verify(Extract(base, 6)(model), key, **known)) < -100
    stored = sf.Receipt.load(receipt).open(key)
    again = sf.protect(load_file("original.safetensors"), key, "Acme", base=base).open(key)
    assert again.fields["projections"] == stored.fields["projections"] and stored.directory.version == 4
    assert [push.to_row() for push in again.record.pushes.values()] == [
        p.to_row() for p in stored.record.pushes.values()
    ]


@given(
    st.sampled_from(["float32", "int8"]), st.lists(st.integers(0, 4), max_size=3), st.integers(0, 3), st.integers(0, 8)
)
def test_a_stored_push_is_refused_unless_it_fits_its_tensor(dtype, shape, rank, length):
    row, layout = [0, "float16", [1] * rank, bytes(length)], Layout(dtype, tuple(shape), 2, None)
    if dtype == "float32" and shape and shape[0] and length and length == rank * math.prod(shape[1:]):
        assert Push.from_row(row, layout).directions.shape == (rank, length // rank)
    else:
        with pytest.raises(sf.InputError, match="malformed"):
            Push.from_row(row, layout)


@given(
    st.integers(1, 3), st.lists(st.tuples(st.floats() | st.just(1.0), st.binary(max_size=12)), min_size=2, max_size=5)
)
@example(1, [(1.0, b"abc"), (1.0, b"ab"), (2.0, b"abcd")])
def test_a_stored_projection_is_refused_or_comes_back_whole(rank, blocks):
    try:
        projection = Projection.from_row([0, rank, *blocks[:2], blocks[2:]])
    except sf.InputError:
        return
    assert projection.to_row() == (0, rank, *blocks[:2], blocks[2:])
    assert all(np.isfinite(projection.update.values + base.values).all() for base in projection.bases)


def test_the_original_undoes_a_permutation_after_extraction(key, base, tuned):
    receipt = sf.protect(marked := cloned(tuned), key, "Acme", base=base)
    stream, stolen = torch.randperm(256), Extract(base, 4)(marked)
    stolen = {name: one[stream] if len(one) == 256 else one[:, stream] for name, one in stolen.items()}
    assert bound(sf.verify(stolen, key, receipt)) > -3 and bound(sf.verify(stolen, key, receipt, tuned)) < -30


def test_a_sister_fine_tunes_copy_does_not_read_as_this_ones(key, base, tuned):
    receipt = sf.protect(cloned(tuned), key, "Acme", base=base)
    sister = {name: tensor + 1e-4 * torch.randn_like(tensor) for name, tensor in tuned.items()}
    sf.protect(sister, key, "Acme", base=base)
    assert bound(sf.verify(ExtractAdapter(base, 4)(sister), key, receipt)) > -3
