import re
import shlex
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from click.testing import CliRunner

ROOT = Path(__file__).parents[2]


@pytest.fixture
def figures(monkeypatch):
    monkeypatch.setattr(sys, "path", [str(ROOT), *sys.path])
    from bench import figures

    return figures


def section(command, text="old\n"):
    return f"<!-- figures: {command} -->\n{text}<!-- /figures -->\n"


def test_a_page_gets_the_output_of_its_commands_at_a_clean_commit(figures, tmp_path, monkeypatch):
    works, fails = "python -c 'print(6 * 7)'", "python -c 'raise SystemExit(3)'"
    (page := tmp_path / "page.md").write_text(before := f"A\n{section(works)}B\n{section(fails)}")

    def run(commit, only):
        monkeypatch.setattr(figures, "describe_commit", lambda: commit)
        return CliRunner().invoke(figures.main, [only, "--pages", str(tmp_path)])

    assert "commit your changes" in run("abc-dirty", "print").output
    assert "failed with exit 3" in run("abc", "Exit").output
    assert "no page" in run("abc", "nothing").output
    assert page.read_text() == before
    assert run("abc", "print").exit_code == 0
    source = f"From `{works}` at commit abc, on {figures.describe_hardware('cpu')}."
    assert page.read_text() == f"A\n{section(works, f'42{2 * chr(10)}{source}{chr(10)}')}B\n{section(fails)}"


def test_each_section_of_the_results_is_filled_by_a_module_that_exists(figures):
    commands = [command for page in figures.PAGES.glob("*.md") for command in figures.commands_in(page)]
    assert commands and all(find_spec(shlex.split(command)[2]) for command in commands)
    empty = re.compile(r"-->\s*<!-- /figures")
    assert not [page.name for page in figures.PAGES.glob("*.md") if empty.search(page.read_text("utf-8"))]
