"""Filters, periods and links in Chromium: none loses a part of the question."""

import sys
from urllib.parse import parse_qs, urlsplit

import pytest
from playwright.sync_api import expect

import otel_agent
from support.agent import Agent, runaway
from support.processes import script
from support.web import record, serve

pytestmark = pytest.mark.both_stores

LISTS = ["", "/sessions", "/problems", "/analytics"]
HOST_APPLICATION = """
    import socket, fastapi, otel_agent, uvicorn

    app = fastapi.FastAPI()
    app.mount("/admin/agents", otel_agent.evals_app())
    listener = socket.create_server(("127.0.0.1", 0))
    print(f"Serving http://localhost:{listener.getsockname()[1]}/admin/agents", flush=True)
    try:
        uvicorn.Server(uvicorn.Config(app, log_level="error")).run([listener])
    except KeyboardInterrupt:
        pass
"""


def query_of(page):
    return parse_qs(urlsplit(page.url).query)


@pytest.mark.parametrize("path", LISTS)
def test_a_mistake_shows_at_its_field_and_hides_the_old_figures(page, store, path):
    record("hello")
    page.goto(f"/evals{path}")
    fields = page.locator("input.where[name=where]")

    fields.fill("oops")
    fields.press("Enter")
    for _ in range(2):
        expect(page.get_by_role("alert")).to_contain_text('"oops" is not NAME=VALUE')
        expect(fields.first).to_have_attribute("aria-invalid", "true")
        expect(page.locator("main")).not_to_contain_text("$0.000325")
        page.reload()

    fields.first.fill("agent=shop")
    fields.first.press("Enter")
    expect(page.get_by_role("alert")).to_have_count(0)
    fields.nth(1).fill("status=ok")
    fields.nth(1).press("Enter")
    expect(fields).to_have_count(3)

    page.get_by_label("From").fill("2026-02-02")
    page.get_by_label("to", exact=True).fill("2026-01-01")
    page.get_by_role("button", name="Show").click()
    expect(page.get_by_role("alert")).to_have_text("The period ends before it starts.")
    page.get_by_role("link", name="Yesterday").click()
    expect(page.get_by_label("From")).to_have_value("")
    assert query_of(page) == {
        "where": ["agent=shop", "status=ok"],
        "since": ["yesterday"],
        "until": ["yesterday"],
    }


def test_back_brings_the_form_back_too(page, store):
    record("hello")
    page.goto("/evals/analytics#by-tool")
    field = page.locator("input.where[name=where]").first
    field.fill("oops")
    field.press("Enter")
    expect(page.get_by_role("alert")).to_be_visible()

    page.go_back()

    expect(page.get_by_role("alert")).to_have_count(0)
    expect(page.locator(".stats")).to_contain_text("$0.000325")


def test_a_server_that_hangs_is_noticed(page, store):
    record("hello")
    page.goto("/evals")
    held = []

    page.route("**/evals", lambda route: route.continue_() if held else held.append(route))

    expect(page.locator("#trouble")).to_have_text("The server is slow to answer")
    held[0].continue_()
    expect(page.locator("#trouble")).to_have_text("")


def test_a_slow_list_says_so_and_sorting_keeps_the_filter(page, store):
    record("apple", "pear")
    page.goto("/evals")
    held = []
    page.route("**/evals/?q=apple", lambda route: held.append(route))

    page.get_by_role("searchbox").fill("apple")
    expect(page.get_by_text("Loading…")).to_be_visible()
    page.get_by_role("link", name="Cost").click()

    expect(page.locator("a.row")).to_have_text(["apple"])
    assert query_of(page) == {"q": ["apple"], "sort": ["cost"]}
    expect(page.get_by_text("Loading…")).to_be_hidden()
    held[0].abort()


@pytest.mark.parametrize("path", ["", "/sessions"])
def test_up_returns_to_the_same_page_of_the_list(page, store, path):
    for number in range(51):
        with otel_agent.session(f"visit-{number}"):
            record(f"request {number}")
    page.goto(f"/evals{path}?helper=shop")
    page.get_by_role("link", name="Next").click()
    page.get_by_role("link", name="request 0").click()
    page.wait_for_load_state()

    page.keyboard.press("u")

    expect(page.locator("table.chats a.row")).to_have_text(["request 0"])
    assert query_of(page)["helper"] == ["shop"]


def test_the_json_link_has_the_browsers_zone_and_the_latest_filter(browser, server, store):
    record("hello")
    # The server finds no zone in the system, as in a slim container.
    with serve(PYTHONTZPATH="") as url, browser.new_context(timezone_id="Asia/Calcutta") as context:
        (page := context.new_page()).goto(f"{url}/evals/analytics")
        expect(page.get_by_role("heading", name="Asia/Calcutta")).to_be_visible()
        page.get_by_role("link", name="Today").click()
        expect(page.get_by_role("link", name="Today")).to_have_attribute("aria-current", "true")

        data = context.request.get(url + page.locator("#json").get_attribute("href")).json()

    assert data["since"].endswith("T00:00:00.000+05:30")


@pytest.mark.parametrize("name", ["..", "a/../b", " padded ", "two\nlines"])
def test_a_session_with_an_odd_name_opens(page, store, name):
    with otel_agent.session(name):
        record("hello")
    page.goto("/evals/sessions")

    page.get_by_role("link", name="hello").click()

    expect(page.locator("#conversation")).to_contain_text("hello")
    (chat,) = store.chats()
    data = page.request.get(page.locator("#json").get_attribute("href")).json()
    assert data["info"]["session_id"] == chat.session_id


def test_on_a_phone_a_finding_and_a_receipt_are_in_full_view(page, provider, store):
    with otel_agent.session("night"):
        runaway(Agent(provider), greps=12)
    assert otel_agent.flush(60)
    page.set_viewport_size({"width": 390, "height": 700})
    page.goto("/evals/sessions/night")
    expect(page.locator("#receipt tfoot [data-label='In tools']")).to_be_visible()
    page.locator(".finding a").first.click()
    page.goto(page.url.partition("?")[0])

    page.locator(".finding a").first.click()

    expect(page.locator("#detail .text").first).to_contain_text("flaky0")
    expect(page.locator("#detail .text").first).to_be_in_viewport(ratio=1)


def test_the_pages_work_inside_another_application(page, provider, store):
    with otel_agent.session("a/../b"):
        runaway(Agent(provider), greps=12)
    assert otel_agent.flush(60)
    failures = []
    page.on("response", lambda response: response.status < 400 or failures.append(response.url))

    with serve(command=(sys.executable, script(HOST_APPLICATION))) as url:
        page.goto(f"{url}/problems")
        page.get_by_role("link", name="Today").click()
        page.get_by_role("link", name="List its chat").first.click()
        page.get_by_role("searchbox").fill("flaky")
        page.locator("a.row").click()
        page.get_by_role("button", name="Thumbs down").click()
        expect(page.locator(".rated")).to_contain_text("thumbs down")
        page.get_by_label("Comment").fill("It loops.")
        page.keyboard.press("Control+Enter")
        expect(page.get_by_text("Saved", exact=True)).to_be_visible()
        page.locator("#waterfall a").last.click()
        page.get_by_role("link", name="Raw").click()
        expect(page.locator("#detail")).to_contain_text("prompt_tokens")
        for name in ("Session a/../b", "Sessions", "Analytics", "Runs", "Change log"):
            page.get_by_role("link", name=name).first.click()
            page.wait_for_load_state()
            assert page.url.startswith(f"{url}/")
        page.goto("about:blank")

    assert failures == []
