import json
import re

import pytest
from playwright.sync_api import expect

from resihp.demo.simulation import BURST_STEPS, SLOW_RANK, SLOW_STEPS
from tests.support.server import Process, Server, wait_for

PATIENCE_MS = 400_000  # the demo runs in real time, and slower on a busy machine


@pytest.fixture
def sign_in_address(tmp_path):
    demo = Process(tmp_path, Server(tmp_path).environment, "demo", "--port", 0).start()
    try:
        yield next(line.strip() for line in demo.process.stdout if "/sign-in/" in line)
    finally:
        demo.stop()
        print(demo.log)


def throughput(page):
    text = page.locator(".stat", has_text="Throughput").locator(".value").inner_text()
    return float(text.removesuffix("%")) if text.endswith("%") else 0


def test_from_a_slow_device_to_a_verified_plan(sign_in_address, visit):
    visitor = visit(sign_in_address.partition("/sign-in/")[0])
    page = visitor.open(sign_in_address)
    job_row = page.get_by_role("row").filter(has_text="simulated")
    expect(job_row).to_contain_text("256")

    # The landing page is never reloaded: all this arrives over the socket.
    expect(page.get_by_role("link", name="Review proposal")).to_be_visible(timeout=PATIENCE_MS)
    expect(page.get_by_role("link", name=re.compile(r"Incident \d"))).to_have_count(1)
    job_row.get_by_role("link").click()
    chart = json.loads(page.locator("step-chart").get_attribute("data-figure"))
    observed_s = dict(zip(chart["step"], chart["observed_s"], strict=True))
    assert observed_s[BURST_STEPS[1]] > 1.2 * observed_s[BURST_STEPS.start - 1]
    assert [onset for onset, _ in chart["incidents"]] == [SLOW_STEPS.start]
    wait_for(lambda: 0 < throughput(page) < 75, "the slowdown to show")

    page.get_by_role("link", name="See incident").click()
    expect(page.locator(".lead")).to_contain_text(f"Rank {SLOW_RANK}")
    page.get_by_role("link", name="Review proposal").click()
    expect(page.get_by_role("cell", name="Do nothing")).to_be_visible()
    page.get_by_role("button", name="Approve").click()
    expect(page.locator("#state")).to_have_text("Verified", timeout=PATIENCE_MS)
    expect(page.get_by_text("Measured against predicted")).to_be_visible()

    page.locator(".crumbs").get_by_role("link").last.click()
    expect(page.locator("step-chart")).to_contain_text("Plan 1")
    wait_for(lambda: throughput(page) > 90, "throughput to be restored")
