import json
import shutil
from pathlib import Path

import click
import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import save_file

import srdw_fast as sf
from srdw_fast import owners
from srdw_fast.cli import main
from srdw_fast.cli.options import load_key
from srdw_fast.stored import key_file

ENCRYPTED = Path(__file__).parents[1] / "vectors/signed/encrypted.key"
PASSPHRASE = "open sesame"


@pytest.fixture(autouse=True)
def cheap(monkeypatch):
    monkeypatch.setattr(key_file, "COST", 10)
    monkeypatch.delenv("SRDW_FAST_PASSPHRASE", raising=False)


def test_the_frozen_encrypted_key_opens(key):
    assert sf.Key.load(ENCRYPTED, PASSPHRASE) == key


def test_a_passphrase(command, key, monkeypatch):
    assert "SRDW_FAST_PASSPHRASE" in command("keygen --from owner.key --encrypt -o safe.key", code=2).err
    assert not Path("safe.key").exists()
    monkeypatch.setenv("SRDW_FAST_PASSPHRASE", "Café")
    command("keygen --from owner.key --encrypt -o safe.key")
    assert bytes(range(32)).hex() not in Path("safe.key").read_text()
    assert sf.Key.load("safe.key") == key == sf.Key.from_text(Path("safe.key").read_text(), "Cafe\u0301")
    assert command("pubkey --key safe.key").out.encode() == key.public_pem() == Path("safe.key.pub").read_bytes()
    monkeypatch.setenv("SRDW_FAST_PASSPHRASE", PASSPHRASE)
    error = command("pubkey --key safe.key", code=2).err
    assert "passphrase of safe.key is wrong" in error and PASSPHRASE not in error
    with pytest.raises(sf.InputError, match="not empty"):
        key.save("empty.key", "")


def test_an_encrypted_key_is_neither_shipped_nor_replaced(command):
    Path("model").mkdir(), save_file({"w": torch.randn(128, 128)}, "model/model.safetensors")
    shutil.copy(ENCRYPTED, "model/settings.json")
    assert owners.owners_file(ENCRYPTED) == owners.SECRET_KEY
    CliRunner().invoke(main, "protect model --key owner.key --message Acme -o out")
    assert not Path("out/settings.json").exists()
    assert "never replaced" in command("sign owner.key.pub --key owner.key --force -o model/settings.json", code=2).err


def test_a_key_from_the_environment_or_the_standard_input(command, monkeypatch):
    save_file({"w": torch.randn(128, 128)}, "model")
    monkeypatch.setenv("OWNER", text := Path("owner.key").read_text())
    command("protect model --key env:OWNER --message Acme --product Tiny -o out")
    assert CliRunner().invoke(main, "verify out --key -", input=text).exit_code == 0
    assert "licensee: Acme\n  product: Tiny" in command("verify out --public-key owner.key.pub --licensee Acme").out
    assert "not 'Globex'" in command("verify out --public-key owner.key.pub --licensee Globex", code=1).out
    assert "--public-key" in command("verify out --key env:OWNER --licensee Globex", code=2).err
    assert command("sign model --key env:OWNER --licensee Acme --json").json["signature"] == "model.sig"
    assert "not set" in command("verify out --key env:ABSENT", code=2).err


def test_every_command_loads_its_key_in_the_same_way():
    def options(command):
        names = command.list_commands(context) if isinstance(command, click.Group) else ()
        return [*command.params, *(option for name in names for option in options(command.get_command(context, name)))]

    context = click.Context(main)
    assert {option.callback for option in options(main) if "--key" in option.opts} == {load_key}


@pytest.mark.parametrize("line", ["pubkey --key", "verify owner.key --json --public-key"])
def test_a_key_in_the_place_of_its_name_is_not_repeated(command, monkeypatch, line):
    text = Path("owner.key").read_text()
    secret = json.loads(text)["secret"]
    monkeypatch.setenv("OWNER", text[:-9])
    for given in (text, secret, f"env:{text}", f"env:{secret}", "env:OWNER"):
        result = command(line, given, code=2)
        assert secret[:32] not in result.out + result.err
    for call in (sf.Key.load, lambda given: sf.verify_signature("owner.key", given)):
        for given in (text, text.encode()):
            with pytest.raises(sf.InputError) as error:
                call(given)
            assert secret[:32] not in str(error.value)
