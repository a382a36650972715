"""Lists of licensees, and the ledger."""

import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

import srdw_fast as sf
from srdw_fast.release.copies.ledger import Ledger, read_ledger
from srdw_fast.release.copies.licensees import clean, licensees_from
from srdw_fast.release.copies.press import file_name
from srdw_fast.stored.ledger import Row, key_label

NAMES = ["Acme, Inc.", "Müller & Söhne", "007"]
ANY_NAME = st.text(st.characters(exclude_categories=["Cc", "Cs", "Zl", "Zp"]), max_size=30).filter(str.strip).map(clean)
HOSTILE = [
    '=HYPERLINK("x")',
    "+1",
    "-2",
    "@SUM(A1)",
    "'quoted",
    "1e5",
    "March 3",
    "TRUE",
    "a;=1+1",
    "../../etc/x",
    "CON",
]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.txt", "Acme, Inc.\nMüller & Söhne\n007"),
        ("list", "\ufeffLicensee\r\n Acme, Inc. \r\n\r\nMu\u0308ller & Söhne\r\n007\r\n007\r\n"),
        ("list.csv", 'Customers in 2027\n\nCompany Name\n"Acme, Inc."\nMüller & Söhne\n007\n'),
        ("list.csv", 'sep=,\nname\n"Acme, Inc."\nMüller & Söhne\n007\n'),
        ("list.txt", "Acme, Inc.\rMüller & Söhne\r007\r"),
        ("list.csv", '"Acme, Inc."\nMüller & Söhne\n007\n'),
        ("list.CSV", 'id, NAME ,email\n1, "Acme, Inc.",a@x\n,,\n2,Müller & Söhne,\n3,007\n'),
        (
            "list.csv",
            "sep=;\nCustomers 2027;;\n\nId;Customer_Name;Licensee\n1;x;Acme, Inc.\n2;y;Müller & Söhne\n3;z;007\n",
        ),
        ("list.tsv", "licensee\tseats\nAcme, Inc.\t1\nMüller & Söhne\t2\nlicensee\tseats\n007\t3\n"),
        ("list.txt", "licensee\tseats\nAcme, Inc.\t1\nMüller & Söhne\t2\n007\t3\n"),
        ("list.csv", "Acme, Inc.;\nMüller & Söhne;\n007;\n"),
    ],
)
def test_lists_as_people_save_them(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert licensees_from(tmp_path / name) == NAMES


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"Acme,a@x\nBeta,b@x\n", "line 1, has several columns"),
        (b"name\nAcme, Inc.\n", "line 2, has more cells"),
        (b"name,id\n,4\n", "line 2: the name is empty"),
        (b'name\n"two\nlines"\n', "line break"),
        (b'name\n"never closed\n', "line 2"),
        (b"name,name\na,b\n", "two columns"),
        ("name\nMüller\n".encode("cp1252"), "not UTF-8"),
        ("name\nAcme\n".encode("utf-16"), "not UTF-8"),
        (b"name\n" + b"x" * 2000, "limit"),
        (b"Acme\nGlobex\nClient\nInitech\n", "line 3, may be a heading"),
        (b"Name,Company\nJo Smith,Acme\nJo Smith,Globex\n", "line 3: different licensees"),
        (b"\n\n", "0 licensees"),
    ],
)
def test_ambiguous_lists_name_the_cause(tmp_path, data, cause):
    (tmp_path / "list.csv").write_bytes(data)
    with pytest.raises(sf.InputError, match=cause):
        licensees_from(tmp_path / "list.csv")


@given(st.lists(ANY_NAME, min_size=1, unique=True), st.sampled_from(",;\t"))
def test_any_names_come_back_from_a_csv_file(tmp_path, names, separator):
    with (tmp_path / "list.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows([("No", "Firm"), *enumerate(names)])
    assert licensees_from(tmp_path / "list.csv", "firm") == names


@given(st.text('ab,;"\n\r\t name', max_size=40))
def test_any_text_is_read_or_refused(tmp_path, key, text):
    (tmp_path / "list.csv").write_bytes(text.encode())
    with pytest.raises(sf.InputError):
        read_ledger(tmp_path / "list.csv", key)
    try:
        assert all(name == name.strip() != "" for name in licensees_from(tmp_path / "list.csv"))
    except sf.InputError as error:
        assert "list" in str(error)


def record(path, key, names):
    ledger = Ledger(path, key)
    with ledger.locked():
        for name in names:
            ledger.append(Row(name, f"copies/{file_name(key, name)}", "model:0", "sha256:0", key_label(key), "2027"))


def recorded(path, key):
    return [row.licensee for row in read_ledger(path, key)]


@given(st.lists(ANY_NAME, unique=True))
def test_any_names_are_safe_in_a_spreadsheet_and_a_path_and_come_back(tmp_path_factory, key, names):
    names = [*HOSTILE, *(name for name in names if name not in HOSTILE)]
    record(path := tmp_path_factory.mktemp("ledger") / "ledger.csv", key, names)
    assert recorded(path, key) == names
    rows = list(csv.reader(io.StringIO(path.read_bytes().decode("utf-8-sig"), newline="")))
    assert not any(cell.startswith(("=", "+", "-", "@")) for row in rows for cell in row)
    assert all(row[0].startswith("'") for row in rows[1:9])
    stems = {file_name(key, name) for name in names}
    assert len(stems) == len(names) and all(stem.replace("-", "").isalnum() and stem.isascii() for stem in stems)


def test_a_ledger_cut_at_any_byte_keeps_its_whole_rows_and_can_be_continued(tmp_path, key):
    record(path := tmp_path / "ledger.csv", key, NAMES[:2])
    data = path.read_bytes()
    for end in range(len(data)):
        path.write_bytes(data[:end])
        record(path, key, ["Next"])
        assert recorded(path, key) == [*NAMES[: data[:end].count(b'ledger 1"')], "Next"]


def test_a_ledger_that_a_spreadsheet_saved_is_read_and_continued(tmp_path, key):
    record(path := tmp_path / "ledger.csv", key, NAMES)
    head, *rows = csv.reader(path.read_text("utf-8-sig").splitlines())
    lines = [["My ledger"], ["Paid", *map(str.upper, head)], [], *(["yes", *row] for row in rows)]
    path.write_text("\n".join(";".join(line) for line in lines), "utf-8")
    before = path.read_bytes()
    record(path, key, ["Next"])
    assert recorded(path, key) == [*NAMES, "Next"] and path.read_bytes().startswith(before)
    with pytest.raises(sf.InputError, match="not with this key"):
        read_ledger(path, sf.Key(bytes(32)))
