"""The job page's gates and bounds, in Chromium."""

import pytest
from playwright.sync_api import expect

from onnxkiln_workers.contract.report import FileEntry
from tests.lowered import lowered
from tests.service.dashboard.phone import unreadable_cells
from tests.service.dashboard.staged import a_report

pytestmark = pytest.mark.wide


@pytest.mark.parametrize(
    ("strict", "status", "badge"),
    [(False, "Undecided gate", "Undecided"), (True, "Missed a gate", "Failed as undecided")],
)
def test_an_undecided_gate_is_not_shown_as_passed(page, stage, strict, status, badge):
    job = stage.succeeded(f"noisy/{strict}", gates={"min_speedup": 1.52, "fail_undecided": strict})
    page.goto(f"{stage.url}/ui/jobs/{job}")
    expect(page.locator("#status")).to_have_text(status)
    expect(page.locator("#gates .badge")).to_have_text([badge])
    assert unreadable_cells(page, "#gates") == []


def test_a_size_gate_agrees_with_the_figures_above_it(page, stage):
    report = lowered(a_report(size=90_300_000))
    report.files = [FileEntry(path="all", size_bytes=91_012_345, sha256="0")]
    job = stage.succeeded("large/model", report, gates={"max_size_bytes": 91_000_000})
    page.goto(f"{stage.url}/ui/jobs/{job}")
    expect(page.locator("#gates td.num")).to_have_text(["91.0 MB", "91.01 MB"])
    expect(page.locator("#gates")).to_contain_text("The graphs are 90.3 MB of that")
    expect(page.locator("#outcome")).to_contain_text("all files 91.0 MB")
    assert unreadable_cells(page, "#gates, #accuracy") == []
