"""Runs the manual's examples. docs/development/building.md has the rules. test_real_models.py runs the README's."""

import os
import re
import shlex
import subprocess
import sys
from functools import reduce
from pathlib import Path

import click
import pytest
from click.testing import CliRunner
from docs.context import prepare
from docs.pages import EXEMPT, PAGES, ROOT, blocks, title

import srdw_fast as sf
from srdw_fast.cli import main

START = ROOT / "docs/guide/start.md"  # its commands take a real model, and it shows what they print
# These pages' examples train a network, as a user would.
SLOW = {"srdw.md", "hidden-training.md"}


def runnable(page, language):
    return [block for block in blocks(page) if block.language == language and not block.exempt]


def pages_with(language, but=None):
    found = [page for page in PAGES if page.parent != ROOT and runnable(page, language) and page != but]
    cases = [pytest.param(page, id=title(page), marks=[pytest.mark.slow] * (page.name in SLOW)) for page in found]
    return pytest.mark.parametrize("page", cases)


@pytest.fixture
def names(page, key, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    return prepare(tmp_path, page, key)


@pages_with("python")
def test_python(page, names):
    for block in runnable(page, "python"):
        exec(compile("\n" * block.line + block.text, page, "exec"), names)


def run(line):
    """A plain `srdw-fast` command runs in this process, which has already paid for importing torch."""
    if line.startswith("srdw-fast ") and not re.search(r"[|&;<>]", line.partition("  #")[0]):
        words = subprocess.check_output(["bash", "-c", rf"printf '%s\0' {line}"], text=True).split("\0")[1:-1]
        result = CliRunner().invoke(main, words, catch_exceptions=False)
        return result.exit_code, result.output
    result = subprocess.run(["bash", "-eo", "pipefail", "-c", line], capture_output=True, text=True)
    return result.returncode, result.stdout + result.stderr


def printed_by(block):
    """Runs a block's commands, each of which must exit as its comment says."""
    outputs = []
    for line in (line for line in block.commands() if not EXEMPT.search(line)):
        code, output = run(line)
        stated = re.search(r"#.*\bexit (\d+)", line)
        assert code == (int(stated[1]) if stated else 0), f"{line}\n{output}"
        outputs.append(output)
    return "".join(outputs)


@pages_with("sh", but=START)
def test_shell(page, names):
    for block in runnable(page, "sh"):
        printed_by(block)


def test_the_first_guide_prints_what_it_shows(resnet50):
    varying = re.compile(r"Key id: \w+|date: [\d-]+|z = [\d.]+")
    for block in blocks(START):
        if block.language == "sh":
            output = printed_by(block)
        elif block.language == "text":
            assert varying.sub("", block.text) in varying.sub("", output)
    assert Path("original/model.safetensors").read_bytes() == (resnet50 / "model.safetensors").read_bytes()


def unknown_words(line):
    """The subcommands and options in a command line that do not exist."""
    command, context = main, click.Context(main)
    words = [word.strip("[]") for word in shlex.split(line, comments=True)]
    while isinstance(command, click.Group) and words and not words[0].startswith("-"):
        if not (command := command.get_command(context, name := words.pop(0))):
            return [name]
    known = {name for option in command.get_params(context) for name in (*option.opts, *option.secondary_opts)}
    return [word for word in words if re.match(r"--?[a-z]", word) and word.partition("=")[0] not in known]


@pytest.mark.parametrize("page", PAGES, ids=title)
def test_what_is_not_run_still_names_things_that_exist(page):
    for block in blocks(page):
        assert block.language, f"the block at line {block.line} must say python, sh or text"
        if block.language == "python":
            compile(block.text, page, "exec")
        for line in block.commands():
            if command := re.search(r"(?:^srdw-fast|-m srdw_fast) ([^|>]*)", line):
                assert not unknown_words(command[1]), line
    for name in re.findall(r"\bsf\.([\w.]*\w)", page.read_text("utf-8")):
        reduce(getattr, name.split("."), sf)


def test_a_stale_command_is_noticed():
    assert unknown_words("hidden embed IMAGE [--model M] --colour red  # --other") == ["--colour"]
    assert unknown_words("hidden remove IMAGE") == ["remove"]
