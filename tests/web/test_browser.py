"""The pages in Chromium."""

import re
import sys

import pytest
from playwright.sync_api import expect

import otel_agent
from support.agent import Agent, chat_about, runaway
from support.processes import BIN, ROOT, run
from support.web import serve

pytestmark = pytest.mark.both_stores

FLAKY, CONFIG = "why is the test flaky", "what does the config say"
MARKUP = '"></textarea></title><img src=x onerror=alert(1)><script>alert(2)</script>'


@pytest.fixture
def landed(page, provider, store):
    runaway(Agent(provider), greps=84)
    assert otel_agent.flush(60)
    page.goto("/")
    return page


def test_one_click_from_the_landing_page_to_the_loops_cause(landed):
    landed.get_by_role("link", name="loop").click()

    expect(landed.locator(".finding").first).to_contain_text(
        "grep ran 84 times and found nothing each time"
    )
    expect(landed.get_by_text("grep x84, all empty")).to_be_in_viewport()
    expect(landed.locator("#detail").get_by_text('"pattern": "flaky0"')).to_be_in_viewport()


@pytest.mark.parametrize("width", [1280, 400])
def test_no_page_scrolls_sideways_and_the_list_hides_no_figure(landed, width):
    landed.set_viewport_size({"width": width, "height": 800})

    for cell in landed.locator("tbody tr").first.locator("td:not(:empty)").all():
        expect(cell).to_be_in_viewport(ratio=0.99)
        assert cell.evaluate("cell => cell.scrollWidth <= cell.clientWidth")
    for link in (FLAKY, "/ Session", "Analytics", "Change log"):
        landed.get_by_role("link", name=link).click()
        landed.wait_for_load_state()
        assert landed.evaluate("document.documentElement.scrollWidth") == width


def test_search_and_filters_live_in_the_url(landed, provider):
    provider.ask("東京の天気", model="gpt-5-mini")
    rows = landed.locator("a.row")

    landed.keyboard.press("/")
    landed.keyboard.type("天気")
    expect(rows).to_have_text(["東京の天気"])
    landed.get_by_role("searchbox").fill("the")
    expect(rows).to_have_text([FLAKY, CONFIG])
    landed.get_by_label("Any status").select_option("error")
    expect(landed.get_by_text("No chat matches")).to_be_visible()
    expect(landed).to_have_url("/evals/?q=the&status=error")

    landed.go_back()
    expect(landed.get_by_label("Any status")).to_have_value("")
    landed.get_by_role("link", name="Cost").click()
    expect(landed).to_have_url("/evals/?q=the&sort=cost")
    expect(rows).to_have_text([FLAKY, CONFIG])


def test_a_running_chat_updates_by_itself(page, provider, store):
    page.goto("/")
    expect(page.get_by_text("Nothing is recorded yet")).to_be_visible()

    with chat_about("worker", "take your time"):
        provider.ask()
        expect(page.locator("tbody tr")).to_contain_text(re.compile(r"running\s+\$0.000325"))
        page.get_by_role("link", name="take your time").click()
        page.get_by_label("Comment").fill("half written")
        provider.ask()
        expect(page.locator(".stats")).to_contain_text("$0.000650")

    expect(page.locator(".byline .status")).to_have_text("ok")
    expect(page.get_by_label("Comment")).to_have_value("half written")


def test_the_keyboard_alone(landed):
    press, detail = landed.keyboard.press, landed.locator("#detail")

    for key in ("j", "j", "Enter"):
        press(key)
    expect(landed.locator("h1")).to_have_text(CONFIG)
    landed.wait_for_load_state()
    press("j")
    expect(detail).to_contain_text("Asks for read_file")
    press("j")
    expect(detail).to_contain_text("port = 1")
    landed.reload()
    expect(detail).to_contain_text("port = 1")
    press("[")
    expect(landed.locator("h1")).to_have_text(FLAKY)
    landed.wait_for_load_state()
    for key in ("j", "Enter", "j", "j"):
        press(key)
    expect(detail).to_contain_text('"pattern": "flaky0"')
    press("u")
    expect(landed).to_have_url("/evals/")


def test_a_calls_context_and_bodies_are_a_click_away(landed):
    landed.get_by_role("link", name=CONFIG).click()
    landed.get_by_role("link", name="call 2", exact=False).first.click()
    messages = landed.locator("#detail details")

    expect(messages).to_contain_text(["read_file", "port = 1"])
    landed.get_by_role("link", name="Full context").click()
    expect(messages).to_have_count(4)
    landed.get_by_role("link", name="Raw").click()
    expect(landed.locator("#detail")).to_contain_text('"prompt_tokens": 100')
    landed.go_back()
    expect(messages).to_have_count(4)


def test_a_comment(landed, store):
    landed.get_by_role("link", name=FLAKY).click()
    landed.get_by_label("Comment").fill("It should give up sooner.")
    landed.keyboard.press("Control+Enter")

    expect(landed.get_by_text("Saved", exact=True)).to_be_visible()
    assert [row.comment for row in store.query("SELECT * FROM eval_comments")] == [
        "It should give up sooner."
    ]
    landed.reload()
    expect(landed.get_by_label("Comment")).to_have_value("It should give up sooner.")


def test_the_feed_is_live_and_an_open_entry_stays_open(page):
    example = (sys.executable, ROOT / "examples" / "knowledge_graph.py")
    run(*example)
    with serve("--app-db", "graph.sqlite") as url:
        page.goto(f"{url}/evals/logs")
        page.get_by_role("link", name="Application").click()
        page.get_by_label("Any table").select_option("edges")
        expect(page.locator("summary")).to_contain_text(["Bees -> Pollen"])
        expect(page.locator("summary")).to_have_count(1)
        page.locator("summary").click()

        run(*example)

        expect(page.locator("summary")).to_have_count(2)
        expect(page.get_by_text('"from_node_id": 1')).to_be_visible()
    expect(page.get_by_role("status")).to_have_text("The server does not answer")


def test_markup_stays_text(page, provider, store):
    with otel_agent.session(MARKUP), chat_about(MARKUP, MARKUP):
        otel_agent.annotate(scenario_id=MARKUP)
        Agent(provider, system=MARKUP, model=MARKUP).user(MARKUP).use(
            MARKUP, {MARKUP: MARKUP}, MARKUP
        ).answer(MARKUP)
    store.query(
        "INSERT INTO eval_comments (trace_id, comment) SELECT trace_id, ? FROM llm_chats", MARKUP
    )
    steps = ("chat-1", "tool-1", "call-1", "call-2&view=context", "call-2&view=raw")
    page.goto("/evals/chats/1")
    session = (
        page.get_by_role("link", name="Session").first.get_attribute("href").removeprefix("/evals")
    )

    for path in ("/", "/analytics", "/logs", session, *(f"/chats/1?step={step}" for step in steps)):
        page.goto(f"/evals{path}")
        expect(page.locator("main")).to_contain_text(MARKUP)
        expect(page.locator("main img, main script")).to_have_count(0)
    expect(page.get_by_label("Comment")).to_have_value(MARKUP)


def test_the_theme_follows_the_system_until_it_is_chosen(page):
    page.emulate_media(color_scheme="dark")
    page.goto("/")
    expect(page.locator("body")).to_have_css("background-color", "rgb(14, 17, 22)")

    page.keyboard.press("t")
    page.reload()

    expect(page.locator("body")).to_have_css("background-color", "rgb(246, 247, 249)")


def test_signing_in(page):
    with serve(OTEL_AGENT_TOKEN="a-long-secret-for-tests") as url:
        page.goto(f"{url}/evals/analytics?since=7d")
        page.get_by_label("token").fill("a-long-secret-for-tests")
        page.keyboard.press("Enter")

        expect(page.get_by_role("link", name="7 days")).to_have_attribute("aria-current", "true")


def test_two_runs_side_by_side_and_a_chat_copied_as_a_scenario(page):
    command = (BIN / "otel-agent", "evals", ROOT / "examples" / "shop" / "scenarios.yaml")
    run(*command)
    run(*command, status=1, SHOP_BROKEN="1")
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])

    page.goto("/evals/runs")
    page.locator("a.row").first.click()
    expect(page.locator("tr", has_text="regressed")).to_contain_text("search_help ran 8 times")
    page.get_by_label("Compare with").select_option("none")
    expect(page.get_by_text("regressed")).to_have_count(0)
    page.get_by_role("link", name="returns").click()
    page.get_by_role("link", name="Copy as scenario").click()

    expect(page.get_by_text("Copied")).to_be_visible()
    assert "input: Can I still return the helmet?" in page.evaluate(
        "navigator.clipboard.readText()"
    )


def test_a_long_chat_loads_its_steps_as_they_are_opened(page, provider, store):
    with otel_agent.chat():
        for number in range(450):
            otel_agent.traced_tool(name=f"tool{number}")(str)(number)
    assert otel_agent.flush(60)
    page.goto("/evals/chats/1")
    steps = page.locator("#steps")
    expect(steps.get_by_text("tool449")).to_have_count(0)

    steps.locator("a.closed").last.click()
    steps.get_by_text("tool449").click()

    expect(page.locator("#detail")).to_contain_text("tool449")
    expect(steps.locator("[aria-current]")).to_contain_text("tool449")
    page.go_back()
    expect(page.locator("#detail")).to_contain_text("tool400")


def test_times_are_in_the_browsers_zone(browser, server, landed):
    with browser.new_context(base_url=server, timezone_id="Asia/Tokyo") as context:
        (page := context.new_page()).goto("/evals/analytics")
        expect(page.get_by_role("heading", name="Cost by hour (Asia/Tokyo)")).to_be_visible()
