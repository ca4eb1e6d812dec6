"""Every example and every code block in the docs runs, and the docs list exactly the public names."""

import os
import re
from functools import partial

import pytest

import hybrid
from tests.conftest import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.fixture
def run_python(run_python):
    """With the session's cache, so that the runtime's own native code and the stock operators are compiled once."""
    return partial(run_python, HYBRID_CACHE_DIR=os.environ["HYBRID_CACHE_DIR"])


def skip_without_extras(code):
    for extra in re.findall(r"^ *(?:import|from) (torch|jax|dask)\b", code, re.M):
        pytest.importorskip(extra)


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda page: page.name)
def test_code_blocks(run_python, page):
    skip_without_extras(code_of(page))
    assert run_python(code_of(page) + "\nprint('ran')").endswith("ran")


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda script: script.name)
def test_example(run_python, script):
    """Each checks its own results, and ends by saying so."""
    skip_without_extras(script.read_text())
    assert run_python(script.read_text(), NUMBA_ENABLE_CUDASIM=str(int(script.stem == "gpu"))).endswith("agree.")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", re.sub(r"```.*?```", "", page.read_text(), flags=re.S))
    for file, anchor in links:
        target = page.parent / (file or page.name)
        assert target.exists() and (not anchor or anchor in anchors_of(target)), f"{file}#{anchor}"


def test_every_public_name_exists_and_is_documented():
    text = (ROOT / "docs" / "api.md").read_text() + (ROOT / "docs" / "language.md").read_text()
    words = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", text))))
    assert [name for name in hybrid.__all__ if getattr(hybrid, name) is None or name not in words] == []
