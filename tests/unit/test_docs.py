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


def test_links_between_the_docs_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
