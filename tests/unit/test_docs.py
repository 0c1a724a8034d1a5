"""The manual's generated tables are current, and its links lead somewhere."""

import re

import pytest

from tools import docs
from tools.workspace import ROOT


@pytest.mark.parametrize("name", ["api.md", "gguf.md", "settings.md", "telemetry.md"])
def test_the_generated_tables_are_current(name):
    page = ROOT / "docs" / name
    assert "<!-- make docs:" in page.read_text()
    assert page.read_text() == docs.regenerated(page), "run `make docs`"


def test_each_link_in_the_manual_leads_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.md")):
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in slugs, page.name
