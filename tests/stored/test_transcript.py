from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import srdw_fast as sf
from srdw_fast.stored import transcript
from srdw_fast.stored.transcript import Reply, Settings

VECTOR = Path(__file__).parents[1] / "vectors/answers/transcript.jsonl"
FROZEN = VECTOR.read_bytes()
TOKENS = st.lists(st.tuples(st.text(), st.lists(st.tuples(st.text(), st.floats(-100, 0)), max_size=3)), max_size=3)


def read(folder, data):
    (folder / "transcript").unlink(missing_ok=True)
    (folder / "transcript").write_bytes(data)
    return transcript.read(folder / "transcript")


def test_the_frozen_transcript():
    found = transcript.read(VECTOR)
    assert found.settings == Settings("https://example.com/v1", "chat", True, 2, 0.0)
    assert found.replies[0].tokens == [("Grüß", [("Grüß", -0.25), ("Hi", -1.5)]), (" dich", [(" dich", -0.125)])]
    assert found.settings.line() + b"".join(reply.line() for reply in found.replies) == FROZEN


@given(
    reply=st.builds(Reply, prompt_tokens=st.integers(0, 99), spent=st.integers(0, 99), tokens=TOKENS),
    cut=st.integers(2, 60),
)
def test_only_a_line_that_was_cut_short_is_lost(tmp_path, reply, cut):
    assert read(tmp_path, FROZEN + reply.line()[:-1]).replies[2:] == [reply]
    found = read(tmp_path, FROZEN + reply.line()[:-cut])
    assert (len(found.replies), found.whole_bytes) == (2, len(FROZEN))


@given(at=st.integers(0, len(FROZEN)), gone=st.integers(0, 9), junk=st.binary(max_size=4))
def test_damage_is_refused_or_harmless(tmp_path, at, gone, junk):
    with suppress(sf.InputError):
        assert len(read(tmp_path, FROZEN[:at] + junk + FROZEN[at + gone :]).replies) in (1, 2)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (b'"version":1', b'"version":2', "upgrade"),
        (b"-0.25", b"NaN", "line 2, is not a reply"),
        (b'"Again."', b"[" * 100_000, "line 3, is not a reply"),
    ],
    ids=["version", "nan", "nesting"],
)
def test_a_refusal_names_its_cause(tmp_path, old, new, words):
    with pytest.raises(sf.InputError, match=words):
        read(tmp_path, FROZEN.replace(old, new))
