"""Days and times in the reader's zone."""

import random
import time
from collections import Counter
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
import tzlocal

from support import cli, otlp

pytestmark = pytest.mark.both_stores

CALL = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "gpt-5"}


def chats_at(site, times):
    stamps = [int(moment.timestamp()) * 10**9 for moment in times]
    otlp.send(
        site,
        *(
            otlp.span(1, CALL, trace=n, startTimeUnixNano=ns, endTimeUnixNano=ns)
            for n, ns in enumerate(stamps, 1)
        ),
    )


def hourly(site, start, hours):
    chats_at(
        site, [datetime.fromisoformat(start) + timedelta(hours=number) for number in range(hours)]
    )


def counts(*arguments):
    return {group["key"]: group["chats"] for group in cli.data("usage", *arguments)["groups"]}


@pytest.mark.parametrize(
    ("start", "day", "hours"), [("2026-03-27", "2026-03-29", 23), ("2026-10-23", "2026-10-25", 25)]
)
def test_a_day_on_which_the_clocks_change(site, start, day, hours):
    hourly(site, f"{start}T00:00Z", 100)

    assert counts("--by", "day", "--tz", "Europe/Berlin")[day] == hours
    assert counts("--by", "day")[day] == 24
    by_hour = counts("--by", "hour", "--tz", "europe/berlin", "--since", day, "--until", day)
    assert len(by_hour) == hours
    assert sorted(by_hour, key=datetime.fromisoformat) == list(by_hour)
    (point,) = (
        one for one in site.data("/analytics", tz="Europe/Berlin")["over_time"] if one["key"] == day
    )
    assert (point["chats"], point["since"][:19]) == (hours, f"{day}T00:00:00")
    assert len(site.data("/chats", since=point["since"], until=point["until"])["chats"]) == hours


@pytest.mark.parametrize(
    "zone", ["Asia/Kathmandu", "America/Santiago", "Australia/Lord_Howe", "Pacific/Kiritimati"]
)
def test_each_chat_counts_for_its_own_day(site, zone):
    rng, starts = (
        random.Random(zone),
        [datetime.fromisoformat(f"2026-{day}T00:00Z") for day in ("04-03", "09-04")],
    )
    times = [rng.choice(starts) + timedelta(minutes=rng.randrange(4 * 24 * 60)) for _ in range(150)]
    chats_at(site, times)

    expected = Counter(str(moment.astimezone(ZoneInfo(zone)).date()) for moment in times)
    assert counts("--by", "day", "--tz", zone) == expected
    for asked in ("UTC", zone, zone):  # the server keeps each day's sums
        points = site.data("/analytics", tz=asked)["over_time"]
    assert {point["key"]: point["chats"] for point in points if point["chats"]} == expected


@pytest.mark.parametrize("command", ["usage", "trends", "sessions"])
def test_a_date_selects_the_same_chats_with_and_without_json(site, monkeypatch, command):
    hourly(site, "2026-01-31T23:30Z", 1)  # which is 1 February in Tokyo
    monkeypatch.delenv("TZ", raising=False)
    monkeypatch.setattr(tzlocal, "get_localzone_name", lambda: "Asia/Tokyo")

    def chats(*period):
        found = cli.data(command, *period)
        if command == "sessions":
            return sum(session["chats"] for session in found["sessions"])
        return found["total"].get("now", found["total"])["chats"]

    assert chats("--since", "2026-02-01") == 1
    assert chats("--since", "2026-02-01T08:31") == 0
    assert cli.data("usage", "--since", "2026-02-01")["since"] == "2026-01-31T15:00:00.000Z"


def test_a_zone_that_is_only_an_offset(site, monkeypatch):
    hourly(site, "2026-01-31T23:30Z", 1)

    with monkeypatch.context() as patched:
        patched.setenv("TZ", "JST-9")
        time.tzset()
        days = cli.text("usage", "--by", "day")
    time.tzset()

    assert "2026-02-01" in days


def test_people_get_their_zone_and_programs_get_utc(site, monkeypatch):
    hourly(site, "2026-01-31T23:30Z", 1)
    monkeypatch.delenv("TZ", raising=False)
    monkeypatch.setattr(tzlocal, "get_localzone_name", lambda: "Asia/Tokyo")
    site.cookies.set("otel_agent_tz", "Asia/Tokyo")

    for shown in (
        cli.text("usage", "--by", "day"),
        cli.text("sessions"),
        cli.text("info"),
        site.words("/chats/1"),
    ):
        assert "2026-02-01" in shown
        assert "Asia/Tokyo" in shown
    assert "2026-02-01," in cli.text("usage", "--by", "day", "--csv")
    assert (
        cli.data("info")["ts"]
        == site.data("/chats")["chats"][0]["ts"]
        == "2026-01-31T23:30:00.000Z"
    )
    assert cli.data("info", "--tz", "Asia/Tokyo")["ts"] == "2026-02-01T08:30:00.000+09:00"
    assert "2026-01-31 18:30:00 America/New_York" in site.words("/chats/1", tz="America/New_York")


@pytest.mark.sqlite_only
@pytest.mark.parametrize("zone", ["Mars/Olympus", "../../etc/passwd", "Europe", "+02:00"])
def test_what_is_no_zone(site, zone):
    assert "not the name of a time zone" in cli.refusal("usage", "--tz", zone)
    assert "not the name of a time zone" in site.words("/", 400, tz=zone)
