import json
import math
import shutil

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file, save_file

import srdw_fast as sf
from srdw_fast.cli import main
from srdw_fast.forensics import examining

KEY = sf.Key(bytes(range(32)))


def weights(side=640):
    return {f"layers.{n}.weight": torch.randn(side, side) * 0.03 for n in range(4)}


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    """Two products of one shape for the same licensees, and what has become of them."""
    torch.manual_seed(0)
    place, copies = tmp_path_factory.mktemp("scan"), {}
    KEY.save(place / "key")
    for product in ("speech", "text"):
        save_file(weights(), place / f"{product}.safetensors")
        for row in sf.issue(place / f"{product}.safetensors", KEY, ["Acme", "Globex"], place / product).written:
            copies[product, row.licensee] = place / product / row.copy
    shutil.copy(copies["speech", "Acme"], place / "intact")
    text, original = load_file(copies["text", "Globex"]), load_file(place / "text.safetensors")
    save_file({name: weight.half() for name, weight in text.items()}, place / "cast")
    save_file({name: weight.T.contiguous() for name, weight in text.items()}, place / "transposed")
    save_file({name: weight.lerp(text[name], 0.1) for name, weight in original.items()}, place / "merged")
    save_file({name: weight[:500].contiguous() for name, weight in text.items()}, place / "cut")
    save_file(weights(), place / "unrelated")
    sf.protect(weights(576), KEY, "Initech", output=place / "unlisted")
    (place / "broken").write_bytes(b"no model at all")
    (place / "both").mkdir()
    for name in ("intact", "cast"):
        shutil.copy(place / name, place / "both" / f"{name}.safetensors")
    return place


def scan(place, *suspects):
    ledgers = [word for product in ("speech", "text") for word in ("--ledger", f"{place}/{product}/ledger.csv")]
    return CliRunner().invoke(
        main, ["scan", "--key", f"{place}/key", *ledgers, *(f"{place}/{s}" if s[0] != "-" else s for s in suspects)]
    )


def test_each_suspect_gets_its_product_and_licensee_and_a_bad_file_stops_nothing(place):
    expected = [
        ("broken", "error", None, []),
        ("intact", "intact", "speech", ["Acme"]),
        ("cast", "changed", "text", ["Globex"]),
        ("transposed", "changed", "text", ["Globex"]),
        ("merged", "changed", "text", ["Globex"]),
        ("cut", "changed", "text", ["Globex"]),
        ("text.safetensors", "unmarked", None, []),
        ("unrelated", "unmarked", None, []),
        ("unlisted", "intact", None, []),
        ("nowhere", "error", None, []),
        ("both", "changed", "speech", ["Acme"]),
        ("both", "changed", "text", ["Globex"]),
    ]
    result = scan(place, *dict.fromkeys(row[0] for row in expected), "--json")
    found = [
        (one["path"], one["verdict"], one["ledger"], [licensee["name"] for licensee in one["licensees"]])
        for one in json.loads(result.stdout)["suspects"]
    ]
    assert result.exit_code == 0 and found == [
        (f"{place}/{path}", verdict, product and f"{place}/{product}/ledger.csv", names)
        for path, verdict, product, names in expected
    ]


@pytest.mark.parametrize(
    ("suspect", "code", "words"),
    [("cast", 0, "to Globex (p <"), ("unlisted", 1, "nobody"), ("broken", 2, "not read"), ("unrelated", 3, "No mark")],
)
def test_a_line_for_each_and_the_exit_code(place, suspect, code, words):
    result = scan(place, suspect)
    assert result.exit_code == code and words in result.stdout and len(result.stdout.splitlines()) == 1


def test_signatures_beside_the_suspects_are_passed_over_but_not_a_model_so_named(place):
    shutil.copy(place / "cast", place / "unrelated.sig")
    copies = sorted(str(path.relative_to(place)) for path in place.glob("speech/copies/*"))
    lines = scan(place, *copies, "unrelated", "unrelated.sig").stdout.splitlines()
    assert len(copies) == len(lines) == 4 and "to Globex" in lines[-1] and "not read" not in "".join(lines)


def test_a_release_folder_is_not_taken_for_its_ledger(place):
    with pytest.raises(sf.InputError, match=r"give the ledger itself.*speech/ledger\.csv"):
        sf.trace(place / "cast", KEY, place / "speech")


def test_a_suspect_is_read_once_and_the_bound_counts_suspects_ledgers_and_looks(place, monkeypatch):
    reads, findings_on = [], examining.findings_on
    monkeypatch.setattr(examining, "findings_on", lambda *given: reads.append(1) or findings_on(*given))
    found, *_ = sf.scan([place / "cast"] * 5, KEY, [place / f"{name}/ledger.csv" for name in ("speech", "text")])
    assert len(reads) == 5
    (alone,) = sf.trace(place / "cast", KEY, ["Acme", "Globex"]).licensees
    assert found.licensees[0].log10_p == pytest.approx(alone.log10_p + math.log10(5 * 2 * 4))
