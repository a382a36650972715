from urllib.parse import unquote, urlsplit

import pytest
from docs.pages import PAGES, ROOT, anchors, links


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_resolve(page):
    broken = []
    for link in (link for link in map(urlsplit, links(page)) if not link.scheme):
        target = page.parent / unquote(link.path) if link.path else page
        if not target.exists() or (link.fragment and link.fragment not in anchors(target)):
            broken.append(link.geturl())
    assert not broken


def test_every_page_can_be_reached_from_the_readme():
    reached, waiting = set(), [ROOT / "README.md"]
    while waiting:
        if (page := waiting.pop()) in PAGES and page not in reached:
            reached.add(page)
            waiting += [(page.parent / urlsplit(link).path).resolve() for link in links(page)]
    assert not [page.name for page in PAGES if page.parent != ROOT and page not in reached]
