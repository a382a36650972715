import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import srdw_fast as sf

CLASSES = ["cat", "sea lion", "dog", "crane", "Crane"]


def sheet(folder, text, prepare=list):
    (folder / "answers.csv").unlink(missing_ok=True)
    (folder / "answers.csv").write_text(text)
    return sf.read_answers(folder / "answers.csv", prepare, CLASSES)


@given(separator=st.sampled_from(";\t|"), title=st.sampled_from(["", "\ufeff", "Asked on Monday\n\n"]))
def test_a_sheet_as_people_save_it(tmp_path, separator, title):
    text = "Score;INPUT;Note;Class\r\n0,5;a.jpg;;Sea_Lion\r\n;;;\r\n25%; a.jpg;odd;0\r\n1;b.jpg;;dog\r\n;c.jpg\r\n"
    ((inputs, (values, indices)),) = sheet(tmp_path, title + text.replace(";", separator))
    assert inputs == ["a.jpg", "b.jpg"] and indices.tolist() == [[1, 0], [2, -1]]
    assert values.nan_to_num(-1).tolist() == [[0.5, 0.25], [1, -1]]


def test_labels_alone(tmp_path):
    ((inputs, labels),) = sheet(tmp_path, "input,class\na,dog\nb,4\n")
    assert (inputs, labels.tolist()) == (["a", "b"], [2, 4])


def test_a_sheet_of_embeddings_names_the_licensee(tmp_path, key):
    original, inputs = nn.Linear(256, 2048), torch.randn(20, 256)
    sf.protect(leak := copy.deepcopy(original), key, "Acme")
    rows = [["input", *(f"dimension {at}" for at in range(2048))]]
    rows += [[str(at), *(f"{value:.5f}" for value in own)] for at, own in enumerate(leak(inputs).tolist())]
    batches = sheet(tmp_path, "\n".join(map(",".join, rows)), lambda cells: inputs[list(map(int, cells))])
    assert sf.trace_answers(original, key, ["Acme", "Bolt"], batches).licensees[0].name == "Acme"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("file,class\na,1", "no row of headings"),
        ("input,class\n", "no answers"),
        ("input,class\na,horse", "line 2: 'horse' is neither"),
        ("input,class\na,crane", "several classes are called"),
        ("input,class\na,1\na,2", "add a column `score`"),
        ("input,class,score\na,1,high", "'high' is not a number"),
        ("input,class,score\na,1,0,5", "no more cells"),
        ("input,class,score\na,1,0.5\na,1,0.4", "line 3: 'a' already has another score"),
    ],
)
def test_an_ambiguous_sheet_is_refused(tmp_path, text, words):
    with pytest.raises(sf.InputError, match=words):
        sheet(tmp_path, text)
