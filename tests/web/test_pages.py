"""What the pages say, and their JSON."""

import contextlib
import html
import re
from pathlib import Path

import pytest

import otel_agent
from support import cli, ra_h
from support.agent import Agent, chat_about, runaway
from support.processes import CALL, run_python
from support.web import Site, outline

pytestmark = pytest.mark.both_stores

FLAKY, CONFIG = "why is the test flaky", "what does the config say"


@pytest.fixture
def varied(provider, store, clock):
    """Oldest first: an error, a sub-agent, a scenario, and a runaway three days later."""
    with otel_agent.session("monday/a b"):
        provider.fail(500)
        with contextlib.suppress(Exception):
            provider.ask("doomed")
        with chat_about("lead", "plan it"):
            provider.ask("plan it")
            clock.wait(9)
            otel_agent.event("checkpoint", done=1)
            with otel_agent.phase("prompt_build"), chat_about("helper", "look it up"):
                provider.ask("look it up", model="gpt-5-mini")
        with chat_about("lead", "a test case"):
            otel_agent.annotate(scenario_id="case-1")
            provider.ask("a test case", model="home-made")
    clock.wait(3 * 86_400)
    with otel_agent.session("thursday"):
        runaway(Agent(provider, clock))


def test_the_list_has_each_chats_figures_and_findings(agent, site):
    runaway(agent)

    looping, healthy = site.data("/chats")["chats"]

    figures = ("status", "model", "cost_usd", "total_tokens", "tool_calls", "cache_read_share")
    assert [looping[name] for name in figures] == ["ok", "gpt-5", 0.004225, 1560, 12, 0]
    assert [finding["kind"] for finding in looping["findings"]] == ["loop"]
    assert healthy["findings"] == []
    assert f"{FLAKY} loop gpt-5 ok $0.00422 1,560 0% 12" in site.words("/")


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ({"source": "scenario"}, ["a test case"]),
        ({"source": "live", "helper": "lead"}, ["plan it"]),
        ({"scenario": "case-1"}, ["a test case"]),
        ({"session": "thursday"}, [FLAKY, CONFIG]),
        ({"model": "gpt-5-mini"}, ["look it up"]),
        ({"status": "error"}, ["doomed"]),
        ({"helper": "' OR 1=1 --"}, []),
        ({"sort": "cost"}, [FLAKY, CONFIG, "plan it", "look it up"]),
        ({"sort": "tools", "session": "thursday"}, [FLAKY, CONFIG]),
        ({"sort": "latency", "limit": 1}, ["plan it"]),
        ({"q": "", "status": "", "limit": 1}, [FLAKY]),
    ],
)
def test_filters_and_sorting(varied, site, query, expected):
    assert site.requests(**query)[:4] == expected


def test_filtering_by_time(varied, site):
    start = site.chat(CONFIG)["chat"]["ts"]
    assert site.requests(since=start) == [FLAKY, CONFIG]
    assert site.requests(until=start) == ["a test case", "look it up", "plan it", "doomed"]


@pytest.mark.parametrize("sort", ["time", "cost", "tools", "latency"])
def test_paging_and_next_follow_the_lists_order(varied, site, sort):
    ids = [chat["id"] for chat in site.data("/chats", sort=sort)["chats"]]

    first = site.data("/chats", sort=sort, limit=4)
    second = site.data("/chats", sort=sort, limit=4, after=first["after"])

    assert [chat["id"] for chat in first["chats"] + second["chats"]] == ids
    assert first["before"] is None
    assert second["after"] is None
    assert site.data("/chats", sort=sort, limit=4, before=second["before"]) == first
    pages = [site.data(f"/chats/{chat_id}", sort=sort) for chat_id in ids]
    assert [page["next_chat"] for page in pages] == [*ids[1:], None]
    assert [page["previous_chat"] for page in pages] == [None, *ids[:-1]]


@pytest.mark.parametrize(
    ("path", "status", "cause"),
    [
        ("/chats?sort=size", 400, "sort: Invalid value 'size'"),
        ("/chats?limit=0", 400, "limit: Expected `int` >= 1"),
        ("/chats?since=tuesday", 400, 'since: "tuesday" is not an age'),
        ("/chats?q=" + "x" * 2001, 400, "over the limit of 2,000"),
        ("/chats/" + "9" * 30, 404, "There is no chat"),
        ("/chats/1?step=call-77", 404, 'no step "call-77"'),
        ("/sessions/nobody", 404, "nobody"),
        ("/logs?source=app", 404, "--app-db"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_address_names_the_cause(provider, store, site, path, status, cause):
    provider.ask()
    response = site.get(f"/evals/api{path}")
    assert response.status_code == status
    assert cause in response.json()["error"]


def test_a_loop_is_one_folded_step(agent, site):
    review = runaway(agent) and site.chat(FLAKY)

    assert outline(review["steps"]) == [{"chat": ["grep x12, all empty", "gpt-5"]}]
    assert review["findings"][0]["message"].startswith(
        "grep ran 12 times and found nothing each time"
    )
    assert [call["input_tokens"] for call in review["calls"]] == [100] * 13
    tool = site.chat(FLAKY, step=review["findings"][0]["steps"][0])["detail"]
    assert tool["name"] == "grep"
    assert tool["arguments"] == {"pattern": "flaky0"}
    assert tool["result"] == "[]"


def test_sub_agents_are_nested_and_counted_apart(varied, site):
    review = site.chat("plan it")

    assert outline(review["steps"]) == [
        {"lead": ["gpt-5", "checkpoint", {"prompt_build": [{"helper": ["gpt-5-mini"]}]}]}
    ]
    assert review["chat"]["cost_usd"] == 0.000325
    assert review["with_sub_agents"]["cost_usd"] == 0.00039


def test_a_call_shows_what_is_new_and_on_request_everything(agent, provider, site):
    agent.user("read it").use("read", {}, "x" * 500).use("read", {"more": 1}, "short").answer(
        "Done."
    )
    step = site.chat("read it")["calls"][2]["step"]

    def messages(view):
        return [
            (m["role"], m["size"])
            for m in site.chat("read it", step=step, view=view)["detail"]["messages"]
        ]

    assert messages("new") == messages("context")[-2:] == [("assistant", 16), ("tool", 5)]
    assert len(messages("context")) == 6
    assert messages("size")[0] == ("tool", 500)
    assert (
        site.chat("read it", step=step, view="raw")["detail"]["bodies"]["response"]
        == provider.bodies[2].decode()
    )
    assert site.get(f"/evals/chats/1/{step}/request").content == provider.requests[2].body


def test_a_retry_links_to_its_earlier_attempts(provider, store, site):
    provider.fail(429)
    provider.fail(500)
    provider.openai(max_retries=2).chat.completions.create(
        model="gpt-5", messages=[{"role": "user", "content": "hi"}]
    )

    words = site.words("/chats/1", step=site.chat("hi")["calls"][2]["step"])

    assert "Attempt 3. Attempt 1 failed. Attempt 2 failed." in words


def test_a_killed_chat_says_interrupted(default_store, site):
    program = """
        import os, otel_agent
        with otel_agent.chat("worker"):
            call("go")
            otel_agent.flush(60)
            os._exit(0)
    """
    run_python(CALL, program, OTEL_AGENT_ENABLED="1")

    assert "go worker gpt-5 interrupted $0.000325" in site.words("/", status="interrupted")
    assert site.requests(status="running") == []


def test_a_comment_is_saved_changed_and_removed(provider, store, site):
    provider.ask()

    site.post("/evals/chats/1/comment", data={"comment": "too\r\nslow ✓"})
    (row,) = store.query("SELECT * FROM eval_comments")
    assert row.trace_id == store.only_chat().trace_id
    assert row.comment == "too\nslow ✓"

    site.put("/evals/api/chats/1/comment", json={"comment": "fine"})
    assert site.put("/evals/api/chats/1/comment", json={"text": "oops"}).status_code == 400
    assert (
        site.put("/evals/api/chats/1/comment", json={"comment": "x" * (1 << 20)}).status_code == 413
    )
    assert site.data("/chats/1")["comment"] == "fine"

    site.put("/evals/api/chats/1/comment", json={"comment": " "})
    assert store.query("SELECT * FROM eval_comments") == []


def test_links_to_jaeger_and_by_trace_id(provider, store, site):
    provider.ask()
    trace_id = store.only_chat().trace_id

    linked = Site(otel_agent.evals_app(jaeger_url="http://localhost:16686/")).get("/chats/1")

    assert f'href="http://localhost:16686/trace/{trace_id}"' in linked.text
    assert "Jaeger" not in site.words("/chats/1")
    assert site.get(f"/evals/traces/{trace_id}").url.path == "/evals/chats/1"


def test_a_session_and_the_analytics_agree_with_the_terminal(varied, site):
    session, analytics = site.data("/sessions/monday%2Fa%20b"), site.data("/analytics")

    assert session["info"] == cli.data("info", "monday")
    assert session["report"] == cli.data("report", "monday")
    for part in analytics["breakdowns"]:
        assert part["groups"] == cli.data("usage", "--by", part["by"])["groups"]
    assert [point["cost_usd"] for point in analytics["over_time"] if point["chats"]] == [
        0.00039,
        0.004875,
    ]
    assert "Cost $0.00526+ 1 call of unknown cost" in site.words("/analytics")


def test_tool_time_adds_up_before_it_is_rounded(store, clock, site):
    with otel_agent.chat("quick"):
        for _ in range(100):
            otel_agent.traced_tool(lambda: clock.wait(0.0003))()

    assert site.data("/analytics")["breakdowns"][-1]["groups"][0]["tool_ms"] == 30


def follow_every_link(site, root):
    seen, waiting = set(), [root]
    while waiting:
        if (url := waiting.pop()) not in seen:
            seen.add(url)
            response = site.get(url)
            assert response.status_code == 200, url
            if response.headers["content-type"].startswith("text/html"):
                links = map(html.unescape, re.findall(r'(?:href|src)="([^"#]+)"', response.text))
                waiting += [
                    link
                    for link in links
                    if not re.search(
                        "since=|sort=.*&|/chats/.*(sort|session|helper|model|scenario)=", link
                    )
                ]
    assert all(url.startswith(root) for url in seen)
    return seen


@pytest.mark.slow
def test_every_link_leads_to_a_page(varied, site):
    seen = follow_every_link(site, "/evals")
    assert {"/evals/sessions/monday%2Fa%20b", "/evals/api/logs", "/evals/static/app.js"} < seen
    assert any(url.endswith("/response") for url in seen)


@pytest.mark.slow
def test_without_content_the_pages_still_open(provider, default_store, site):
    otel_agent.init(content=False)
    runaway(Agent(provider), greps=5)

    assert len(follow_every_link(site, "/evals")) > 30
    assert "Its messages are not stored." in site.words("/chats/1", step="call-1")


@pytest.mark.slow
@pytest.mark.parametrize("tables", [ra_h.OLD_RA_H, ra_h.NEW_RA_H], ids=["old", "new"])
def test_an_ra_h_file_shows_and_is_left_as_it_is(tables):
    before = Path(ra_h.write("theirs.sqlite", tables)).read_bytes()
    site = Site(otel_agent.evals_app("theirs.sqlite"))

    follow_every_link(site, "/evals")

    cost = "$0.0300" if tables is ra_h.NEW_RA_H else "unknown"
    assert f"scenario search-1 ra-h gpt-5 ok {cost} 1,000 unknown 6 9.0s" in site.words(
        "/", q="bees"
    )
    assert outline(site.data("/chats/3")["steps"]) == [{"ra-h": ["queryNodes x6, all empty"]}]
    assert site.data("/chats/1")["comment"] == ("looks right" if tables is ra_h.NEW_RA_H else None)
    assert Path("theirs.sqlite").read_bytes() == before
    site.put("/api/chats/3/comment", json={"comment": "a loop"})
    assert site.data("/chats/3")["comment"] == "a loop"


@pytest.mark.sqlite_only
def test_before_anything_is_recorded(site):
    assert "otel-agent run -- python agent.py" in site.words("/")
    assert "No chats" in site.words("/analytics")
    assert "Nothing is logged yet" in site.words("/logs")
    assert not Path("logs").exists()


def test_a_file_that_is_no_database():
    Path("notes.txt").write_text("hello " * 100)
    assert "not a database" in Site(otel_agent.evals_app("notes.txt")).words("/", code=503)


def test_the_model_filter_finds_a_chats_second_model(provider, store, site):
    with chat_about("lead", "two models"):
        provider.ask(), provider.ask(), provider.ask(model="gpt-5-nano")
    provider.ask()

    assert site.requests(model="gpt-5-nano") == ["two models"]
