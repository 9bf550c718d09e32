"""Every link in the docs leads somewhere, and every page is listed and tested."""

import re
from pathlib import Path

import pytest
from doc_pages import PAGES, ROOT, blocks_with_languages, prose


def links(path):
    """Return the target and the anchor of each link to a file of this repository."""
    found = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(path))
    return [((path.parent / name).resolve() if name else path, anchor) for name, anchor in found]


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_somewhere(page):
    broken = [
        f"{target}#{anchor}"
        for target, anchor in links(PAGES[page])
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_the_index_lists_every_page():
    listed = {target for target, _ in links(PAGES["README"])}
    unlisted = {page for page, path in PAGES.items() if path.resolve() not in listed}
    assert unlisted == {"README", "../README"}


def test_the_pages_that_the_source_names_exist():
    folders = ("src", "search", "service", "trainers", "benchmarks", "examples")
    sources = [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
    named = {name for path in sources for name in re.findall(r"docs/[\w/]+\.md", path.read_text())}
    assert named and [name for name in named if not (ROOT / name).exists()] == []


def test_every_page_with_code_has_a_test():
    tests = "".join(path.read_text() for path in Path(__file__).parent.glob("test_*.py"))
    tried = set(re.findall(r'\bblocks\("([^"]+)"\)', tests))
    for page in PAGES.keys() - tried:
        languages = {language for language, _ in blocks_with_languages(page)}
        # A design page may hold diagrams, and shell commands, which test_commands.py checks.
        assert languages <= ({"", "text", "sh"} if page.startswith("design/") else set()), page
