"""What a reader can rely on in Chromium: refreshes, copies, comments and signing in."""

import contextlib
import http.client
import os
import ssl
from urllib.parse import urlsplit

import httpx2
import pytest
from playwright.sync_api import expect

import otel_agent
from support import cli
from support.agent import Agent, chat_about
from support.processes import BIN, CALL, eventually, run, script
from support.provider import QuietHandler, serving
from support.web import record, serve

pytestmark = pytest.mark.both_stores

TOKEN = "a-long-token-of-the-server"


def test_a_refresh_keeps_the_place_and_the_focus_and_the_menus_follow(page, store):
    record(*(f"request {number}" for number in range(50)))
    page.goto("/evals")
    row = page.get_by_role("link", name="request 2", exact=True)
    row.focus()
    before = row.bounding_box()

    record(*(f"new {number}" for number in range(5)), helper="newcomer")

    expect(page.get_by_label("Any agent")).to_contain_text("newcomer")
    expect(page.locator("a.row").first).to_have_text("new 4")
    expect(row).to_be_focused()
    assert row.bounding_box() == pytest.approx(before, abs=1)


def test_an_open_log_entry_stands_still_and_older_ones_can_be_reached(page, store):
    record("the oldest", *["filler"] * 110)
    page.goto("/evals/logs")
    entry = page.locator(f"#{page.locator('#feed details').nth(2).get_attribute('id')}")
    entry.locator("summary").click()
    before = entry.bounding_box()

    record("the newest")

    expect(page.locator("#feed details").first).to_contain_text("the newest")
    assert entry.bounding_box() == pytest.approx(before, abs=1)
    while (older := page.get_by_role("link", name="Older")).count():
        page.goto(older.get_attribute("href"))
    expect(page.locator("#feed details").last).to_contain_text("the oldest")


def test_a_flood_of_entries_leaves_no_gap(page, store):
    record(*["old"] * 10)
    page.goto("/evals/logs")
    opened = page.locator("#feed details").nth(3).get_attribute("id")
    page.locator(f"#{opened} summary").click()

    record(*["flood"] * 125, "the newest")

    expect(page.locator("#feed details").first).to_contain_text("the newest")
    ids = page.locator("#feed details").evaluate_all("all => all.map(one => +one.id.slice(6))")
    logged = [row.id for row in store.query("SELECT id FROM logs ORDER BY id DESC")]
    assert ids == logged[logged.index(ids[0]) :][: len(ids)]
    expect(page.locator(f"#{opened}")).to_have_attribute("open", "")


def test_a_row_that_no_longer_matches_goes(page, store):
    with chat_about("shop", "slow"):
        otel_agent.record_call("gpt-5", input_tokens=100, output_tokens=20)
        page.goto("/evals?status=running")
        page.get_by_role("link", name="slow").focus()

    expect(page.get_by_text("No chat matches")).to_be_visible()


@pytest.mark.parametrize("path", ["/chats/1", "/sessions/visit", "/compare?a=1&b=2"])
def test_what_is_forgotten_leaves_an_open_page(page, store, path):
    with otel_agent.session("visit", user="ann"):
        record("my secret", "my secret too")
    page.goto(f"/evals{path}")
    expect(page.locator("main")).to_contain_text("my secret")

    cli.command("forget", "--user", "ann")

    expect(page.locator("main")).not_to_contain_text("my secret")
    assert "my secret" not in page.content()


def test_signing_out_empties_another_tab(page, store):
    record("my secret")
    with serve(OTEL_AGENT_TOKEN=TOKEN) as url:
        page.goto(f"{url}/evals/chats/1")
        page.get_by_label("token").fill(TOKEN)
        page.keyboard.press("Enter")
        expect(page.locator("h1")).to_have_text("my secret")
        other = page.context.new_page()
        other.goto(f"{url}/evals")

        other.get_by_role("button", name="Sign out").click()

        expect(page.locator("input[type=password]")).to_be_visible()
        assert "my secret" not in page.content()


@pytest.mark.parametrize("path", ["/analytics", "/sessions/visit", "/sessions"])
def test_a_page_stays_current_and_gets_over_an_outage(page, default_store, path):
    otel_agent.init(session="visit")
    record("one")
    page.goto(f"/evals{path}")
    page.route("**/*", lambda route: route.abort())
    expect(page.locator("#trouble")).to_have_text("The server does not answer")

    record("two")
    page.unroute("**/*")

    expect(page.locator("#trouble")).to_be_empty()
    expect(page.locator("main")).to_contain_text("$0.000650")


def test_raw_is_near_by_keyboard_and_a_copy_tells_the_truth(page, provider, store):
    with otel_agent.chat():
        agent = Agent(provider).user("go")
        for number in range(30):
            agent.use(f"tool{number}", {}, "done")
    assert otel_agent.flush(60)
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto("/evals/chats/1?step=call-1")
    page.locator("#call-1").focus()

    for key in ["Tab"] * 4 + ["Enter"]:
        page.keyboard.press(key)
    page.get_by_role("link", name="Copy the request").click()

    expect(page.get_by_role("link", name="Raw", exact=True)).to_be_in_viewport(ratio=1)
    expect(page.get_by_role("link", name="Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()").encode() == provider.requests[0].body
    page.route(
        "**/response",
        lambda route: route.fulfill(status=503, body="<main><h1>It is busy.</h1></main>"),
    )
    page.get_by_role("link", name="Copy the response").click()
    expect(page.get_by_role("link", name="Not copied: It is busy.")).to_be_visible()


@pytest.mark.parametrize("has_scripts", [True, False])
def test_an_old_tab_does_not_overwrite_a_newer_comment(browser, server, store, has_scripts):
    record("hello")
    with browser.new_context(java_script_enabled=has_scripts) as context:
        page = context.new_page()
        page.goto(f"{server}/evals/chats/1")
        page.get_by_label("Comment").fill("mine")
        httpx2.put(f"{server}/evals/api/chats/1/comment", json={"comment": "theirs,\nin two lines"})

        page.get_by_role("button", name="Save").click()

        expect(page.locator("#conflict")).to_contain_text("theirs, in two lines")
        expect(page.get_by_label("Comment")).to_have_value("mine")
        assert store.query("SELECT * FROM eval_comments")[0].comment.startswith("theirs")
        page.get_by_role("button", name="Save").click()
        expect(page.locator("#conflict")).to_be_hidden()
        assert store.query("SELECT * FROM eval_comments")[0].comment == "mine"


def test_an_untouched_comment_and_a_charts_readout_follow_the_data(page, server, store):
    record("hello")
    page.goto("/evals/chats/1")
    httpx2.put(f"{server}/evals/api/chats/1/comment", json={"comment": "theirs"})
    expect(page.get_by_label("Comment")).to_have_value("theirs")

    page.goto("/evals/analytics?bucket=day")
    page.locator("#chart-cost_usd .chart").press("ArrowLeft")
    record("again")

    expect(page.locator("#chart-cost_usd output")).to_contain_text("$0.000650, 2 chats")


@contextlib.contextmanager
def tls_proxy(target):
    """Like nginx as it comes, it sends its upstream's name as the Host, and says nothing of TLS."""

    class Handler(QuietHandler):
        def do_GET(self):
            headers = {
                name: value for name, value in self.headers.items() if name.lower() != "host"
            }
            with contextlib.closing(
                http.client.HTTPConnection(urlsplit(target).netloc)
            ) as upstream:
                upstream.request(
                    self.command,
                    self.path,
                    self.rfile.read(int(self.headers.get("content-length", 0))),
                    headers,
                )
                self.send_response((answer := upstream.getresponse()).status)
                for name, value in answer.getheaders():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(answer.read())

        do_POST = do_GET

    run(
        *[
            "openssl",
            "req",
            "-x509",
            "-newkey",
            "rsa:2048",
            "-nodes",
            "-subj",
            "/CN=localhost",
            "-keyout",
            "key.pem",
            "-out",
            "cert.pem",
        ]
    )
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain("cert.pem", "key.pem")
    with serving(Handler, tls) as url:
        yield url.replace("http://127.0.0.1", "https://localhost")


@pytest.mark.parametrize("second_token", [TOKEN, "the-token-of-the-other-server"])
def test_signing_in_and_out_of_two_servers_one_of_them_behind_tls(browser, store, second_token):
    def sign_in(url, token):
        page.goto(f"{url}/evals/sign-in")
        page.get_by_label("token").fill(token)
        page.keyboard.press("Enter")
        expect(page.get_by_role("link", name="hello")).to_be_visible()

    record("hello")
    with (
        serve(OTEL_AGENT_TOKEN=TOKEN) as behind,
        serve(OTEL_AGENT_TOKEN=second_token) as other,
        tls_proxy(behind) as secure,
        browser.new_context(ignore_https_errors=True) as context,
    ):
        page = context.new_page()
        sign_in(secure, TOKEN)
        assert [cookie["secure"] for cookie in context.cookies() if cookie["httpOnly"]] == [True]
        sign_in(other, second_token)

        page.goto(f"{secure}/evals")
        page.get_by_role("button", name="Sign out").click()

        expect(page).to_have_url(f"{secure}/evals/sign-in")
        assert [page.goto(f"{url}/evals").status for url in (secure, other)] == [401, 200]


@pytest.mark.sqlite_only
def test_the_recipes_of_an_empty_store_work_when_pasted_elsewhere(
    browser, default_store, monkeypatch, tmp_path
):
    default_store.path = tmp_path / "Ann's traces" / "a.sqlite"
    with (
        serve("--db", "Ann's traces/a.sqlite", OTEL_AGENT_TOKEN=TOKEN) as url,
        browser.new_context(extra_http_headers={"authorization": f"Bearer {TOKEN}"}) as context,
    ):
        (page := context.new_page()).goto(f"{url}/evals")
        command, program, variables, _ = page.locator("pre").all_inner_texts()
        assert TOKEN not in page.content()
        (tmp_path / "elsewhere").mkdir()
        monkeypatch.chdir("elsewhere")
        monkeypatch.setenv("PATH", str(BIN), prepend=os.pathsep)

        os.rename(script(CALL, "call()"), "agent.py")
        run("sh", "-c", command)
        run("python", script(program, "answer('hello')"))
        run(
            "sh",
            "-c",
            f"{variables}\notel-agent run --db none -- python agent.py",
            OTEL_AGENT_TOKEN=TOKEN,
        )

        eventually(lambda: len(default_store.chats()) == 3)
