"""The pages show all that is stored, and their figures agree with what they link to."""

import base64
import contextlib
import html
import json
import random
import re
import shlex
from datetime import UTC, datetime

import httpx2
import pytest

import otel_agent
from otel_agent.analysis.selection import Condition
from otel_agent.evals import scenario_runs
from otel_agent.protocols.lenient_json import with_plain_letters
from otel_agent.store.db.database import open_database
from support import cli
from support.agent import Agent, chat_about
from support.web import record

pytestmark = pytest.mark.both_stores

DAY = 86_400
PNG = b"\x89PNG\r\n\x1a\n" + random.Random(1).randbytes(300_000)
ENCODED = base64.b64encode(PNG).decode()


def link(page, text):
    """Return the address of the page's first link with this text."""
    return html.unescape(
        re.search(rf'<a[^>]* href="([^"]*)"[^>]*>{re.escape(text)}</a>', page.text)[1]
    )


def listed(site, url):
    return [
        chat["user_message"]
        for chat in site.get(url.replace("/evals/", "/evals/api/chats")).json()["chats"]
    ]


def fail(name):
    with contextlib.suppress(ZeroDivisionError):
        otel_agent.traced_tool(name=name)(lambda: 1 / 0)()


def test_a_session_is_matched_exactly(store, site):
    with otel_agent.session("customer-17"):
        record("hello")

    assert "There is no session" in site.words("/sessions/customer-1", code=404)


def test_a_tool_counts_on_the_day_of_its_chat(store, site, clock):
    midnight = datetime.now(UTC).replace(hour=0, minute=0, second=0).timestamp()
    clock.wait(midnight - DAY - 60 - clock.ns / 1e9)
    day_before = datetime.fromtimestamp(midnight - DAY - 60, UTC).date().isoformat()
    with chat_about("shop", "late"):
        clock.wait(120)
        fail("pay")
    clock.wait(-100)
    fail("pay")
    fail("alone")

    page = site.get(f"/evals/analytics?since={day_before}&until={day_before}")

    words = site.words("/analytics", since=day_before, until=day_before)
    assert "Tool calls 1 and 2 outside any chat" in words
    assert "1 in no chat" in words
    (failed,) = re.findall(r'class="wrong" href="([^"]*)"', page.text)
    assert listed(site, html.unescape(failed)) == ["late"]


def test_a_value_with_spaces_at_its_ends_links_to_its_chats(store, site):
    for customer in (" acme ", "acme"):
        with chat_about("shop", f"from <{customer}>"):
            otel_agent.annotate(customer=customer)

    page = site.get("/evals/analytics?by=customer")

    assert listed(site, link(page, " acme ")) == ["from < acme >"]


def test_an_empty_attribute_counts_as_none(store, site):
    record("without")
    with chat_about("shop", "empty"):
        otel_agent.annotate(plan="")

    groups = site.data("/analytics", by="plan")["breakdowns"][0]["groups"]

    assert [(group["key"], group["chats"]) for group in groups] == [(None, 2)]


def test_a_grown_list_of_sessions_goes_on_after_its_last_row(store, site):
    for number in range(101):
        with otel_agent.session(f"visit-{number}"):
            record("hello")

    grown = site.get("/evals/api/sessions", headers={"x-rows": "60"}).json()

    rest = site.data("/sessions", page=grown["next_page"])["sessions"]
    assert (len(grown["sessions"]), [one["session_id"] for one in rest]) == (100, ["visit-0"])


def test_any_condition_is_read_as_it_was_written():
    rng = random.Random(2)
    for _ in range(2000):
        condition = Condition("a", "".join(rng.choices(' "=\\\nxé<', k=rng.randrange(5))))
        assert Condition.parse(str(condition)) == condition


def test_unescaping_letters_keeps_the_meaning_of_json():
    rng = random.Random(3)
    for _ in range(2000):
        value = "".join(rng.choices(["\\", "u", "0416", "Ж", "😀", '"', "\n", "\x01"], k=6))
        assert with_plain_letters(json.dumps(value)) == json.dumps(value, ensure_ascii=False)


def test_the_command_under_a_cut_table_asks_the_same_question(store, site, clock):
    clock.wait(-3 * DAY)
    record("old", helper="of another week")
    clock.wait(3 * DAY - 60)
    record("other", helper="of another user")
    with otel_agent.session("visit", user="ann o'hara"):
        for number in range(17):
            record("hello", helper=f"agent {number}")

    words = site.words("/analytics", since="1h", where="user=ann o'hara")

    command = re.search(r"otel-agent (usage --by agent .*?) lists them all", words)[1]
    assert len(cli.data(*shlex.split(command))["groups"]) == 17


@pytest.mark.parametrize(("by", "key"), [("user", "ann"), ("model", "gpt-5"), ("agent", "shop")])
def test_a_field_can_be_grouped_by_as_an_attribute_can(store, site, by, key):
    with otel_agent.session("visit", user="ann"):
        record("hello")

    tables = site.data("/analytics", by=by)["breakdowns"]

    assert [group["key"] for group in tables[0]["groups"]] == [key]
    assert len({table["by"] for table in tables}) == len(tables)
    assert "No chat in this period has this attribute" in site.words("/analytics", by="typo")


def test_too_many_hours_are_explained(store, site):
    record("hello")

    assert "too many hours" in site.words("/analytics", since="90d", bucket="hour")
    assert "too many hours" not in site.words("/analytics", since="45d", bucket="hour")


def test_a_session_and_its_row_agree_and_name_a_failed_sub_agent(store, site):
    def delegate():
        with contextlib.suppress(TimeoutError), otel_agent.chat("researcher"):
            raise TimeoutError("no answer")

    with otel_agent.session("visit"), chat_about("lead", "go"):
        delegate()

    (row,) = site.data("/sessions")["sessions"]

    assert row["status"] == site.data("/sessions/visit")["status"] == "error"
    assert "The sub-agent researcher failed: TimeoutError: no answer" in site.words(
        "/sessions/visit"
    )


def test_a_killed_session_has_one_duration(provider, store, site, clock):
    with otel_agent.session("visit"), chat_about("lead", "go"):
        provider.ask()
        clock.wait(90)
        provider.ask()
    otel_agent.shutdown()
    store.query(
        "UPDATE llm_chats SET status = 'interrupted', latency_ms = NULL, latency_extra_us = NULL"
    )

    (row,) = site.data("/sessions")["sessions"]

    assert row["duration_ms"] == pytest.approx(
        site.data("/sessions/visit")["report"]["total"]["task_ms"], abs=2
    )
    assert row["duration_ms"] >= 90_000


def test_the_sessions_of_yesterday_alone(store, clock):
    clock.wait(-DAY)
    for name in ("yesterday's", "today's"):
        with otel_agent.session(name):
            record("hello")
        clock.wait(DAY)

    found = cli.data("sessions", "--since", "yesterday", "--until", "yesterday", "--tz", "UTC")

    assert [one["session_id"] for one in found["sessions"]] == ["yesterday's"]


def test_every_run_can_be_reached(default_store, site):
    def add_runs(connection):
        for _ in range(102):
            run_id = scenario_runs.begin(connection, "d", "app:ask", 1, 1, None)
            scenario_runs.add(connection, run_id, scenario_runs.Result("a", None, 1, "ab" * 16))

    with open_database(default_store.address) as database:
        database.write(add_runs)

    older = site.data("/runs", before=site.data("/runs")["older"])

    assert ([run["run_id"] for run in older["runs"]], older["older"]) == ([2, 1], None)
    assert 'value="1" selected' in site.get("/evals/runs/102?baseline=1").text


def test_a_problem_lists_all_its_chats_and_can_be_ranked_by_cost(provider, store, site, clock):
    def loop(message, tool, seconds, tokens):
        with otel_agent.session(message), otel_agent.chat("shop"):
            agent = Agent(provider, clock).user(message)
            for _ in range(4):
                agent.use(tool, {}, [], seconds, input=tokens)
            agent.answer()

    clock.wait(-DAY)
    for number in range(5):
        loop(f"slow {number}", "wait", 60, 100)
    loop("dear", "grep", 0, 2000)
    record("fine")

    def titles(**query):
        return [one["title"] for one in site.data("/problems", **query)["problems"]]

    assert titles()[0] == "A loop of wait"
    assert titles(sort="cost")[0] == "A loop of grep"
    url = link(site.get("/evals/problems"), "List all 5 chats")
    assert listed(site, url) == [f"slow {number}" for number in reversed(range(5))]


def test_json_with_escapes_is_found_and_shown_in_plain_letters(provider, store, site):
    Agent(provider).user(json.dumps({"q": "привет 😀"})).answer(json.dumps({"a": "до\nсвидания"}))

    for word in ("привет", "свидания", "😀"):
        assert len(site.requests(q=word)) == 1
    for path in ("/", "/sessions", "/chats/1"):
        assert "привет 😀" in site.words(path)
    assert "свидания" in site.words("/chats/1", step="call-1")

    Agent(provider).user('print("\\u0416")').answer(f"The order: {json.dumps({'a': 'готов'})}")

    assert 'print("\\u0416")' in site.words("/chats/2")
    assert "\\u04" not in site.words("/compare", a=1, b=2).replace("\\u0416", "")


def test_every_choice_is_shown(store, site):
    choices = [
        {"index": index, "message": {"role": "assistant", "content": f"Take {index}"}}
        for index in (0, 1)
    ]
    transport = httpx2.MockTransport(lambda _: httpx2.Response(200, json={"choices": choices}))
    body = {"model": "gpt-5", "n": 2, "messages": [{"role": "user", "content": "hello"}]}
    httpx2.Client(transport=transport).post("http://model.invalid/v1/chat/completions", json=body)

    assert "Answer (choice 1 of 2) Take 0 Answer (choice 2 of 2) Take 1" in site.words(
        "/chats/1", step="call-1"
    )


@pytest.mark.parametrize(
    "result",
    [
        [{"type": "image", "data": ENCODED, "mimeType": "image/png"}],
        {"screenshot": ENCODED},
        f"data:image/png;base64,{ENCODED}",
        {"out": f"Saved:\n{base64.encodebytes(PNG).decode()}"},
        json.dumps({"png": ENCODED}).replace("/", "\\/"),
    ],
    ids=["part", "bare", "url", "wrapped", "escaped"],
)
def test_a_screenshot_is_an_image_and_stays_out_of_every_page(provider, store, site, result):
    Agent(provider).user("look").use("screenshot", {}, result).answer()

    page = site.get("/evals/chats/1?step=tool-1")

    assert site.get(re.search(r'<img src="([^"]*attachments[^"]*)"', page.text)[1]).content == PNG
    for step in ("tool-1", "call-2", "call-2&view=raw"):
        assert len(site.get(f"/evals/chats/1?step={step}").content) < 50_000
    assert site.get("/evals/chats/1/call-2/request").content == provider.requests[1].body
