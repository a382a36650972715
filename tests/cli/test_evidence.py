import base64
import html.parser
import json
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from samples import cloned, flip, network, with_matrices

import srdw_fast as sf
from srdw_fast.srdw import InputFormat
from srdw_fast.srdw.samples.key_samples import KeySamples
from srdw_fast.stored.key_samples import ATTACHMENT

SCRIPT = '<script>document.title="ran"</script><img src=x onerror="document.title=\'ran\'">'


@pytest.fixture(autouse=True)
def original(command):
    save_file(tensors := network(), "model.safetensors")
    return tensors


def test_a_commitment_binds_the_key_the_weights_and_the_key_samples(command, key, original):
    line = command("commit model.safetensors --key owner.key").out
    Path("post.txt").write_text(f"Published today:\r\n{line.upper()}Thanks.")
    torch.save({f"new.{name}": tensor for name, tensor in reversed(original.items())}, "same.pt")
    command("commit same.pt --key owner.key --check post.txt")
    command("keygen -o other.key")
    command("commit model.safetensors --key other.key --check post.txt", code=1)
    first, second = (sf.protect(cloned(original), key, "A", attachments={"samples": data}) for data in (b"1", b"2"))
    assert sf.check_commitment(with_samples := sf.commit(original, key, first), original, key, first)
    assert not sf.check_commitment(with_samples, original, key, second)
    flip(original["head.bias"], 0)
    assert not sf.check_commitment(line, original, key)
    assert "no commitment" in command("commit model.safetensors --key owner.key --check owner.key.pub", code=2).err


@given(st.text(max_size=20), st.text("0123456789abcdef ", min_size=60, max_size=66))
def test_no_other_text_passes_as_a_commitment(key, before, digest):
    try:
        assert not sf.check_commitment(f"{before} srdw-fast commitment 1 {digest}", {"w": torch.ones(2)}, key)
    except sf.InputError as error:
        assert "no commitment" in str(error)


def test_the_owner_wins_against_a_thief_who_marked_the_copy_too(command):
    command("keygen -o thief.key")
    command("protect model.safetensors --key owner.key --message Acme -o stolen")
    command("protect stolen --key thief.key --message Mine -o disputed")
    owner, thief = "owner.key model.safetensors", "thief.key stolen"
    assert command(f"dispute disputed --first {owner} --second {thief} --json").json["owner"] == "first"
    assert command(f"dispute disputed --first {thief} --second {owner} --json").json["owner"] == "second"
    save_file(network(), "unrelated")
    assert command(f"dispute disputed --first thief.key unrelated --second {owner} --json").json["owner"] == "second"
    command(f"dispute unrelated --first {owner} --second {thief}", code=4)


def test_a_forged_original_does_not_win(key, original):
    """The thief subtracts a mark, so that the owner's true original seems to bear it when read against the forgery."""
    thief = sf.Key(bytes(32))
    sf.protect(stolen := cloned(original), key, "Acme")
    sf.protect(marked := cloned(stolen), thief, "Mine")
    forged = {name: 2 * stolen[name] - marked[name] for name in stolen}
    assert sf.verify(original, thief, original=forged).owned
    assert sf.settle(stolen, sf.Claim(thief, forged), sf.Claim(key, original)).owner == "second"


def test_an_original_forged_from_the_signs_alone_does_not_win(key, original):
    thief = sf.Key(bytes(32))
    sf.protect(stolen := cloned(original), key, "Acme")
    shell = with_matrices(stolen, lambda t: t.sign() * torch.randn_like(t).abs() * t.std())
    pilot, forged = cloned(shell), cloned(shell)
    sf.protect(pilot, thief, "Mine")
    for name in ("body.0.weight", "body.2.weight", "body.10.weight"):
        forged[name] -= 4 * (pilot[name] - shell[name])
    assert sf.verify(original, thief, original=forged).owned
    assert sf.settle(stolen, sf.Claim(thief, forged), sf.Claim(key, original)).owner == "second"


def test_the_owner_wins_when_the_thief_has_transposed_everything(key, original):
    sf.protect(stolen := cloned(original), key, "Acme")
    stolen, thief = with_matrices(stolen, lambda t: t.flatten(1).t().bfloat16().contiguous()), sf.Key(bytes(32))
    sf.protect(disputed := cloned(stolen), thief, "Mine")
    assert sf.settle(disputed, sf.Claim(thief, stolen), sf.Claim(key, original)).owner == "second"


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def page(command, key):
    (row, _) = sf.issue("model.safetensors", key, [SCRIPT, "Innocent Ltd"], "out").written
    leak = cloned(load_file(f"out/{row.copy}"))
    leak["body.2.weight"][512:528] = 0
    save_file(leak | {f"{SCRIPT}\u202e{{{{7*7}}}}": torch.ones(2)}, "<b>leak")
    command("report <b>leak --key owner.key --ledger out/ledger.csv -o page.html")
    return Path("page.html")


def check_page(source):
    parsed = Page(source)
    assert not {"script", "img", "b", "link", "iframe"} & {tag for tag, _ in parsed.tags}
    assert "Ownership report: <b>leak" in parsed.text and "has been changed since" in parsed.text
    assert parsed.text.count(SCRIPT) == 3 and "\\u202e{{7*7}}" in parsed.text and "Innocent" not in parsed.text
    assert ("rect", {"class": "modified", "x": "200", "width": "7", "height": "1"}) in parsed.tags


def test_the_page_keeps_names_as_text_and_holds_no_secret(command, page):
    check_page(page.read_text())
    assert json.loads(Path("owner.key").read_text())["secret"] not in page.read_text()
    assert "already exists" in command("report <b>leak --key owner.key -o page.html", code=2).err
    assert "is the input" in command("report <b>leak --key owner.key -o <b>leak --force", code=2).err
    command("report model.safetensors --key owner.key -o page.html --force")
    assert "was not found" in page.read_text()


def test_key_samples_appear_only_if_asked(command, key):
    samples = KeySamples(torch.randint(256, (3, 1, 8, 8), dtype=torch.uint8), InputFormat(1, 8, 8, (0.0,), (1.0,)), 10)
    sf.protect_checkpoint("model.safetensors", key, "Acme", "marked", attachments={ATTACHMENT: samples.to_bytes()})
    for option, expected in (("--receipt", []), ("--key-samples", samples.as_png())):
        command(f"report marked --key owner.key {option} marked.receipt -o page.html --force")
        sources = [attributes["src"] for tag, attributes in Page(Path("page.html").read_text()).tags if tag == "img"]
        assert [base64.b64decode(source.partition(",")[2]) for source in sources] == expected


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_the_page_in_a_browser(page, tmp_path):
    flags = ["--headless", "--no-sandbox", "--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    browser = ["chromium", *flags, f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom", page.resolve().as_uri()]
    check_page(subprocess.run(browser, capture_output=True, text=True, check=True, timeout=120).stdout)
