"""Findings across sessions, grouped by their cause."""

from pathlib import Path

import pytest

import otel_agent
from otel_agent.analysis.findings import occurrences
from support import cli, otlp
from support.agent import Agent

pytestmark = pytest.mark.both_stores

DAY, CALL_USD = 86_400, 0.000325


def loop(provider, session, tool="grep", times=7, **fields):
    with otel_agent.session(session, user=f"user of {session}"), otel_agent.chat("coder", **fields):
        agent = Agent(provider).user(f"a private question {len(provider.requests)}")
        for _ in range(times):
            agent.use(tool, {"pattern": "x"}, [])
        agent.answer()


def problems(*arguments):
    return cli.data("diagnose", *(arguments or ("--since", "7d")))["problems"]


def ranking(*arguments):
    return [
        (one["title"], one["requests"], round(one["cost_usd"] / CALL_USD))
        for one in problems(*arguments)
    ]


def test_they_are_grouped_ranked_and_dated(provider, store, site, clock):
    clock.wait(-10 * DAY)
    loop(provider, "old", prompt_version="v1")
    clock.wait(8 * DAY)
    loop(provider, "a", prompt_version="v2")
    loop(provider, "b", "fetch", 20)
    clock.wait(DAY)
    loop(provider, "c", prompt_version="v2")
    provider.ask("a healthy one")
    clock.wait(DAY)

    fetch, grep = problems()

    assert ranking() == [("A loop of fetch", 1, 21), ("A loop of grep", 2, 16)]
    assert (grep["sessions"], grep["requests_before"], fetch["requests_before"]) == (2, 1, 0)
    assert (grep["first_seen"]["prompt_version"], grep["first_seen"]["model"]) == ("v1", "gpt-5")
    assert [point["requests"] for point in grep["trend"]][-3:] == [1, 1, 0]
    assert {example["session_id"] for example in grep["examples"]} == {"a", "c"}
    assert grep["cost_usd"] == sum(cli.findings(name)[0]["cost_usd"] for name in "ac")
    assert ranking("--where", "user=user of a") == [("A loop of grep", 1, 8)]
    assert [one["title"] for one in site.data("/problems", since="7d")["problems"]] == [
        fetch["title"],
        grep["title"],
    ]
    assert "max_repeats" in cli.text("diagnose", "--since", "7d")


def test_a_finished_chat_is_read_once_and_a_change_is_noticed(provider, store, monkeypatch):
    read, real = [], occurrences.diagnose
    monkeypatch.setattr(
        occurrences, "diagnose", lambda session: (read.append(session.id), real(session))[1]
    )
    loop(provider, "a")
    with otel_agent.session("b"), otel_agent.chat():
        agent = Agent(provider).user("go").use("grep", {}, [])
        assert ranking() == [("A loop of grep", 1, 8)]
        for _ in range(6):
            agent.use("grep", {}, [])
        agent.answer()

    assert ranking() == ranking() == [("A loop of grep", 2, 16)]
    assert sorted(read) == ["a", "b", "b"]
    cli.command("forget", "--session", "a")
    assert ranking() == [("A loop of grep", 1, 8)]
    Path("otel-agent.toml").write_text('[loops]\nignore = ["grep"]')
    assert problems() == []


def test_two_prompts_that_break_the_cache_are_two_problems(provider, store):
    for session, prompt in enumerate(
        ["You sell bicycles. ", "You sell bicycles. ", "You mend boats. "]
    ):
        with otel_agent.session(str(session)):
            for second in range(3):
                provider.reply(input=5000)
                provider.ask(
                    {"role": "system", "content": f"It is {session}:{second}. {prompt * 500}"},
                    f"{second}?",
                )

    assert [(one["kind"], one["sessions"], one["requests"]) for one in problems()] == [
        ("cache_miss", 2, 4),
        ("cache_miss", 1, 2),
    ]


def test_a_root_span_that_fails_after_its_calls_came_is_a_problem(site):
    call = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "gpt-5"}
    otlp.send(site, otlp.span(2, call, parent=1))
    assert "error" not in [one["kind"] for one in problems("--since", "2020-01-01")]

    otlp.send(site, otlp.span(1, {}, until=3, status={"code": 2, "message": "TimeoutError: late"}))

    titles = [one["title"] for one in problems("--since", "2020-01-01")]
    assert "An unnamed agent ends in TimeoutError" in titles


def test_a_problem_goes_with_the_chat_that_it_rested_on(provider, store, site):
    for user, time in (("ann", "09:00"), ("bob", "09:01")):
        with otel_agent.session("shared", user=user):
            agent = Agent(provider, system=f"It is {time}. " + "Be exact. " * 3000)
            agent.user(f"a question of {user}").answer(input=6000)
    assert [one["kind"] for one in problems()] == ["cache_miss"]

    cli.command("forget", "--user", "ann")

    assert problems() == []
    assert site.data("/chats")["chats"][0]["findings"] == []


def test_a_change_by_another_program_is_noticed(provider, store, site):
    loop(provider, "a")
    assert ranking() == [("A loop of grep", 1, 8)]

    store.query("UPDATE tool_calls SET tool_name = 'find'")

    assert ranking() == [("A loop of find", 1, 8)]
    assert site.data("/chats")["chats"][0]["findings"][0]["message"] == "A loop of find"


def test_a_long_session_is_checked_in_parts(provider, store, monkeypatch):
    monkeypatch.setattr("otel_agent.analysis.session.chat_in_session.MAX_CHATS", 2)
    monkeypatch.setattr("otel_agent.analysis.session.parts.CHATS_IN_A_PART", 2)
    for count in (3, 5):
        while len(provider.requests) < 8 * count:
            loop(provider, "server")
        assert ranking() == [("A loop of grep", count, 8 * count)]


def test_a_page_that_is_not_done_says_so_and_goes_on(provider, store, site, monkeypatch):
    monkeypatch.setattr("otel_agent.web.views._checking_seconds", lambda _: 1e-9)
    for name in "abc":
        loop(provider, name)

    looks = [site.words("/problems") for _ in range(3)]

    assert ["2 chats of this period are still" in looks[0], "still being checked" in looks[2]] == [
        True,
        False,
    ]
    assert "3 requests in 3 sessions" in looks[2]


@pytest.mark.sqlite_only
def test_it_leaves_the_store_alone_and_keeps_no_text(provider, store, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    loop(provider, "private-session")
    before = (store.chats(), store.dump())

    assert len(problems()) == 1

    (kept,) = (tmp_path / "cache").rglob("*.sqlite")
    assert (store.chats(), store.dump()) == before
    assert b"private" not in kept.read_bytes()
    monkeypatch.setenv("XDG_CACHE_HOME", str(kept))  # where no folder can be made
    assert len(problems()) == 1


def test_unknown_costs_are_flagged_and_a_sub_agent_is_not_blamed(provider, store):
    with otel_agent.chat("lead"):
        agent = Agent(provider).user("go")
        for _ in range(7):
            agent.use("grep", {}, [])
        agent.options["model"] = "home-made"
        agent.answer()
        with otel_agent.chat("innocent"):
            provider.ask()

    (found,) = (one for one in problems() if one["kind"] == "loop")
    assert found["unpriced_requests"] == 1
    assert problems("--where", "agent=innocent") == []


@pytest.mark.sqlite_only
def test_a_damaged_cache_is_made_again(provider, store, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    loop(provider, "a")
    before = ranking()
    (kept,) = (tmp_path / "cache").rglob("*.sqlite")

    kept.write_bytes(kept.read_bytes()[:5000])

    assert ranking() == ranking() == before
