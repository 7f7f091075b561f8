"""The profile of a period, on the command line and on the pages."""

import pytest

import otel_agent
from otel_agent.analysis.pages import analytics, profiles
from otel_agent.analysis.profile import periods
from otel_agent.web import views
from support import cli
from support.metered import ClaudeAgent, MeteredClaude, tool, words

pytestmark = pytest.mark.both_stores

DAY = 86_400


def task(provider, session, agent="coder", size=2000, user=None):
    with otel_agent.session(session, user=user), otel_agent.chat(agent):
        claude = ClaudeAgent(provider, tools=[tool("read")]).user(f"task of {session}")
        claude.use("read", words(size)).use("read", "ok").answer()


def costs(profile):
    return {(source["kind"], source["name"]): source["cost_usd"] for source in profile["sources"]}


def test_a_period_is_the_sum_of_its_chats(provider, store, clock):
    clock.wait(-10 * DAY)
    task(provider, "old")
    clock.wait(9 * DAY)
    task(provider, "one", user="ann")
    task(provider, "two", size=5000)

    week = cli.data("profile", "--since", "7d", "--what-if", "cap-results=100")
    one, two = (
        cli.data("profile", name, "--what-if", "cap-results=100") for name in ("one", "two")
    )

    assert week["cost_usd"] == cli.data("usage", "--since", "7d")["total"]["cost_usd"]
    assert costs(week) == pytest.approx(
        {key: costs(one)[key] + costs(two)[key] for key in costs(one)}
    )
    capped = one["what_if"]["cost_usd"] + two["what_if"]["cost_usd"]
    assert week["what_if"]["cost_usd"] == pytest.approx(capped)
    assert week["messages"][0] == two["messages"][0]
    assert costs(cli.data("profile", "--where", "user=ann")) == pytest.approx(costs(one))
    assert "no chats that match" in cli.text("profile", "--where", "user=nobody")
    assert "take no SESSION" in cli.refusal("profile", "one", "--since", "7d")


def test_a_second_look_reads_only_what_has_changed(provider, store, monkeypatch):
    summarized = []
    real = periods.summarize

    def summarize(ledger, chats, division):
        summarized.append(ledger.session.id)
        return real(ledger, chats, division)

    monkeypatch.setattr(periods, "summarize", summarize)
    task(provider, "one", user="ann")
    first = cli.data("profile", "--since", "1d")["cost_usd"]
    task(provider, "two")

    assert cli.data("profile", "--since", "1d")["cost_usd"] == pytest.approx(2 * first)
    cli.command("forget", "--user", "ann")
    assert cli.data("profile", "--since", "1d")["cost_usd"] == pytest.approx(first)
    assert summarized == ["one", "two"]


def test_sessions_of_one_call_each_would_share_the_cache(provider, store):
    for ttl, user in ((None, "before"), ("5m", "after")):
        server = MeteredClaude()
        for number in range(8):
            with otel_agent.session(f"{user}-{number}", user=user):
                agent = ClaudeAgent(provider, system=words(3000), ttl=ttl, claude=server)
                agent.options.pop("cache_control", None)
                agent.user(f"rate review {number}").answer()

    predicted = cli.data("profile", "--where", "user=before", "--what-if", "cache=on")["what_if"]
    real = cli.data("profile", "--where", "user=after")["cost_usd"]

    assert predicted["cost_usd"] == pytest.approx(real, rel=0.03)
    (problem,) = cli.data("diagnose", "--since", "1d")["problems"]
    assert problem["kind"] == "cache_off"


def test_analytics_has_a_profile_for_each_agent(provider, store, site):
    task(provider, "one", agent="coder", size=9000)
    task(provider, "two", agent="writer")

    page = site.data("/analytics")

    assert [one["agent"] for one in page["profiles"]] == ["coder", "writer"]
    of_the_coder = cli.data("profile", "--where", "agent=coder")
    assert page["profiles"][0]["profile"]["sources"] == of_the_coder["sources"]
    assert page["profiles"][0]["profile"]["savings"] == of_the_coder["savings"]
    (tools,) = (table for table in page["breakdowns"] if table["by"] == "tool")
    assert tools["groups"] == cli.data("usage", "--by", "tool")["groups"]


def test_the_kept_picture_of_a_long_run_follows_the_store(provider, store, site, monkeypatch):
    monkeypatch.setattr(profiles, "_CALLS_OF_A_LONG_RUN", 1)
    for tasks in (1, 2):
        task(provider, "one")
        for _ in range(2):
            assert len(site.data("/sessions/one")["money"]["columns"]) == 3 * tasks


def test_a_look_that_runs_out_of_time_shows_no_figure_and_the_next_goes_on(
    provider, store, site, clock, monkeypatch
):
    monkeypatch.setattr(analytics, "_CALLS_READ_WITHOUT_A_LIMIT", 0)
    monkeypatch.setattr(views, "_JSON_SECONDS", 1e-9)
    clock.wait(-4 * DAY)
    for day in range(3):
        task(provider, f"day-{day}")
        clock.wait(DAY)

    looks = [site.data("/analytics") for _ in range(20)]

    (tools,) = (table for table in looks[0]["breakdowns"] if table["by"] == "tool")
    assert looks[0]["profiling_at"]
    assert looks[0]["profiles"] == []
    assert tools["groups"][0]["cost_usd"] is None
    assert looks[-1]["profiling_at"] is None
    assert looks[-1]["profiles"][0]["profile"]["cost_usd"] == looks[-1]["total"]["cost_usd"]
