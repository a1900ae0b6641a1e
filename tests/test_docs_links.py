"""The manual's relative links lead to files and headings that exist, and the README leads to every page."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/**/*.md")])


def prose(page):
    return re.sub(r"(?ms)^```.*?^```$", "", page.read_text())


def links(page):
    """Each as its file and its anchor."""
    found = re.findall(r"\]\(([^)#\s]*)#?([^)\s]*)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    return [((page.parent / to).resolve() if to else page, anchor) for to, anchor in found if "://" not in to]


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    assert [(to, x) for to, x in links(page) if not to.exists() or (x and x not in anchors(to))] == []


def test_every_page_can_be_reached_from_the_readme():
    reached, unread = set(), [(ROOT / "README.md").resolve()]
    while unread:
        if (page := unread.pop()) not in reached and page.suffix == ".md":
            reached.add(page)
            unread += [to for to, _ in links(page) if to.exists()]
    assert {page.resolve() for page in ROOT.glob("docs/*.md")} - reached == set()
