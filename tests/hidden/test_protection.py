import copy
from decimal import Decimal

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import srdw_fast as sf
from srdw_fast.hidden import MarkSettings

pytestmark = pytest.mark.filterwarnings("ignore::srdw_fast.ReceiptRequiredWarning")


@pytest.fixture(scope="module")
def sealed(key):
    codec = sf.hidden.load()
    return codec, sf.hidden.protect(codec, key, "Acme")


def flip_lowest_bit(codec, name, index):
    weight = codec.get_parameter(name).detach()
    weight.view(torch.int32)[torch.unravel_index(torch.tensor(index), weight.shape)] ^= 1


def test_an_image_belongs_with_its_own_model_only(sealed, key, picture):
    codec, protection = sealed
    image = codec.embed(picture, sf.hidden.pack(17, 30, protection.validation))
    result = sf.hidden.verify(codec, key, image)
    assert (result.model.intact, result.model.message, result.tampered) == (True, "Acme", ())
    assert (result.digits.agreement, result.digits.validation) == (1, protection.validation)
    assert result.belong_together and result.number == 17

    other = sf.hidden.load()
    sf.hidden.protect(other, key, "Bolt")
    assert not sf.hidden.verify(other, key, image).belong_together
    assert not sf.hidden.verify(codec, key, picture).belong_together
    assert not sf.hidden.verify(codec, key, codec.embed_number(picture, 17)).belong_together


def test_another_key_or_an_unprotected_model_shows_nothing(sealed, codec, key):
    for result in (sf.hidden.verify(sealed[0], sf.Key(bytes([1] * 32))), sf.hidden.verify(codec, key)):
        assert (result.model.owned, result.tampered, result.digits.validation) == (False, (), None)


@given(st.dictionaries(st.integers(0, 41), st.integers(0, 10**6)))
def test_exactly_the_tampered_blocks_are_named(sealed, key, places):
    codec = copy.deepcopy(sealed[0])
    blocks = sf.hidden.blocks(codec)
    assert len(blocks) == 42
    for number, offset in places.items():
        block = blocks[number]
        flip_lowest_bit(codec, block.tensor, block.start + offset % (block.stop - block.start))
    result = sf.hidden.verify(codec, key)
    assert [block.number - 1 for block in result.tampered] == sorted(places)
    assert len(result.model.changes) == len(places)


@pytest.mark.parametrize("name", ["decoder.blocks.2.norm.bias", "decoder.linear.bias", "encoder.patterns"])
def test_changes_outside_the_blocks_are_reported_too(sealed, key, name):
    codec = copy.deepcopy(sealed[0])
    flip_lowest_bit(codec, name, 3)
    result = sf.hidden.verify(codec, key)
    assert [change.tensor for change in result.model.changes] == [name] and result.tampered == ()


def test_w2_outlives_the_loss_of_the_linear_layer(sealed, key, picture):
    codec = copy.deepcopy(sealed[0])
    codec.decoder.linear.weight.detach().fill_(float("nan"))
    result = sf.hidden.verify(codec, key, picture)
    assert [block.number for block in result.tampered] == [41, 42]
    assert result.digits.validation == sealed[1].validation


@pytest.mark.parametrize("marks", [MarkSettings(256, 3, (0, 9), 2), MarkSettings(33_571, 5, (7, 8), 8)], ids=repr)
def test_settings_set_the_digits_and_restore_undoes_them(codec, key, marks):
    protection = sf.hidden.protect(codec, key, "Acme", marks)
    weights = codec.decoder.linear.weight.flatten()[:256].tolist()
    assert {int(abs(Decimal(weight)).scaleb(marks.decimal)) % 10 for weight in weights} == set(marks.pair)
    assert len(sf.hidden.blocks(codec, marks)) == 9 * marks.chunks
    assert sf.hidden.verify(codec, key, marks=marks).digits.validation == protection.validation
    sf.restore(codec, key, protection.receipt)
    torch.testing.assert_close(codec.state_dict(), sf.hidden.load().state_dict(), atol=0, rtol=0)


def test_the_papers_networks_can_be_protected_and_saved(paper_codec, key, tmp_path):
    validation = sf.hidden.protect(paper_codec, key, "Acme").validation
    sf.hidden.save(paper_codec, tmp_path / "model")
    result = sf.hidden.verify(sf.hidden.load(tmp_path / "model"), key)
    assert result.model.intact and result.digits.validation == validation


@pytest.mark.parametrize("settings", [{"bits": 100}, {"bits": 10**9}, {"decimal": 11}, {"pair": (3, 3)}, {"chunks": 0}])
def test_bad_settings_change_nothing(codec, key, settings):
    with pytest.raises(sf.InputError):
        sf.hidden.protect(codec, key, "Acme", MarkSettings(**settings))
    torch.testing.assert_close(codec.state_dict(), sf.hidden.load().state_dict(), atol=0, rtol=0)


def test_a_report_has_the_fields_that_all_reports_share(sealed, key):
    result = sf.hidden.verify(sealed[0], key)
    for name in ("verdict", "owned", "intact", "p_value", "log10_p", "message", "changes", "notes"):
        assert getattr(result, name) == getattr(result.model, name)
        assert result.to_dict()[name] == result.model.to_dict()[name]


def test_an_excluded_layer_keeps_its_bits_and_its_blocks_are_still_named(codec, key):
    name = "decoder.blocks.2.conv.weight"
    before = codec.get_parameter(name).detach().clone()
    sf.hidden.protect(codec, key, "Acme", exclude=name, seal=sf.SealSettings(chunks={"encoder.patterns": 3}))
    assert torch.equal(codec.get_parameter(name), before)
    flip_lowest_bit(codec, name, 10_000)
    flip_lowest_bit(codec, "encoder.patterns", 0)
    result = sf.hidden.verify(codec, key)
    assert [(block.number, block.tensor) for block in result.tampered] == [(12, name)]
    [outside] = (change for change in result.changes if change.tensor != name)
    assert outside.stop == pytest.approx(codec.encoder.patterns.numel() / 3, abs=2)


def test_a_payload_comes_back(codec, key):
    sf.hidden.protect(codec, key, "Acme", max_change=0.3, payload=b"hi")
    assert sf.read_payload(codec, key) == b"hi"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"exclude": "decoder"}, "W2's 2,048 bits lie in"),
        ({"exclude": "nothing"}, "no tensor"),
        ({"seal": sf.SealSettings(chunks={"decoder.linear.weight": 3})}, "which W3 cuts"),
        ({"output": "model"}, "in place"),
    ],
)
def test_options_that_do_not_fit_change_nothing(codec, key, options, cause):
    with pytest.raises(sf.InputError, match=cause):
        sf.hidden.protect(codec, key, "Acme", **options)
    torch.testing.assert_close(codec.state_dict(), sf.hidden.load().state_dict(), atol=0, rtol=0)


def test_a_model_on_disk_is_marked_into_a_copy(sealed, codec, key, tmp_path):
    (folder := tmp_path / "folder").mkdir()
    sf.hidden.save(codec, folder / "model.safetensors")
    with pytest.raises(sf.InputError, match="output="):
        sf.hidden.protect(folder, key, "Acme")
    sf.hidden.protect(folder, key, "Acme", output=tmp_path / "marked")
    torch.testing.assert_close(sf.hidden.load(tmp_path / "marked").state_dict(), sealed[0].state_dict(), atol=0, rtol=0)
    assert sf.hidden.verify(tmp_path / "marked", key, receipt=tmp_path / "marked.receipt").intact
    assert not sf.hidden.verify(folder, key).owned
    sf.hidden.save(codec, folder / "other.safetensors")
    with pytest.raises(sf.InputError, match="2 weight files"):
        sf.hidden.verify(folder, key)
