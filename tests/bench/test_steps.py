"""How bench/gpu_check.sh limits and records its steps."""

import subprocess
import sys
from pathlib import Path

import psutil
import pytest

BENCH = Path(__file__).parents[2] / "bench"


def start(out, steps, budget=600):
    script = f'set -euo pipefail; out={out} budget={budget}; source {BENCH}/steps.sh; grace=1; {steps}; exit "$status"'
    return subprocess.Popen(["bash", "-c", script], stdout=subprocess.DEVNULL)


def verdicts(out):
    return [line.rsplit(", ", 1)[0] for line in (out / "summary.txt").read_text().splitlines()]


def test_a_failed_step_does_not_stop_the_next(tmp_path):
    assert start(tmp_path, "within one 1 2 false; within two 1 1 echo measured").wait() == 1
    assert verdicts(tmp_path) == ["one: FAILED", "two: passed"] and (tmp_path / "two.log").read_text() == "measured\n"


@pytest.mark.parametrize(
    ("said", "code", "verdict"), [("PASSED", 3, "out of time"), ("FAILED", 1, "FAILED, and out of time")]
)
def test_a_step_that_overruns_is_cut_off_and_keeps_its_log(tmp_path, said, code, verdict):
    steps = f"within deaf 1 250 bash -c 'trap \"\" INT; echo {said}; sleep 500'; within next 1 1 true"
    assert start(tmp_path, steps).wait(60) == code
    assert verdicts(tmp_path) == [f"deaf: {verdict}", "next: passed"]
    assert (tmp_path / "deaf.log").read_text() == f"{said}\n"


def test_a_step_with_no_time_left_does_not_pass(tmp_path):
    assert start(tmp_path, "within late 1 1 true", budget=0).wait() == 3
    assert verdicts(tmp_path) == ["late: out of time"]


def test_stopping_the_run_stops_its_step_and_keeps_the_earlier_ones(tmp_path):
    step = "import os, time; print(os.getpid()); time.sleep(1); os.kill($$, 15); time.sleep(500)"
    run = start(tmp_path, f'within one 1 2 true; within two 1 2 {sys.executable} -c "{step}"; within three 1 1 true')
    assert run.wait(60) == 3
    assert verdicts(tmp_path) == ["one: passed", "two: stopped from outside"]
    assert not psutil.pid_exists(int((tmp_path / "two.log").read_text().split()[0]))


def test_an_unknown_step_is_refused():
    run = subprocess.run([BENCH / "gpu_check.sh", "--rehearse", "speeed"], capture_output=True, text=True)
    assert run.returncode == 2 and "unknown step speeed" in run.stdout
