"""The list of sessions, a session as a conversation, and what the list of chats ranks and finds."""

import threading

import pytest

import otel_agent
from support import cli
from support.agent import Agent, chat_about, runaway

pytestmark = pytest.mark.both_stores


@pytest.fixture
def three(provider, store, clock):
    with otel_agent.session("costly", user="ann"):
        runaway(Agent(provider))
    with otel_agent.session("long", user="bob"):
        provider.ask("the first question")
        clock.wait(3600)
        provider.ask("a later question")
    with otel_agent.session("a/b?c"):
        provider.ask("the last one")


def names(site, **query):
    return [one["session_id"] for one in site.data("/sessions", **query)["sessions"]]


def test_the_list(three, site):
    _, long, costly = site.data("/sessions")["sessions"]

    assert long["user_message"] == "the first question"
    assert long["user"] == "bob"
    assert long["findings"] == {}
    assert long["duration_ms"] == pytest.approx(3_600_000, abs=2)
    assert long["cost_usd"] == 0.00065
    assert costly["findings"] == {"loop": 1}
    assert costly["requests"] == 2
    assert cli.data("sessions")["sessions"][1:] == [long, costly]
    assert "/evals/sessions/a%2Fb%3Fc" in site.get("/evals/sessions").text


def test_it_is_searched_sorted_and_filtered(three, site, monkeypatch):
    assert [names(site, sort=sort)[0] for sort in ("time", "cost", "duration")] == [
        "a/b?c",
        "costly",
        "long",
    ]
    assert [names(site, q=words) for words in ("later", "costly", "nowhere")] == [
        ["long"],
        ["costly"],
        [],
    ]
    assert names(site, user="ann") == ["costly"]
    assert names(site, where="user=") == ["a/b?c"]
    assert site.data("/sessions", q="later")["sessions"][0]["cost_usd"] == 0.00065
    assert [
        one["session_id"]
        for one in cli.data("sessions", "--search", "question", "--sort", "cost")["sessions"]
    ] == ["long"]
    monkeypatch.setattr("otel_agent.web.views._ON_A_PAGE", 2)
    assert names(site, page=2) == ["costly"]
    assert site.data("/sessions")["has_more"] is True


def test_a_session_reads_as_its_conversation(three, site):
    said = site.words("/sessions/costly").partition("Conversation")[2]

    parts = [
        "what does the config say",
        "Ran read_file",
        "Port 1.",
        "why is the test flaky",
        "grep ×12",
        "I could not find it.",
    ]
    assert sorted(parts, key=said.index) == parts


def test_a_request_ranks_by_its_whole_cost(provider, store, site):
    with chat_about("lead", "delegates"), chat_about("middle", "passes it on"):
        for _ in range(3):
            with chat_about("worker", "works"):
                provider.ask()
    with chat_about("solo", "does it alone"):
        provider.ask(), provider.ask()

    first = site.data("/chats", sort="cost", limit=2)

    assert {
        (chat["user_message"], chat["with_sub_agents"]["cost_usd"]) for chat in first["chats"]
    } == {
        ("delegates", 0.000975),
        ("passes it on", 0.000975),
    }
    assert site.requests(sort="cost", after=first["after"]) == [
        "does it alone",
        "works",
        "works",
        "works",
    ]


@pytest.mark.parametrize("is_indexed", [False, True])
def test_search_finds_results_comments_accents_and_humps(
    provider, store, site, monkeypatch, is_indexed
):
    with otel_agent.chat():
        Agent(provider).user("tools").use(
            "read", {"path": "C:\\needle.txt"}, {"text": "one\nhaystack Zürich"}
        ).answer()
    for request in ("ёлка", "его", "мой", "call getHTTPResponse", "plain"):
        provider.ask(request)
    if is_indexed:
        monkeypatch.setattr("otel_agent.store.read.search_index._MAX_UNINDEXED", 2)
        monkeypatch.setattr("otel_agent.store.read.search_index._INDEXED_AT_ONCE", 2)
        site.requests()
        for thread in threading.enumerate():
            if thread.name == "otel-agent search":
                thread.join()
    site.put(f"/evals/api/chats/{store.chats()[-1].id}/comment", json={"comment": "Dreadful"})
    otel_agent.score("thumbs", False, comment="ужасноПлохо", trace_id=store.chats()[-1].trace_id)

    wanted = dict.fromkeys(("haystack", "needle", "zurich"), "tools") | {
        "елка": "ёлка",
        "ёго": "его",
        "dread": "plain",
    }
    wanted["плохо"] = "plain"
    wanted |= dict.fromkeys(("response", "httpresponse", "getHTTPResponse"), "call getHTTPResponse")
    assert {words: site.requests(q=words) for words in wanted} == {
        words: [one] for words, one in wanted.items()
    }
    assert [site.requests(q=words) for words in ("esponse", "мои", "stack")] == [[], [], []]
