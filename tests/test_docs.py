"""The manual: its examples run, and its links lead somewhere."""

import functools
import re
import subprocess
import sys

import pytest

import eagerly as eg
from support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_the_examples_of_a_page_run_as_one_script(page, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(examples(page)))
    done = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True, timeout=55)
    assert done.returncode == 0, done.stderr


def test_links_lead_to_files_and_headings_and_the_readme_lists_every_page():
    linked_from_readme = set()
    for page in PAGES:
        prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = (page.parent / path).resolve() if path else page
            assert target.exists(), f"{page.name} links to {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            if page == PAGES[0]:
                linked_from_readme.add(target)
    assert set(PAGES[1:]) <= linked_from_readme


def test_the_pages_that_source_files_name_exist():
    sources = [ROOT / "Makefile", *(ROOT / "protos").rglob("*.proto")]
    for folder in ("client", "compat", "core", "server", "examples", "benchmarks"):
        sources += (ROOT / folder).rglob("*.py")
    named = {page for source in sources for page in re.findall(r"\bdocs/[\w-]+\.md", source.read_text())}
    assert named
    assert [page for page in named if not (ROOT / page).exists()] == []


def test_every_name_that_the_manual_shows_exists(ctx):
    """The manual is the promise to users, also where a name stands in prose or in an example that is not run."""
    shown = {name for page in PAGES for name in re.findall(r"\b(?:eg|ctx)(?:\.[A-Za-z]\w*)+", page.read_text())}
    assert len(shown) > 80
    missing = [name for name in sorted(shown) if not exists(name, {"eg": eg, "ctx": ctx})]
    assert missing == []


def exists(name, roots):
    root, *attributes = name.split(".")
    try:
        functools.reduce(getattr, attributes, roots[root])
    except AttributeError:
        return False
    return True
