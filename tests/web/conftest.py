"""Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from support.processes import missing_service

_QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    if not (binary := shutil.which("chromium")):
        missing_service("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=binary, args=_QUIET)


@pytest.fixture
def page(browser, server):
    """The test fails if a script does, if the content security policy blocks anything, or on a dialog."""
    with browser.new_context(base_url=server, viewport={"width": 1280, "height": 800}) as context:
        page, problems = context.new_page(), []
        page.on(
            "console",
            lambda message: "Failed to load" in message.text or problems.append(message.text),
        )
        page.on("pageerror", lambda error: problems.append(error))
        page.on("dialog", lambda dialog: (problems.append(dialog.type), dialog.dismiss()))
        page.on(
            "request",
            lambda request: (
                request.url.startswith("http://localhost:") or problems.append(request.url)
            ),
        )
        yield page
    assert problems == []
