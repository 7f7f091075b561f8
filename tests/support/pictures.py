"""Takes the manual's pictures of the pages, with the demo's data. `make pictures` runs it."""

import contextlib
import shutil
import tempfile

from playwright.sync_api import expect, sync_playwright

from support.processes import BIN, ROOT, run
from support.web import serve

DOCS = ROOT / "docs"
WIDTH = 1280


def _open(page, path):
    page.goto(f"/evals{path}")
    expect(page.locator("[data-live=now]")).to_have_count(0, timeout=60_000)


def _down_to(page, last, name):
    box = last.bounding_box()
    clip = {"x": 0, "y": 0, "width": WIDTH, "height": box["y"] + box["height"] + 12}
    page.screenshot(path=DOCS / name, clip=clip, full_page=True)


def _whole_pages(page):
    _open(page, "/problems?since=7d")
    _down_to(page, page.locator(".problem").nth(2), "problems.png")
    _open(page, "/analytics?since=7d&split=model")
    _down_to(page, page.locator("#chart-cache_hit_rate"), "analytics.png")
    _open(page, "?helper=demo&q=warranty")
    page.locator(".badges a").first.click()
    page.wait_for_load_state()
    page.screenshot(path=DOCS / "chat.png")


def _profile(page):
    _open(page, "?helper=coder")
    page.locator("a.row").first.click()
    page.locator(".stacks g").nth(15).locator("a", has_text="run_tests").first.hover()
    card = page.locator(".profile").bounding_box()
    row = page.locator(".sources tr").nth(4).bounding_box()
    clip = card | {
        "y": card["y"] + page.evaluate("scrollY"),
        "height": row["y"] + row["height"] - card["y"],
    }
    page.screenshot(path=DOCS / "profile.png", clip=clip, full_page=True)


def main():
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        run(BIN / "otel-agent", "demo", "--week", "--no-serve")
        with serve() as url, sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            options = {
                "base_url": url,
                "viewport": {"width": WIDTH, "height": 720},
                "timezone_id": "UTC",
            }
            _whole_pages(browser.new_page(**options))
            _profile(browser.new_page(**options, device_scale_factor=1.75))


if __name__ == "__main__":
    main()
