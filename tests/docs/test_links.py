from urllib.parse import unquote, urlsplit

import pytest
from docs.pages import PAGES, ROOT, anchors, links, title


@pytest.mark.parametrize("page", PAGES, ids=title)
def test_relative_links_and_anchors_resolve(page):
    broken = []
    for link in (link for link in map(urlsplit, links(page)) if not link.scheme):
        target = page.parent / unquote(link.path) if link.path else page
        if not target.exists() or (link.fragment and link.fragment not in anchors(target)):
            broken.append(link.geturl())
    assert not broken


def linked_from(page):
    return {(page.parent / urlsplit(link).path).resolve() for link in links(page)}


def test_the_readme_leads_to_the_index_and_the_index_to_every_page():
    index = ROOT / "docs/README.md"
    assert index in linked_from(ROOT / "README.md")
    listed = {index, *linked_from(index)}
    assert not [title(page) for page in PAGES if page.parent != ROOT and page not in listed]
