"""The manual can't go stale unnoticed: generated pages, links and configuration examples."""

import re
import runpy
import tomllib
from pathlib import Path

import pytest

from posteval.core.config import Config

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return FENCED.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def linked(page):
    for target in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        if "://" not in target:
            file, _, anchor = target.partition("#")
            yield (page.parent / file).resolve() if file else page, anchor


def test_the_generated_pages_are_current():
    for name, text in runpy.run_path(str(ROOT / "docs/reference.py"))["pages"]().items():
        assert (ROOT / "docs" / name).read_text(encoding="utf-8") == text, "run `make docs`"


@every_page
def test_every_link_leads_somewhere(page):
    broken = [
        f"{file.name}#{anchor}"
        for file, anchor in linked(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_links_to_every_page():
    assert set(PAGES[1:]) - {file for file, _ in linked(PAGES[0])} == set()


def test_the_configuration_examples_use_only_real_keys():
    examples = [
        text for page in PAGES for language, text in FENCED.findall(page.read_text("utf-8")) if language == "toml"
    ]
    assert examples
    for text in examples:
        try:
            Config.model_validate(tomllib.loads(text))
        except ValueError as error:  # an example may leave out what the rest of the file would say
            assert "unknown key" not in str(error) and not isinstance(error, tomllib.TOMLDecodeError), text
