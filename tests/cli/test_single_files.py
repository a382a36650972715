import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from samples import flip, lenet, network, same_bits

import srdw_fast as sf

PROTECT = "protect model.safetensors --key owner.key --message Acme -o"


@pytest.fixture
def marked(command):
    save_file(network(), "model.safetensors", {"format": "pt", "author": "Zoë"})
    command(f"{PROTECT} marked.safetensors")
    return Path("marked.safetensors")


def listing():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def test_keygen(command):
    made = command("keygen -o new.key --json").json
    assert Path("new.key").stat().st_mode & 0o777 == 0o600
    assert sf.Key.load("new.key").id.hex() == made["id"]
    assert sf.Key.load("new.key").public_pem() == Path("new.key.pub").read_bytes()


def test_protect_verify_restore(command, marked, key):
    report = command("verify marked.safetensors --key owner.key --json").json
    assert (report["owned"], report["intact"], report["message"], report["changes"]) == (True, True, "Acme", [])
    assert 0 < report["p_value"] < 1e-100
    assert command("verify marked.safetensors --public-key owner.key.pub --json").json["intact"]
    assert safe_open(marked, "pt").metadata() == {"format": "pt", "author": "Zoë"}
    sf.protect(in_memory := load_file("model.safetensors"), key, "Acme")
    save_file(load_file("model.safetensors"), "bare.safetensors", {"format": "pt"})  # other metadata is sealed too
    command("protect bare.safetensors --key owner.key --message Acme -o bare-marked.safetensors")
    assert same_bits(load_file("bare-marked.safetensors"), in_memory)
    command("restore marked.safetensors --key owner.key -o restored.safetensors")
    assert Path("restored.safetensors").read_bytes() == Path("model.safetensors").read_bytes()


def test_verdicts_and_exit_codes(command, marked):
    assert "No mark" in command("verify model.safetensors --key owner.key", code=3).out
    command("keygen -o other.key")
    assert command("verify marked.safetensors --key other.key", code=3).out.count("\n") == 1
    command("verify marked.safetensors --public-key other.key.pub", code=3)
    tensors = {name: tensor.clone() for name, tensor in load_file(marked).items()}
    flip(tensors["body.2.weight"], 20000)
    tensors["\x1b[2Jevil"] = torch.ones(1)
    save_file(tensors, marked)
    expected = [("\x1b[2Jevil", "added", 0, 1), ("body.2.weight", "modified", 16384, 32768)]
    expected.append(("author", "missing", 0, 0))
    for check in ("--key owner.key", "--public-key owner.key.pub"):
        changes = command(f"verify marked.safetensors {check} --json", code=1).json["changes"]
        assert [(c["tensor"], c["kind"], c["start"], c["stop"]) for c in changes] == expected
        text = command(f"verify marked.safetensors {check}", code=1).out
        assert "body.2.weight[16384:32768]" in text and "\x1b" not in text
    save_file({"packed": torch.zeros(512, 512, dtype=torch.int32)}, "packed.safetensors")
    command("verify packed.safetensors --key owner.key", code=4)


def test_a_model_without_room_says_that_it_needs_its_receipt(command):
    save_file(lenet().state_dict(), "model.safetensors")
    assert "only this can restore it" in command(f"{PROTECT} small.safetensors").out
    assert "needs its receipt" in command("restore small.safetensors --key owner.key -o back", code=2).err
    command("restore small.safetensors --key owner.key --receipt small.safetensors.receipt -o back")
    assert Path("back").read_bytes() == Path("model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("restore marked.safetensors --key other.key -o out", "no mark under this key"),
        ("restore marked.safetensors --key owner.key --receipt other.receipt -o out", "another model"),
        ("verify marked.safetensors --key owner.key --receipt other.receipt", "another model"),
        ("verify marked.safetensors --key owner.key --receipt cut.receipt", "damaged or cut-off receipt"),
        ("verify marked.safetensors --key owner.key --receipt owner.key", "not a receipt"),
        ("verify marked.safetensors --key owner.key.pub", "public key"),
        ("verify marked.safetensors --public-key owner.key", "the secret key"),
        ("verify marked.safetensors --public-key owner.key.pub --signature cut.sig", "damaged or forged"),
        ("verify model.safetensors --public-key owner.key.pub", "model.safetensors.sig: No such file"),
        ("verify marked.safetensors", "either --key"),
        ("verify cut.safetensors --key owner.key", "cut off"),
        ("verify absent.safetensors --key owner.key", "does not exist"),
        ("verify marked.safetensors --key absent.key", "absent.key: No such file"),
        ("protect cut.safetensors --key owner.key --message A -o out", "cut off"),
        ("protect pointer.safetensors --key owner.key --message A -o out", "Git LFS pointer"),
        ("protect tiny.safetensors --key owner.key --message A -o out", "too small"),
        ("protect marked.safetensors --key owner.key --message A -o out", "already bears"),
        (f"{PROTECT} marked.safetensors", "already exists"),
        (f"{PROTECT} other", "other.receipt already exists"),
        (f"{PROTECT} model.safetensors --force", "is the input"),
        (f"{PROTECT} link.safetensors --force", "is the input"),
        (f"{PROTECT} owner.key --force", "a secret key, which is never replaced"),
        (f"{PROTECT} owner.key.pub --force", "a public key, which is never replaced"),
        ("report marked.safetensors --key owner.key -o other.receipt --force", "a receipt, which is never replaced"),
        (f"{PROTECT} out.pt", "like the input"),
        (f"{PROTECT} nowhere/out", "does not exist"),
        (
            "restore marked.safetensors --key owner.key --receipt other.receipt -o other.receipt --force",
            "is the input",
        ),
        ("keygen -o owner.key", "already exists"),
    ],
)
def test_bad_input_gives_one_line_and_changes_no_file(command, marked, key, line, cause):
    sf.Key(bytes(32)).save("other.key")
    sf.protect(network(128), key, "Acme").save("other.receipt")
    for name in ("receipt", "sig"):
        Path(f"cut.{name}").write_bytes(Path(f"{marked}.{name}").read_bytes()[:-9])
    Path("cut.safetensors").write_bytes(marked.read_bytes()[:100000])
    Path("pointer.safetensors").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    Path("link.safetensors").symlink_to("model.safetensors")
    save_file({"w": torch.randn(8, 8)}, "tiny.safetensors")
    before = listing()
    error = command(line, code=2).err
    assert cause in error and error.count("\n") == 1
    assert listing() == before


def test_force_replaces_a_link_and_never_writes_through_it(command, marked):
    Path("blob").write_text("shared")
    Path("out.safetensors").symlink_to("blob")
    command(f"{PROTECT} out.safetensors --force")
    assert Path("blob").read_text() == "shared" and Path("out.safetensors").read_bytes() == marked.read_bytes()


def test_a_rerun_finishes_after_a_kill_between_receipt_and_model(command, marked):
    shutil.move(marked, "first")
    command(f"{PROTECT} marked.safetensors")
    assert marked.read_bytes() == Path("first").read_bytes()


def test_a_crash_does_not_exit_with_a_verdicts_code(command, marked, monkeypatch):
    monkeypatch.setattr("srdw_fast.forensics.examining.findings_on", lambda *_: 1 / 0)
    command("verify marked.safetensors --key owner.key", code=70)


@pytest.mark.parametrize(
    "line",
    [
        "verify marked.safetensors --key owner.key",
        "verify marked.safetensors --public-key owner.key.pub",
        "verify marked.pt --public-key owner.key.pub",
        f"{PROTECT} again.safetensors",
        "restore marked.safetensors --key owner.key -o back",
    ],
)
def test_file_commands_do_not_import_torch(command, marked, line):
    torch.save(network(128), "model.pt")
    command("protect model.pt --key owner.key --message Acme -o marked.pt")
    script = "import sys; sys.modules['torch'] = None; from srdw_fast.cli import main; main()"
    assert subprocess.run([sys.executable, "-c", script, *line.split()]).returncode == 0


def test_doctor_and_demo(command):
    assert command("doctor --json").json["checks"]["cpu"] == "ok"
    save_file(network(), "model.safetensors")
    reports = [
        step["report"] for step in command("demo --model model.safetensors --json").json["steps"] if "report" in step
    ]
    assert [report["verdict"] for report in reports] == ["unmarked", "intact", "changed", "changed"]
    assert len(reports[2]["changes"]) == 1 and reports[3]["message"] == reports[1]["message"]
