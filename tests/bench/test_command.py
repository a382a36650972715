import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import srdw_fast as sf

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(ROOT)])


def bench(*arguments):
    return subprocess.run([sys.executable, "-m", "bench", *arguments], cwd=ROOT, capture_output=True, text=True)


@pytest.mark.slow
def test_a_quick_run_covers_every_job_and_writes_three_files(tmp_path):
    from bench.kernels.jobs import JOBS

    run = bench("--quick", "--out", tmp_path)
    assert run.returncode == 0, run.stderr
    results = json.loads((tmp_path / "results.json").read_text())
    assert {(row["job"], row["dtype"]) for row in results["rows"]} == {
        (job, dtype) for job in JOBS for dtype in ("float32", "bfloat16")
    }
    assert all(row["timing"]["milliseconds"] > 0 for row in results["rows"])
    assert results["command"] == "python -m bench --quick" and results["hardware"] in run.stderr
    assert "`masked_adam`" in (tmp_path / "table.md").read_text()
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert "already holds" in bench("--quick", "--out", tmp_path).stderr


def test_a_run_that_is_cut_off_keeps_its_finished_jobs(monkeypatch, tmp_path):
    from bench.__main__ import main
    from bench.kernels import cases, jobs
    from bench.kernels.results import Results

    def job(model):
        if (model.count, model.dtype) == (64, torch.float32):
            seen.append((Results.load(tmp_path / "results.json"), (tmp_path / "table.md").read_text()))
        return iter([])

    seen = []
    monkeypatch.setitem(jobs.JOBS, "prune", job)
    monkeypatch.setitem(cases.CASES, "tiny", lambda: [(8, 8)])
    main(f"--quick --device cpu --case hidden --case tiny --op prune --out {tmp_path}".split(), standalone_mode=False)
    [(results, table)] = seen
    measured = {(row.case, row.dtype) for row in results.rows}
    assert measured == {("hidden", "float32"), ("hidden", "bfloat16"), ("tiny", "float32")}
    assert table.count("tiny, ") == 1 and table.count("hidden, ") == 2


@pytest.mark.parametrize("job", ["embed_digits", "extract_digits", "hash_blocks", "prune"])
def test_a_wrong_result_is_not_timed(monkeypatch, job):
    from bench.kernels.results import measure
    from bench.kernels.timing import WrongResultError

    right = getattr(sf.ops, job)

    def wrong(weights, *arguments, **named):
        if job != "embed_digits":
            weights.tensors[0].view(-1)[0] += 0.0005
        result = right(weights, *arguments, **named)
        weights.tensors[0].view(-1)[0] += 1
        return result

    monkeypatch.setattr(sf.ops, job, wrong)
    with pytest.raises(WrongResultError):
        next(measure("cpu", ["hidden"], ["float32"], [job], peers=False, seconds=0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_pruning_peers_do_the_same_job(dtype):
    from bench.kernels.cases import Model
    from bench.kernels.pruning import prune

    model = Model("hidden", dtype, "cpu")
    for contender in list(prune(model))[:3]:
        contender.before()
        contender.prepare()()
        assert float((model.joined() == 0).float().mean()) == pytest.approx(0.5, abs=0.005)


@pytest.mark.parametrize(("job", "dtype"), [("protect", "float32"), ("protect", "bfloat16"), ("verify", "float32")])
def test_plain_torch_does_the_whole_job_without_a_kernel(job, dtype):
    from bench.kernels.cases import Model
    from bench.kernels.marks import PLAIN, protection

    # A contender is offered only once it has given the library's result.
    assert [one.name for one in protection(job, Model("hidden", getattr(torch, dtype), "cpu"))] == ["srdw_fast", PLAIN]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_misses_are_marked_and_the_page_is_rewritten_in_place(tmp_path, device):
    from bench.kernels import report
    from bench.kernels.results import Results, Row
    from bench.kernels.timing import Timing

    times = {
        ("limits", "one read"): 1,
        ("limits", "device copy"): 2,
        ("prune", "srdw_fast"): 6,
        ("extract_digits", "srdw_fast"): 5,
        ("masked_adam", "srdw_fast"): 1,
        ("masked_adam", "mask + fused Adam"): 30,
    }
    rows = [Row("resnet50", "float32", *pair, 10**8, Timing(time, time, time, 3, 0)) for pair, time in times.items()]
    Results(device, "hardware", "software", "commit", "command", rows).save(tmp_path / "results.json")
    text = report.markdown(Results.load(tmp_path / "results.json"))
    assert "one read | **5.00 missed** |" in text and "fused Adam | 30.0 |" in text
    assert ("one read plus device copy | **2.00 missed** |" in text) == (device == "cpu")
