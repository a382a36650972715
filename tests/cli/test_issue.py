import hashlib
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from samples import cloned, network, same_bits, with_matrices

import srdw_fast as sf
from srdw_fast.release.copies.ledger import read_ledger

NAMES = [
    "Acme, Inc.",
    "acme inc",
    "=cmd|' /C calc'!A0",
    "../../x",
    "名前",
    "A name that is far longer than the message code holds",
]
ISSUE = "issue model.safetensors --key owner.key --licensees list.txt -o"
PYTHON = [sys.executable, "-m", "srdw_fast"]


@pytest.fixture(autouse=True)
def inputs(command):
    save_file(network(512), "model.safetensors")
    Path("list.txt").write_text("\n".join(NAMES), "utf-8")


def shipped(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).glob("*/*") if path.is_file()}


def consistent(folder, key):
    """Checks that every copy is whole, and has its receipt, its signature and one row. Gives their count."""
    copies = list(Path(folder).glob("copies/*.safetensors"))
    rows = read_ledger(Path(folder, "ledger.csv"), key) if copies else []
    for copy in copies:
        (row,) = (row for row in rows if row.copy == f"copies/{copy.name}")
        report = sf.verify_checkpoint(copy, key, Path(folder, "receipts", f"{copy.name}.receipt"))
        assert report.intact and report.message == row.licensee and sf.verify_signature(copy, "owner.key.pub").intact
        assert row.digest == f"sha256:{hashlib.sha256(Path(f'{copy}.sig').read_bytes()).hexdigest()}"
    return len(copies)


def test_issue_then_trace(command, key):
    rows = command(f"{ISSUE} out --json").json["written"]
    assert consistent("out", key) == len(NAMES) and {path.name for path in Path("out").iterdir()} == {
        "copies",
        "receipts",
        "ledger.csv",
        "origin.json",
    }
    for name, row in zip(NAMES, rows, strict=True):
        save_file(with_matrices(load_file(f"out/{row['copy']}"), torch.Tensor.bfloat16), "leak")
        (found,) = command("trace leak --key owner.key --ledger out/ledger.csv --json").json["licensees"]
        assert found["name"] == name and 0 < found["p_value"] < 1e-9
    assert (
        command("trace model.safetensors --key owner.key --ledger out/ledger.csv --json", code=3).json["licensees"]
        == []
    )
    command("protect model.safetensors --key owner.key -o alone --message", NAMES[0])
    assert Path("alone").read_bytes() == Path("out", rows[0]["copy"]).read_bytes()
    command("protect model.safetensors --key owner.key -o stranger --message Unlisted")
    assert "Unlisted" in command("trace stranger --key owner.key --ledger out/ledger.csv", code=1).out


def test_issuing_again_skips_finished_copies_and_repeats_lost_ones(command):
    rows = command(f"{ISSUE} out --json").json["written"]
    before, ledger = shipped("out"), Path("out/ledger.csv").read_bytes()
    Path("out", rows[2]["copy"]).unlink()
    again = command(f"{ISSUE} out --device cpu --json").json
    assert again["written"] == [rows[2]] and len(again["skipped"]) == len(NAMES) - 1
    assert shipped("out") == before and Path("out/ledger.csv").read_bytes() == ledger
    save_file(network(512), "model.safetensors")
    assert "another model" in command(f"{ISSUE} out", code=2).err
    assert shipped("out") == before and Path("out/ledger.csv").read_bytes() == ledger


def test_a_refused_model_leaves_no_folder(command):
    save_file({"w": torch.ones(3)}, "model.safetensors")
    assert "too small" in command(f"{ISSUE} out", code=2).err
    assert not Path("out").exists()


def test_folders_and_pickles_are_issued_in_their_own_form(key):
    Path("model").mkdir()
    Path("model/config.json").write_text("{}")
    torch.save({"model": network(256), "epoch": 3}, "model/weights.pt")
    for row in sf.issue("model", key, NAMES[:2], "out").written:
        assert sf.verify_signature(f"out/{row.copy}", "owner.key.pub").intact
        assert sf.verify(torch.load(f"out/{row.copy}/weights.pt")["model"], key).message == row.licensee
    shutil.rmtree(f"out/{row.copy}")
    assert sf.issue("model", key, NAMES[:2], "out").written == (row,)


def test_copies_of_a_model_with_a_core_keep_it_and_restore_to_the_true_original(key):
    original = network(512, torch.bfloat16)
    core = sf.Edit("head.weight", torch.arange(0, 10240, 5), torch.randn(2048))
    receipt = sf.protect(model := cloned(original), key, "Owner", edits=[core], notes={"core": b"note"})
    save_file(model, "cored.safetensors")
    (row,) = sf.issue("cored.safetensors", key, ["Acme"], "out", receipt=receipt).written
    own = sf.protect(expected := cloned(original), key, "Acme", edits=[core], notes={"core": b"note"})
    copy = cloned(load_file(f"out/{row.copy}"))
    assert same_bits(copy, expected)
    sf.restore(copy, key, own)
    assert same_bits(copy, original)


KILLED = """
import os, signal, sys
left = int(sys.argv.pop(1))
def counted(real):
    def call(*arguments):
        global left
        left -= 1
        if not left:
            os.kill(os.getpid(), signal.SIGKILL)
        return real(*arguments)
    return call
os.fsync, os.replace = counted(os.fsync), counted(os.replace)
from srdw_fast.cli import main
main()
"""


def test_a_kill_before_any_sync_or_rename_leaves_nothing_half_done(command, key):
    Path("list.txt").write_text("Acme")
    command(f"{ISSUE} clean")
    source = Path("model.safetensors").read_bytes()
    for point in range(1, 40):
        killed = subprocess.run([sys.executable, "-c", KILLED, str(point), *ISSUE.split(), "out"], capture_output=True)
        consistent("out", key)
        command(f"{ISSUE} out")
        assert (
            shipped("out") == shipped("clean") and consistent("out", key) == 1 and len(list(Path("out").iterdir())) == 4
        )
        shutil.rmtree("out")
        if killed.returncode != -signal.SIGKILL:
            break
    assert point > 10 and killed.returncode == 0 and Path("model.safetensors").read_bytes() == source


@pytest.mark.parametrize("line", [f"{ISSUE} out", "protect model.safetensors --key owner.key --message A -o out"])
def test_a_failed_write_leaves_nothing(line):
    def cap():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    before = set(Path().iterdir())
    result = subprocess.run([*PYTHON, *line.split()], preexec_fn=cap, capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1) and set(Path().iterdir()) == before


def test_two_runs_on_one_ledger(key):
    Path("list.txt").write_text("\n".join(f"Licensee {number}" for number in range(25)))
    runs = [subprocess.Popen([*PYTHON, *ISSUE.split(), "out", "--json"], stdout=subprocess.PIPE) for _ in range(2)]
    assert sum(len(json.loads(run.communicate()[0])["written"]) for run in runs) == 25
    assert consistent("out", key) == len(read_ledger(Path("out/ledger.csv"), key)) == 25


@pytest.mark.slow
def test_two_gloo_processes_share_the_list(key):
    Path("job.py").write_text(
        "import pathlib, torch.distributed as dist, srdw_fast as sf\n"
        "dist.init_process_group('gloo')\n"
        "done = sf.issue('model.safetensors', sf.Key.load('owner.key'), 'list.txt', 'out')\n"
        "pathlib.Path(f'rank{dist.get_rank()}').write_text(f'{len(done.written)} {len(done.skipped)}')\n"
        "dist.destroy_process_group()\n"
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    subprocess.run([*torchrun, "job.py"], check=True, timeout=200, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    assert [Path(f"rank{rank}").read_text() for rank in (0, 1)] == ["3 0", "3 0"]
    assert consistent("out", key) == len(NAMES)
