import hashlib
import json
import pathlib

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import srdw_fast as sf
from srdw_fast.hidden.codec.storage import SHIPPED, model_file


def port_block(inputs, outputs):
    block = nn.ModuleDict(
        {"layers": nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU())}
    )
    block.layers[1].running_mean.normal_(0, 0.1)
    block.layers[1].running_var.uniform_(0.1, 0.3)
    return block


@pytest.fixture
def port():
    """Modules with the port's names, for a 12-bit message."""
    encoder = {
        "conv_layers": nn.ModuleList(port_block(width, 64) for width in (3, 64, 64, 64)),
        "after_concat_layer": port_block(12 + 64 + 3, 64),
        "final_layer": nn.Conv2d(64, 3, 1),
    }
    layers = [port_block(3, 64), *(port_block(64, 64) for _ in range(6)), port_block(64, 12)]
    decoder = {"layers": nn.ModuleList(layers), "linear": nn.Linear(12, 12)}
    return nn.ModuleDict({"encoder": nn.ModuleDict(encoder), "decoder": nn.ModuleDict(decoder)}).eval()


@pytest.mark.parametrize(
    "training",
    [{}, {"discrim-model": nn.Linear(64, 64).state_dict(), "enc-dec-optim": {"state": {}, "param_groups": []}}],
)
def test_the_ports_checkpoint_computes_what_the_port_does(port, tmp_path, training):
    torch.save({"enc-dec-model": port.state_dict(), "epoch": 3} | training, tmp_path / "port.pyt")
    codec = sf.hidden.load(tmp_path / "port.pyt")
    image, message = torch.rand(1, 3, 20, 20) * 2 - 1, torch.randint(2, (1, 12)).float()

    def through(blocks):
        return nn.Sequential(*(block.layers for block in blocks))(image)

    joined = torch.cat([message[..., None, None].expand(1, 12, 20, 20), through(port.encoder.conv_layers), image], 1)
    marked = port.encoder.final_layer(port.encoder.after_concat_layer.layers(joined))
    torch.testing.assert_close(codec.encoder(image, message, torch.tensor([False])), marked)
    torch.testing.assert_close(
        codec.decoder(image) + 0.5, port.decoder.linear(through(port.decoder.layers).mean((2, 3)))
    )


def test_a_port_checkpoint_with_a_missing_tensor_names_it(port, tmp_path):
    state = port.state_dict()
    del state["decoder.layers.3.layers.1.bias"]
    torch.save({"enc-dec-model": state}, tmp_path / "port.pyt")
    with pytest.raises(sf.InputError, match=r"decoder\.layers\.3\.layers\.1\.bias"):
        sf.hidden.load(tmp_path / "port.pyt")


def test_pickled_objects_are_refused(tmp_path):
    torch.save({"enc-dec-model": pathlib.PurePosixPath("x")}, tmp_path / "object.pyt")
    with pytest.raises(sf.InputError, match="not a HiDDeN model"):
        sf.hidden.load(tmp_path / "object.pyt")


def test_round_trip_and_no_overwriting(paper_codec, tmp_path):
    sf.hidden.save(paper_codec, tmp_path / "model")
    loaded = sf.hidden.load(tmp_path / "model")
    assert loaded.architecture == paper_codec.architecture and not loaded.training
    torch.testing.assert_close(loaded.state_dict(), paper_codec.state_dict(), atol=0, rtol=0)
    with pytest.raises(sf.InputError, match="exists"):
        sf.hidden.save(loaded, tmp_path / "model")


@pytest.mark.parametrize(("keyed", "frozen"), [(False, "84df3aaee373df7c"), (True, "ab278b31d799620f")])
def test_the_shipped_files_are_small_and_frozen_and_are_what_save_writes(keyed, frozen, tmp_path):
    """They are the vectors of the format's two versions."""
    sf.hidden.save(sf.hidden.load(keyed=keyed), tmp_path / "model")
    shipped = model_file(None, keyed).read_bytes()
    assert (tmp_path / "model").read_bytes() == shipped
    assert len(shipped) < 3_000_000 and hashlib.sha256(shipped).hexdigest()[:16] == frozen


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"version": 3}, "version 3"),
        ({"version": 2, "bits": 64, "keyed": True}, "should be"),
        ({"version": 1, "bits": 10**9}, "damaged"),
        ({"version": 1, "bits": 31}, "should be"),
        ([], "damaged"),
    ],
)
def test_wrong_settings_are_refused(tmp_path, settings, cause):
    tensors = safetensors.torch.load_file(SHIPPED)
    safetensors.torch.save_file(tensors, tmp_path / "model", {"srdw_fast.hidden": json.dumps(settings)})
    with pytest.raises(sf.InputError, match=cause):
        sf.hidden.load(tmp_path / "model")


@given(st.integers(0, 5000), st.binary(max_size=8))
def test_a_cut_or_garbled_file_is_refused(tmp_path, length, junk):
    (tmp_path / "model").write_bytes(SHIPPED.read_bytes()[:length] + junk)
    with pytest.raises(sf.InputError):
        sf.hidden.load(tmp_path / "model")
