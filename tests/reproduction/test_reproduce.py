import json
import math
from dataclasses import replace

import pytest
from click.testing import CliRunner
from PIL import Image

import srdw_fast as sf
from srdw_fast.cli import main
from srdw_fast.reproduction.srdw import experiments, hostile, metrics
from srdw_fast.reproduction.srdw.reporting import tables
from srdw_fast.reproduction.srdw.reporting.results import Results
from srdw_fast.reproduction.srdw.scales import SCALES
from srdw_fast.reproduction.store import Store
from srdw_fast.srdw.core.budget import Budget


def test_the_metrics_are_the_papers():
    assert metrics.embedding_rate(39, 40) == 0.975
    assert metrics.accuracy_loss(0.75, 0.5) == 0.25
    assert metrics.pattern_retention(19, 38) == 0.5
    assert metrics.functionality_retention(0.6, 0.8) == pytest.approx(0.75)
    assert math.isnan(metrics.pattern_retention(0, 0))


def attacked(variant, setting, seed, matches, accuracy, message=True):
    found = {
        "matches": matches,
        "accuracy": accuracy,
        "message": message,
        "message_aided": message,
        "log10_p": -matches,
    }
    return {"experiment": "attack", "case": "skd", "variant": variant, "setting": setting, "seed": seed, **found}


def test_the_summary_shows_the_worst_seed_and_only_useful_pruning():
    rows = [attacked("none", 0, seed, 40, 0.8) for seed in (0, 1)]
    rows += [attacked("pruning", 0.5, 0, 40, 0.8), attacked("pruning", 0.5, 1, 37, 0.78)]
    rows += [attacked("pruning", 0.9, 0, 3, 0.75, message=False)]
    rows += [attacked("fine-tuning", 1, 0, 31, 0.88, message=False), attacked("fine-tuning", 2, 0, 35, 0.88)]
    lines = tables.summary(Results(rows)).splitlines()
    assert lines[2:] == [
        "| none | 40, **1e-40** at 100% |",
        "| fine-tuning | 31, **1e-31** at 110% ‡ |",
        "| pruning | 37, **1e-37** at 98% |",
    ]
    assert "| 8, 1e-08 at" in tables.summary(Results([attacked("none", 0, 0, 8, 0.8)]))


def test_a_folder_with_other_contents_or_another_scale_is_refused(tmp_path):
    Store(tmp_path / "run", SCALES["quick"])
    Store(tmp_path / "run", replace(SCALES["quick"], seeds=(4, 5)))
    for folder, complaint in ((tmp_path / "run", "another scale"), (tmp_path, "holds no earlier run")):
        with pytest.raises(sf.InputError, match=complaint):
            Store(folder, SCALES["cpu"])


@pytest.mark.parametrize(("more", "complaint"), [([], "no folder called mnist"), (["--case", "x"], "choose from skd")])
def test_the_command_names_what_is_wrong_and_writes_nothing(tmp_path, more, complaint):
    result = CliRunner().invoke(main, ["reproduce", "--data", str(tmp_path), "-o", str(tmp_path / "run"), *more])
    assert (result.exit_code, complaint in result.output, list(tmp_path.iterdir())) == (2, True, [])


@pytest.mark.slow
def test_a_tiny_run_is_interrupted_resumed_and_reported(data_dir, tmp_path, monkeypatch):
    budget = Budget(steering_steps=30, decoys=0, views=2, runs=1, run_steps=2, probe_images=16)
    monkeypatch.setattr(Budget, "of", lambda *_: budget)
    for module, name, value in (
        (hostile, "PRUNING_RATES", (0.3, 0.99)),
        (hostile, "OVERWRITING_ROUNDS", 1),
        (experiments, "THRESHOLDS", ((0.0, 0.4),)),
        (experiments, "BATCH_NORM_SHARES", (1.0,)),
        (experiments, "COMPENSATION_BYTES", (64,)),
    ):
        monkeypatch.setattr(module, name, value)
    settings = sf.srdw.Settings(vae_steps=10, steps=90, task_samples=200, margin=2, fidelity=20, texture=50)
    settings = replace(settings, max_change=0.1, min_agreement=0.8)  # a barely trained model would be refused
    recipes = {method: recipe.scaled(0.1, settings) for method, recipe in SCALES["cpu"].recipes.items()}
    scale = replace(SCALES["quick"], recipes=recipes, cases=("dann",), key_counts=(10,), test_images=200)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(sf.attacks.Prune, "_apply", interrupt)
        sf.reproduction.reproduce(data_dir, tmp_path, scale)
    done = {path: path.stat().st_mtime_ns for path in tmp_path.glob("*/dann-0/*")}
    assert len(done) == 12  # four models, two receipts, the transfer, no attack, and four rounds of fine-tuning

    report = sf.reproduction.reproduce(data_dir, tmp_path, scale).read_text()
    assert done == {path: path.stat().st_mtime_ns for path in done}
    assert "Not measured" not in report and all(f"| {attack}" in report for attack in hostile.ATTACKS)
    assert "OWNED" not in report
    assert len(Image.open(tmp_path / "figures.png").getcolors(1 << 24)) > 100

    def row(name):
        return json.loads((tmp_path / "results" / "dann-0" / f"{name}.json").read_text())

    carried, integrity = row("transfer-carried-0"), row("integrity-payload-0")
    assert carried["carried"] >= 30 and (carried["core_restored"], carried["restored"]) == (True, True)
    assert max(carried["control"], row("control-none-0")["matches"], row("attack-pruning-0.99")["matches"]) < 15
    assert (integrity["intact"]["restored"], integrity["attacked"]["restored"]) == (True, False)
