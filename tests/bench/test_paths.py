import json
import subprocess
import sys
from pathlib import Path


def test_paths_are_checked_and_timed_beside_their_limits(tmp_path):
    only, saved = r"^(prune|protect|restore|verify|trace.* 10,|issue|\$ verify --key)", tmp_path / "rows.json"
    arguments = [
        sys.executable,
        "-m",
        "bench.paths",
        "--on",
        "lenet",
        "--only",
        only,
        "--seconds",
        "0",
        "--json",
        saved,
    ]
    run = subprocess.run(arguments, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    rows = {row["path"]: row for row in json.loads(saved.read_text())}
    assert {"protect", "issue, each", "$ verify --key"} <= rows.keys() and "commit" not in rows
    assert all(row["milliseconds"] > 0 and row["limit_milliseconds"] > 0 for row in rows.values())
    assert "| `prune` | read + copy |" in run.stdout and "Widest gaps" in run.stdout
