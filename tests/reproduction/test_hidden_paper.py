import pytest
from PIL import Image

import srdw_fast as sf
from srdw_fast.hidden.training.synthetic import generate_image
from srdw_fast.reproduction.hidden import Scale, reproduce

TINY = Scale(
    (2,), (256,), (4,), ((2, 7),), (15,), 1, uchida_steps=1, uchida_images=2, uchida_batch=len(sf.hidden.FAST.noise)
)


def test_the_report_has_every_table_and_locates_every_change(tmp_path):
    (tmp_path / "photos" / "a|b").mkdir(parents=True)
    generate_image(0, 128).save(tmp_path / "photos" / "a|b" / "one.png")
    report = reproduce(tmp_path / "photos", tmp_path / "out", TINY)
    tables = [block for block in report.read_text().split("\n\n") if block.startswith("|")]
    moved, photos, capacity, located = ([line[2:-2].split(" | ") for line in t.splitlines()[2:]] for t in tables)
    assert [row[3] for row in moved] == ["yes"] * 4
    assert [row[0] for row in photos[:2]] == [r"a\|b/", "all"]
    assert float(photos[1][2]) > 85
    assert (capacity[1][0], capacity[1][3]) == ("256", "100.00")
    assert [(models, missed, blamed) for _, models, _, missed, _, blamed in located] == [("2", "0", "0")] * 4
    assert sum(int(row[2]) for row in located) > 0
    with Image.open(report.with_name("figures.png")) as sheet:
        assert sheet.size == (900, 630)


def test_bad_folders_are_refused_before_anything_is_written(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(sf.InputError, match="not an empty folder"):
        reproduce(tmp_path, tmp_path)
    with pytest.raises(sf.InputError, match="no images"):
        reproduce(tmp_path, tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
