"""The demo's week in Chromium, as a team would start its day with it."""

import pytest
from playwright.sync_api import expect

from support import cli

pytestmark = pytest.mark.both_stores


@pytest.fixture
def week(page, default_store):
    assert "Added a made-up week" in cli.text("demo", "--week", "--no-serve")
    page.goto("/evals")
    return page


def test_from_the_worst_problem_to_the_prompt_that_caused_it(week):
    week.get_by_role("link", name="Problems").click()
    expect(week.locator(".problem h2").first).to_contain_text("coder does not use the prompt cache")
    worst = week.locator(".problem", has_text="A loop").first
    expect(worst.locator("h2")).to_contain_text("A loop of search_help")
    expect(worst).to_contain_text("with prompt v8")

    week.goto("/evals?scenario=warranty&sort=cost")
    week.locator("a.row").first.click()
    week.get_by_role("link", name="Compare").click()
    week.locator("a.row").first.click()

    expect(week.locator("#first-difference mark").first).to_contain_text("Keep searching")


def test_a_session_and_the_photo_that_its_customer_sent(week):
    week.get_by_role("link", name="Sessions").click()
    week.get_by_label("Search").fill("crushed")
    expect(week.locator("a.row").first).to_contain_text("crushed box")
    week.locator("a.row").first.click()
    week.locator("#conversation").get_by_role("link", name="Request 1").click()
    week.locator("#waterfall a").nth(1).click()

    expect(week.locator(".attachment")).to_contain_text("image/png")
    week.locator(".attachment img").scroll_into_view_if_needed()
    expect(week.locator(".attachment img")).to_have_js_property("naturalWidth", 160)


def test_a_chart_is_read_by_keyboard_and_by_touch(week, browser, server):
    week.goto("/evals/analytics?since=7d&split=agent")
    week.locator("#chart-cost_usd .chart").focus()
    for _ in range(2):
        week.keyboard.press("ArrowLeft")
    expect(week.locator("#chart-cost_usd output")).to_contain_text("support $")
    yesterday = week.locator("#chart-cost_usd output").inner_text()
    week.keyboard.press("Enter")
    expect(week.locator("a.row").first).to_be_visible()

    with browser.new_context(has_touch=True, viewport={"width": 390, "height": 800}) as context:
        (phone := context.new_page()).goto(f"{server}/evals/analytics?since=7d&split=agent")
        phone.locator("#chart-cost_usd .chart a").nth(-2).tap()
        expect(phone.locator("#chart-cost_usd output")).to_have_text(yesterday)
        phone.locator("#chart-cost_usd output a").tap()
        expect(phone.locator("a.row").first).to_be_visible()


def test_at_390_px_nothing_scrolls_sideways_and_no_name_is_cut(week):
    week.set_viewport_size({"width": 390, "height": 800})
    cut = "names => names.filter(one => one.scrollWidth > one.clientWidth + 1).map(one => one.textContent)"

    for path in (
        "",
        "/problems",
        "/sessions",
        "/analytics?split=model",
        "/compare?a=1&b=2",
        "/chats/2",
        "/runs/2",
        "/logs",
    ):
        week.goto(f"/evals{path}")
        assert week.evaluate("document.documentElement.scrollWidth") == 390, path
        assert (
            week.locator(".name, .label, .top nav, .chats, .scenarios").evaluate_all(cut) == []
        ), path
