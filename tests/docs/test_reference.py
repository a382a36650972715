import inspect
import re
import runpy
from dataclasses import dataclass, field
from types import SimpleNamespace

import click
import pytest
from docs.pages import ROOT

import srdw_fast as sf
from srdw_fast.cli import main

generate = SimpleNamespace(**runpy.run_path(ROOT / "docs" / "generate.py"))


def text(name):
    return (ROOT / "docs/reference" / name).read_text("utf-8")


def test_the_generated_pages_are_current():
    pages = generate.pages()
    assert not [name for name in pages if text(name) != pages[name]], "run python docs/generate.py"


def test_every_public_field_is_explained():
    assert not generate.unexplained(text("api.md"))


@dataclass(frozen=True)
class Sample:
    beside: int  # uint8 values
    under: int = field(default=3, repr=False)
    """How many."""
    bare: int | None = None

    @property
    def silent(self) -> int:
        return self.under


def test_a_field_without_an_explanation_is_noticed():
    page = "\n\n".join(["", "### Sample", *generate.describe("Sample", Sample, sf)])
    assert "| `beside: int` | uint8 values. |\n| `under: int = 3` | How many. |" in page
    assert generate.unexplained(page) == ["Sample.bare", "Sample.silent"]


def test_every_public_name_is_in_the_reference():
    described = set(re.findall(r"(?:^#+ sf[\w.]*\.|`)(\w+)(?:$|`)", text("api.md"), re.MULTILINE))
    modules = filter(inspect.ismodule, (getattr(sf, name) for name in sf.__all__))
    assert not {name for module in (sf, *modules) for name in module.__all__} - described


def test_every_command_and_option_is_in_the_reference():
    sections = dict(section.split("\n", 1) for section in text("commands.md").split("\n## "))
    waiting, context = [("", main)], click.Context(main)
    while waiting:
        title, command = waiting.pop()
        if isinstance(command, click.Group):
            names = command.list_commands(context)
            waiting += [(f"{title} {name}".strip(), command.get_command(context, name)) for name in names]
        else:
            options = (option for option in command.params if isinstance(option, click.Option))
            assert all(option.opts[-1] in sections[title] for option in options), title


@pytest.mark.parametrize(
    ("paper", "counts"),
    [("SRDW", {"Eq": 20, "Algorithm": 1, "Table": 6, "Fig": 12}), ("Multipurpose", {"Eq": 12, "Table": 3, "Fig": 8})],
)
def test_the_map_covers_both_papers(paper, counts):
    (section,) = (part for part in text("papers.md").split("\n## ") if part.startswith(paper))
    cited = re.findall(r"(Eq|Algorithm|Table|Fig)s?\.? (\d+)(?:-(\d+))?", " ".join(re.findall(r"\n\|([^|]*)", section)))
    mapped = {(kind, number) for kind, first, last in cited for number in range(int(first), int(last or first) + 1)}
    assert mapped == {(kind, number + 1) for kind, count in counts.items() for number in range(count)}
