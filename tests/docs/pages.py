"""The manual's pages, cut into code blocks, links and anchors."""

import re
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
EXEMPT = re.compile(r"#\s*(needs|takes) ", re.IGNORECASE)


@dataclass(frozen=True)
class Block:
    language: str
    line: int  # of its fence
    text: str

    @property
    def exempt(self):
        return bool(EXEMPT.match(self.text))

    def commands(self):
        return [line for line in self.text.replace("\\\n", " ").splitlines() if line.partition("#")[0].strip()]


def title(page):
    return page.relative_to(ROOT).as_posix()


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def blocks(page):
    return [Block(token.info, token.map[0] + 1, token.content) for token in tokens(page) if token.type == "fence"]


def links(page):
    inline = (child for token in tokens(page) for child in token.children or ())
    return [target for child in inline if (target := child.attrGet("href") or child.attrGet("src"))]


def anchors(page):
    """As GitHub derives them from the headings."""
    found = tokens(page)
    titles = (found[at + 1].content for at, token in enumerate(found) if token.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}
