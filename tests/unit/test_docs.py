"""The docs agree with the code."""

import re
import typing

import pytest

from ftjobs.cli.punish import punish
from ftjobs.model.events import FaultKind
from ftjobs.model.faults import FAULTS
from tests import reference_pages
from tests.harness import ROOT


@pytest.mark.parametrize("path", reference_pages.pages(), ids=lambda path: path.name)
def test_a_reference_page_matches_the_code(path):
    assert path.read_text() == reference_pages.pages()[path], "run `make docs`"


def test_every_fault_is_described_and_documented():
    assert set(FAULTS) == set(typing.get_args(FaultKind))
    guide = (ROOT / "docs" / "faults.md").read_text()
    assert all(kind in punish.help and f"`{kind}`" in guide for kind in FAULTS)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).replace(" ", "-").lower() for heading in headings}


def test_links_between_the_docs_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("benchmarks/*.md")]:
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name}: {name}"
            assert not anchor or anchor in anchors(target), f"{page.name}: {name}#{anchor}"
