"""Titles that look like headings, and ledgers that are large or were saved again."""

import unicodedata

import pytest

import srdw_fast as sf
from srdw_fast.release.copies import ledger
from srdw_fast.release.copies.licensees import licensees_from
from srdw_fast.srdw.by_hand import read_sheet
from srdw_fast.stored import ledger as layout


@pytest.mark.parametrize(
    "text",
    [
        "Customer,export of May\nid,name\n1,Acme\n2,Globex\n",
        "Name;Sales\n\nno,customer\n1,Acme\n2,Globex\n",
        "Licensees,,\nCompany,Ours,\nname,city,seats\nAcme,Oslo,\nGlobex,Rome,\n",
        "Customers\nname;city\nAcme;Oslo\nGlobex;Rome\n",
        "name,account type\nAcme,Customer\nGlobex,Reseller\n",
        "name,is our\nAcme,customer\nGlobex,client\n",
    ],
)
def test_the_heading_is_told_from_titles_and_records(tmp_path, text):
    (tmp_path / "list.csv").write_text(text)
    assert licensees_from(tmp_path / "list.csv") == ["Acme", "Globex"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.csv", "Customer,export of May\ncity,name\nOslo,Acme\n"),
        ("list.csv", "Customer,export of May\nid,firm\n1,Acme\n2,Globex\n"),
        ("list.csv", "Customers,\nfirm,city\nAcme,Oslo\n"),
        ("list.csv", "Customers\nName\nAcme\n"),
        ("list.txt", "Customers\nName\nAcme\n"),
    ],
)
def test_a_doubtful_heading_is_named(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(sf.InputError, match="line 2, may be a heading"):
        licensees_from(tmp_path / name)


def test_an_answer_sheet_may_have_a_title_with_a_heading_s_word(tmp_path):
    (tmp_path / "answers.csv").write_text("Class,by hand\nfile,class\n000.png,7\n")
    assert read_sheet(tmp_path / "answers.csv", 1) == [7]


def add(book, key, name):
    with book.locked():
        book.append(layout.Row(name, "copies/x", "model:0", "sha256:0", layout.key_label(key), "2027"))


def test_a_ledger_saved_again_during_a_run_keeps_its_licensees(tmp_path, key):
    add(book := ledger.Ledger(path := tmp_path / "ledger.csv", key), key, "Müller")
    path.write_text("Licensee;May\n" + unicodedata.normalize("NFD", path.read_text("utf-8-sig")), "utf-8")
    add(book, key, "Acme")
    assert [row.licensee for row in ledger.read_ledger(path, key)] == list(book.rows) == ["Müller", "Acme"]


def test_a_ledger_never_outgrows_its_reader(tmp_path, key, monkeypatch):
    add(book := ledger.Ledger(path := tmp_path / "ledger.csv", key), key, "Acme")
    before = path.stat().st_size
    add(book, key, '"' * 1024)
    assert (path.stat().st_size - before + 300) * 1_000_000 < layout.MAX_BYTES  # with full digests and file names
    monkeypatch.setattr(layout, "MAX_BYTES", path.stat().st_size)
    with pytest.raises(sf.InputError, match="is full"):
        add(book, key, "Globex")
    assert len(ledger.read_ledger(path, key)) == 2
    monkeypatch.setattr(layout, "MAX_BYTES", layout.MAX_BYTES - 1)
    with pytest.raises(sf.InputError, match="larger than"):
        ledger.read_ledger(path, key)
