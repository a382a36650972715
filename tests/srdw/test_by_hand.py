import contextlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import srdw_fast as sf
from srdw_fast.srdw.by_hand import read_sheet


def test_exported_files_prove_ownership_and_blanks_count_against(marked, key, tmp_path):
    paths = sf.srdw.export(key, marked.receipt, tmp_path / "samples")
    sheet = tmp_path / "samples" / "answers.csv"
    assert [path.name for path in tmp_path.iterdir()] == ["samples"]
    with pytest.raises(sf.InputError, match="holds no answers"):
        sf.srdw.verify_answers(sheet, key, marked.receipt)
    images = torch.from_numpy(np.stack([Image.open(path) for path in paths])).permute(0, 3, 1, 2).contiguous() / 255
    rows = [
        f"{path.name},{answer}" for path, answer in zip(paths, marked.model(images).argmax(1).tolist(), strict=True)
    ]
    sheet.write_text("\n".join(["file,class", *reversed(rows)]))
    assert sf.srdw.verify_answers(sheet, key, marked.receipt) == sf.srdw.KeyReport(12, 12, 10)
    sheet.write_text("\n".join(["file,class", *rows[:9], "009.png,"]))
    report = sf.srdw.verify_answers(sheet, key, marked.receipt)
    assert (report.matches, report.total, report.owned) == (9, 12, False)


def test_export_replaces_nothing(marked, key, tmp_path):
    with pytest.raises(sf.InputError, match="already exists"):
        sf.srdw.export(key, marked.receipt, tmp_path)
    with pytest.raises(sf.InputError, match="does not exist"):
        sf.srdw.export(key, marked.receipt, tmp_path / "a" / "b")


@pytest.mark.parametrize(
    "data",
    [
        b'\xef\xbb\xbffile;class;note\r\n"001.png"; 7 ;a cat\r\n;;\r\n\r\n',
        b"Answers of 2 May\n\nClass\tFile\n7\t001.PNG\nClass\tFile\n\t002.png\n",
        b",file,class\n0,000.png,\n1,001.png,7.0\n",
        b"file,class\n000.png\n001.png,7,a note without a heading\n",
    ],
)
def test_what_spreadsheets_save(tmp_path, data):
    (tmp_path / "sheet").write_bytes(data)
    assert read_sheet(tmp_path / "sheet", 3) == [None, 7, None]


@pytest.mark.parametrize(
    ("rows", "complaint"),
    [
        (b"000.png,1", "headed 'file'"),
        (b"file,class,class\n000.png,1,2", "one column"),
        (b"file;class\n000.png;1.000", "class's number"),
        (b"file,class\n000.png,1\n000.png,2", "line 3.*twice"),
        (b"file,class\n003.png,1", "is not 000.png to 002.png"),
        (b"file,class\n000.png,cat", "class's number"),
        (b"file,class\n\xff", "UTF-8"),
        (b"\n" * 2**21, "larger than"),
    ],
    ids=range(8),
)
def test_bad_sheets_are_named(tmp_path, rows, complaint):
    (tmp_path / "sheet").write_bytes(rows)
    with pytest.raises(sf.InputError, match=complaint):
        read_sheet(tmp_path / "sheet", 3)


@given(
    st.lists(st.sampled_from(["000.png", "001.png", ",", "\n", "\r", '"', "7", "²", "\0", " "]) | st.text(max_size=2))
)
def test_any_text_gives_answers_or_an_input_error(tmp_path, pieces):
    (tmp_path / "sheet").write_bytes(("file,class\n" + "".join(pieces)).encode())
    with contextlib.suppress(sf.InputError):
        assert [answer is None or answer >= 0 for answer in read_sheet(tmp_path / "sheet", 2)] == [True, True]
