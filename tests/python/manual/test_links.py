"""The manual's links lead to files and headings that exist, and its contents page is complete."""

import re

import pytest
from daemons import ROOT
from manual_blocks import FENCED, PAGES

CONTENTS = "docs/README.md"


def prose_of(path):
    return FENCED.sub("", path.read_text(encoding="utf-8"))


def anchors_of(path):
    """The anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(path), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_of(page):
    """Yields the file and the anchor, which may be empty, of each link within the project."""
    path = ROOT / page
    for target in re.findall(r"\]\(([^)\s]+)\)", prose_of(path)):
        if "://" not in target:
            name, _, anchor = target.partition("#")
            yield (path.parent / name if name else path).resolve(), anchor


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    broken = [
        f"{path}#{anchor}"
        for path, anchor in links_of(page)
        if not path.exists() or (anchor and anchor not in anchors_of(path))
    ]
    assert not broken


def test_the_contents_list_every_page():
    listed = {path for path, _ in links_of(CONTENTS)}
    assert listed == {(ROOT / page).resolve() for page in PAGES if page != CONTENTS}
