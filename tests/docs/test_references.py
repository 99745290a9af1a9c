"""Links, test names, module paths and function names in the documentation exist."""

import re

import pytest

from support.paths import REPOSITORY_DIRECTORY, TEST_DIRECTORY

PAGES = [
    page
    for pattern in ("*.md", "docs/*.md", "spec/*.md")
    for page in sorted(REPOSITORY_DIRECTORY.glob(pattern))
]
SOURCE_PATHS = [
    path
    for directory in ("node", "relay", "tools")
    for path in (REPOSITORY_DIRECTORY / directory).rglob("*.py")
]
ARCHITECTURE = (REPOSITORY_DIRECTORY / "docs" / "architecture.md").read_text()


def list_anchors(page):
    titles = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: f"{page.parent.name}/{page.name}")
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target_path = page.parent / target if target else page
        assert target_path.exists(), target
        if anchor:
            assert anchor in list_anchors(target_path), f"{target}#{anchor}"


def test_cited_tests_exist():
    existing_names = set()
    for path in TEST_DIRECTORY.rglob("test_*.py"):
        existing_names.add(path.name)
        existing_names.update(re.findall(r"def (test_\w+)", path.read_text()))
    cited_names = set()
    for page in PAGES:
        cited_names.update(re.findall(r"`(test_\w+(?:\.py)?)`", page.read_text()))
    assert cited_names - existing_names == set()


def test_architecture_cites_existing_modules():
    for name in re.findall(r"`([\w/]+\.py)`", ARCHITECTURE):
        assert any(path.as_posix().endswith(f"/{name}") for path in SOURCE_PATHS), name


def test_architecture_cites_existing_functions():
    source = "".join(path.read_text() for path in SOURCE_PATHS)
    for name in re.findall(r"`(?:\w+\.)?(\w+)\(\)`", ARCHITECTURE):
        assert re.search(rf"def {name}\b", source), name
