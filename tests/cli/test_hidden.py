import json
import os
import re
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from PIL import Image

import srdw_fast as sf
from srdw_fast.cli import main
from srdw_fast.hidden.images import save_image
from srdw_fast.hidden.training.synthetic import generate_image

BITS = "011010011001011010010110011010"


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("album/trip").mkdir(parents=True)
    generate_image(10**6).save("photo.jpg")
    generate_image(10**6 + 1).save("album/a.png")
    generate_image(10**6 + 2, 160).convert("L").save("album/trip/b.JPG")
    generate_image(10**6 + 3).convert("RGBA").save("alpha.png")
    sf.Key(bytes(32)).save("owner.key")


def hidden(line, code=0):
    result = CliRunner().invoke(main, ["hidden", *line.split()])
    assert result.exit_code == code, result.output
    return json.loads(result.stdout) if "--json" in line else result.output


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp", "tiff", "bmp", "gif", "jfif", "avif", "ppm"])
def test_bits_come_back_from_each_format(suffix):
    hidden(f"embed photo.jpg --message {BITS} -o out.{suffix}")
    assert hidden(f"extract out.{suffix} --json")["bits"] == BITS
    assert hidden(f"extract out.{suffix}") == f"{BITS}\n"


def test_embed_needs_only_an_image_and_extract_can_say_no():
    number = hidden("embed photo.jpg --json")["number"]
    assert hidden("extract photo.marked.jpg --number") == f"{number}\n"
    assert hidden("extract photo.jpg --number", 3) == "no watermark\n"


def test_a_folder_is_marked_past_a_bad_file():
    Path("album/broken.png").write_text("not an image")
    Path("album/notes.txt").write_text("left alone")
    assert "broken.png is not an image" in hidden("embed album --number 7", 2)
    partly = hidden("embed album --number 7 --force --json", 2)
    assert (len(partly["written"]), len(partly["errors"])) == (2, 1)
    assert "not an image" in hidden("extract album/broken.png --json", 2)["error"]
    found = hidden("extract album.marked --number --json")["images"]
    assert {entry["path"]: entry["number"] for entry in found} == {
        "album.marked/a.png": 7,
        "album.marked/trip/b.JPG": 7,
    }


def test_no_image_of_a_folder_is_passed_over():
    photo = Image.open("photo.jpg")
    for name in ("c.avif", "d.gif", "e.jfif", "f.tga"):
        photo.save(f"album/{name}")
    photo.save("album/download", "JPEG")
    photo.save("album/film.gif", save_all=True, append_images=[photo.rotate(90)])
    for name in ("phone.HEIC", "camera.nef", "notes.txt", ".hidden.png"):
        Path("album", name).write_text("BMW")
    done = hidden("embed album --number 7 --json", 2)
    assert {Path(path).name for path in done["written"]} == {"a.png", "b.JPG", "c.avif", "d.gif", "e.jfif"}
    assert not done["misread"]
    named = {Path(error.split()[0]).name for error in done["errors"]}
    assert named == {"f.tga", "download", "film.gif", "phone.HEIC", "camera.nef"}
    found = hidden("extract album --json", 2)
    assert (len(found["images"]), len(found["errors"])) == (6, 4)


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_an_interrupted_run_has_shown_its_number_and_goes_on(monkeypatch, flags):
    def save_one(image, path, overwrite):
        if path.name != "a.png":
            raise KeyboardInterrupt
        save_image(image, path)

    with monkeypatch.context() as patch:
        patch.setattr("srdw_fast.hidden.folders.save_image", save_one)
        stopped = CliRunner().invoke(main, ["hidden", "embed", "album", *flags])
    number, before = int(re.search(r"--number (\d+)", stopped.stderr)[1]), files()
    assert f"holds the number {number}" in hidden(f"embed album --number {number ^ 1}", 2)
    assert files() == before
    done = hidden(f"embed album --number {number} --json")
    assert (len(done["written"]), done["resumed"]) == (2, [str(Path("album.marked/a.png").resolve())])
    assert [entry["number"] for entry in hidden("extract album.marked --json")["images"]] == [number] * 2

    generate_image(10**6 + 5).save("album/a.png")
    os.utime("album/a.png", (0, 0))
    assert "a.png already exists" in hidden(f"embed album --number {number}", 2)


def test_metadata_that_a_format_cannot_hold_is_named():
    Image.open("photo.jpg").save("noted.jpg", comment="mine")
    assert "dropped from out.bmp: comment" in hidden("embed noted.jpg -o out.bmp")
    assert hidden("embed noted.jpg -o out.png --json")["dropped"] == {}


def test_a_mark_that_does_not_read_back_is_reported():
    Image.effect_noise((16, 16), 90).save("tiny.png")
    assert hidden(f"embed tiny.png --message {BITS} --psnr 55 -o out.png --json", 1)["misread"] == ["out.png"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("embed photo.jpg -o alpha.png", "already exists"),
        ("embed photo.jpg -o photo.jpg --force", "is the input"),
        ("embed album -o album/out", "must lie outside"),
        ("embed album -o photo.jpg", "not a folder"),
        ("embed alpha.png --number 1 -o out.jpg", "transparency"),
        ("embed photo.jpg --number 1 -o out.xyz", "must end in"),
        ("embed photo.jpg --message 0101", "exactly 30 bits"),
        ("embed photo.jpg --number 65536", "0 to 65535"),
        ("embed nothing.jpg", "No such file"),
        ("extract owner.key", "not an image"),
        ("extract photo.jpg --model photo.jpg", "is neither"),
        ("extract photo.jpg --device tpu", "cpu, cuda"),
        ("train album -o owner.key --force", "key"),
        ("train photo.jpg -o model", "not a folder"),
        ("protect --key owner.key --message A -o owner.key --force", "key"),
    ],
)
def test_bad_input_gives_one_line_and_changes_nothing(line, cause):
    before = files()
    output = hidden(line, 2)
    assert cause in output and output.count("\n") == 1
    assert files() == before


def test_train_writes_a_model_that_the_other_commands_take():
    assert "step 2" in hidden("train album -o model --steps 2 --batch 8 --bits 12 --float32")
    assert not Path("model.checkpoint").exists()
    assert len(hidden("extract photo.jpg --model model --json")["bits"]) == 12
    assert hidden("evaluate album --json")["accuracy"]["clean"] == 100


def test_protect_pair_tamper_and_verify():
    validation = hidden("protect --key owner.key --message Acme -o model --json")["validation"]
    hidden(f"embed photo.jpg --model model --number 17 --validation {validation} -o out.jpg")
    assert "number 17. This image and this model belong together" in hidden(
        "verify out.jpg --model model --key owner.key"
    )
    assert not hidden("verify photo.jpg --model model --key owner.key --json", 3)["belong_together"]

    codec = sf.hidden.load("model")
    codec.decoder.blocks[1].conv.weight.detach()[0, 0, 0, 0] += 0.01
    sf.hidden.save(codec, "changed")
    assert "of the decoder's 42: 6\n" in hidden("verify --model changed --key owner.key", 1)
    sf.Key.generate().save("other.key")
    assert "No mark under this key" in hidden("verify --model model --key other.key", 3)


def test_protect_takes_the_options_of_every_command_that_marks():
    hidden("protect --key owner.key --message Acme -o model --exclude encoder --seal 4096 --max-change 0.02")
    torch.testing.assert_close(
        sf.hidden.load("model").encoder.state_dict(), sf.hidden.load().encoder.state_dict(), atol=0, rtol=0
    )
    found = hidden("verify --model model --key owner.key --json")
    assert found == json.loads(json.dumps(sf.hidden.verify("model", sf.Key(bytes(32))).to_dict()))
    assert (found["verdict"], found["message"], found["model"]["intact"]) == ("intact", "Acme", True)


def test_a_key_alone_chooses_the_keyed_mark():
    sf.Key(bytes([1] * 32)).save("other.key")
    number = hidden("embed album --key owner.key --json")["number"]
    assert len(hidden(f"embed album --key owner.key --number {number} --json")["resumed"]) == 2
    Image.open("album.marked/a.png").transpose(Image.Transpose.ROTATE_90).save("turned.png")
    found = hidden("extract turned.png --key owner.key --json")
    assert (found["number"], round(found["angle"])) == (number, 90)
    assert hidden("extract album.marked/a.png --key owner.key") == f"{number}\n"
    assert hidden("extract album.marked/a.png --key other.key", 3) == "no watermark\n"
    sf.hidden.save(sf.hidden.load(), "unkeyed.safetensors")
    assert "not a keyed model" in hidden("embed photo.jpg --key owner.key --model unkeyed.safetensors", 2)


def test_the_keyed_model_is_protected_and_paired():
    validation = hidden("protect --keyed --key owner.key --message Acme -o acme.safetensors --json")["validation"]
    assert "--key" in hidden("embed photo.jpg --model acme.safetensors", 2)
    hidden(f"embed photo.jpg --model acme.safetensors --key owner.key --number 70000 --validation {validation}")
    assert hidden("verify photo.marked.jpg --model acme.safetensors --key owner.key --json")["number"] == 70000
