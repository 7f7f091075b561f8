"""Figures over time, and the chats behind them."""

import html
import random
import re
import statistics
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest

import otel_agent
from otel_agent.analysis.usage import buckets
from otel_agent.analysis.usage.trends import percentile
from otel_agent.store.read.periods import Period
from support import cli

pytestmark = pytest.mark.both_stores

DAY = 86_400


def chat(provider, clock, seconds, *models, helper="shop", fails=False, cached=0):
    try:
        with otel_agent.chat(helper):
            for model in models or ["gpt-5"]:
                provider.reply(cached=cached)
                provider.ask(f"{seconds} s", model=model)
            clock.wait(seconds)
            assert not fails
    except AssertionError:
        pass


@pytest.fixture
def two_days(provider, store, clock):
    clock.wait(-(clock.ns / 1e9 % DAY) - 2 * DAY + 3600)
    chat(provider, clock, 2)
    clock.wait(DAY)
    chat(provider, clock, 1, cached=100)
    chat(provider, clock, 3, fails=True, helper=None)
    chat(provider, clock, 11, "gpt-5", "gpt-5-mini")
    clock.wait(DAY - 3600)


def test_yesterday_against_the_day_before(two_days, site):
    found = site.data(
        "/analytics", since="yesterday", until="yesterday", split="model", bucket="day"
    )["trends"]

    now, (day,) = found["total"]["now"], found["total"]["over_time"]
    assert (now["llm_calls"], now["error_rate"], now["cache_hit_rate"]) == (4, 0.333333, 0.25)
    assert (now["median_ms"], now["p95_ms"], now["cost_usd"], day["cost_usd"]) == (
        3000,
        10_200,
        0.0009275,
        0.0009275,
    )
    change = found["total"]["change"]
    assert (change["llm_calls"], change["median_ms"], change["error_rate"]) == (3, 0.5, 0.3333)
    lines = [
        (line["key"], line["now"]["chats"], line["now"]["cost_usd"], line["now"]["median_ms"])
        for line in found["lines"]
    ]
    assert lines == [("gpt-5", 3, 0.0008625, 3000), ("gpt-5-mini", 1, 0.000065, 11_000)]
    assert (
        cli.data("trends", "--since", "yesterday", "--until", "yesterday", "--by", "model") == found
    )


def test_a_short_period_has_its_spend_per_day(two_days, site):
    found = site.data("/analytics")

    days = found["days"]["groups"]
    assert found["bucket"] == "hour"
    assert [day["cost_usd"] for day in days] == [0.000325, 0.0009275]


def test_a_figure_leads_to_its_chats(two_days, site):
    def behind(pattern):
        page = site.get("/evals/analytics?since=yesterday&until=yesterday&where=model=gpt-5").text
        address = html.unescape(re.search(pattern, page, re.S)[1]).replace(
            "/evals/", "/evals/api/chats"
        )
        return [one["user_message"] for one in site.get(address).json()["chats"]]

    assert behind(r'id="chart-error_rate".*?href="(.*?)"') == ["3 s"]
    assert behind(r'id="chart-p95_ms".*?href="(.*?)"') == ["11 s", "3 s", "1 s"]
    assert behind(r'href="([^"]*)"[^>]*>none<') == ["3 s"]


def test_the_tool_that_fails_most_is_never_left_out(provider, store, site):
    for number in range(20):
        with otel_agent.chat():
            otel_agent.annotate(user_message=f"chat {number}")
            for _ in range(1 + (number > 0)):
                otel_agent.traced_tool(name=f"tool{number}")(lambda good: {"success": good})(
                    number > 0
                )

    def tools(**query):
        (part,) = (
            part for part in site.data("/analytics", **query)["breakdowns"] if part["by"] == "tool"
        )
        return [group["key"] for group in part["groups"]]

    assert tools()[-1] == "tool0"
    assert tools(tools="failures")[0] == "tool0"
    assert [
        site.requests(where=one) for one in ("tool=tool7", "failed_tool=tool0", "failed_tool=tool7")
    ] == [
        ["chat 7"],
        ["chat 0"],
        [],
    ]


def test_percentiles_agree_with_the_standard_library():
    dice = random.Random(17)
    for _ in range(200):
        values = sorted(dice.randrange(10**5) for _ in range(dice.randint(2, 60)))
        cuts = statistics.quantiles(values, n=20, method="inclusive")
        assert (percentile(values, 0.5), percentile(values, 0.95)) == pytest.approx(
            (cuts[9], cuts[18]), abs=0.051
        )


def test_today_is_set_against_the_same_hours_of_yesterday_when_the_clocks_change():
    today = Period("2026-03-29T22:00:00.000Z", zone=ZoneInfo("Europe/Berlin"))

    before = today.before(datetime(2026, 3, 30, 7, tzinfo=UTC))

    assert (before.since, before.until) == ("2026-03-28T23:00:00.000Z", "2026-03-29T07:00:00.000Z")


@pytest.mark.parametrize(
    "zone", ["Pacific/Chatham", "Australia/Lord_Howe", "Asia/Kolkata", "Europe/Berlin"]
)
@pytest.mark.parametrize("day", ["2026-04-04", "2026-09-26", "2026-10-03", "2026-10-25"])
def test_every_moment_is_in_the_bucket_of_its_name(zone, day):
    period = Period(zone=ZoneInfo(zone))
    moments = [
        f"{day}T{hour:02}:{minute:02}:00.000Z" for hour in range(24) for minute in (0, 20, 35, 50)
    ]

    _, found = buckets.covering(period, moments[0], moments[-1])

    for moment in moments:
        assert [one.key for one in found if one.since <= moment < one.until] == [
            period.name_of(moment, "hour")
        ]
