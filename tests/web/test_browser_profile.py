"""The picture of a profile in Chromium."""

import pytest
from playwright.sync_api import expect

import otel_agent
from support.flushing import flush
from support.metered import ClaudeAgent, tool, words

MARKUP = "<img src=x onerror=alert(1)>"

pytestmark = pytest.mark.both_stores


@pytest.fixture
def chat(page, provider, store, clock):
    """Open a chat whose cache expires once, and whose history is then replaced by a summary."""
    agent = ClaudeAgent(provider, system=words(1500), tools=[tool("test"), tool(MARKUP)], ttl="5m")
    clock.wait(-3600)
    with otel_agent.session("night"), otel_agent.chat("coder"):
        agent.user("fix it").use("test", f"{MARKUP} {words(6000, 'FAILED')}").use(MARKUP, "one")
        clock.wait(600)
        agent.use("test", "passed")
        agent.messages = []
        agent.user("Summary of the conversation: it is fixed.").answer()
    flush()
    page.goto("/evals/chats/1")
    return page


def test_pointing_at_a_band_names_it_and_choosing_it_opens_the_message(chat):
    band = chat.locator(".stacks g").nth(2).locator("a", has_text="results of test")

    band.hover()
    expect(chat.locator(".stacks + output")).to_contain_text("Call 3: results of test, 6,0")
    expect(chat.locator(".stacks + output")).to_contain_text("The cache broke here.")
    band.click()

    expect(chat.locator("#detail [data-chosen] .text")).to_contain_text(f"{MARKUP} FAILED")
    expect(chat.locator(".stacks .break")).to_have_count(1)
    expect(chat.locator(".stacks .compaction")).to_have_count(1)
    expect(chat.locator(".sources tr").nth(1)).to_contain_text("Results of test")
    expect(chat.locator(".fix")).to_contain_text(["cache=1h saves $", "cap-results=1000 saves $"])


def test_the_picture_is_read_by_keyboard(chat):
    chat.locator(".stacks").focus()
    for key in ("ArrowRight", "ArrowUp", "ArrowRight"):
        chat.keyboard.press(key)
    expect(chat.locator(".stacks + output")).to_contain_text("Call 2: system prompt")

    chat.keyboard.press("ArrowDown")
    chat.keyboard.press("Enter")

    expect(chat.locator("#detail [data-chosen] summary")).to_contain_text("tool definition")
    expect(chat.locator("#detail [data-chosen] summary")).to_contain_text("tokens · $")


def test_a_band_on_the_session_page_leads_to_its_chat(chat):
    chat.goto("/evals/sessions/night")
    chat.locator(".stacks g").nth(1).locator("a", has_text="results of test").click()

    expect(chat.locator("#detail [data-chosen]")).to_be_in_viewport()


@pytest.mark.parametrize("path", ["chats/1", "sessions/night", "analytics"])
def test_it_fits_a_phone(chat, path):
    chat.set_viewport_size({"width": 390, "height": 800})
    chat.goto(f"/evals/{path}")

    expect(chat.locator(".profile .fix").first).to_be_visible()
    assert chat.evaluate("document.documentElement.scrollWidth") == 390
