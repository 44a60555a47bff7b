"""The manual's links lead somewhere."""

import re

import pytest

from manual import PAGES


@pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        text = target.read_text(encoding="utf-8") if anchor else ""
        headings = [
            re.sub(r"[^\w\- ]", "", h.lower()).replace(" ", "-") for h in re.findall("^#+ (.*)", text, re.M)
        ]
        assert not anchor or anchor in headings, (file, anchor)
