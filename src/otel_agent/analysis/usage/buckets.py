"""The hours or days that a chart of a period has."""

import time
from datetime import datetime
from typing import Literal

from msgspec import Struct

from otel_agent.store.db.rows import epoch_ms, timestamp
from otel_agent.store.read.filters import Period

Size = Literal["hour", "day"]

_HOUR_MS = 3_600_000
_TICK_MS = _HOUR_MS // 4  # every zone's hours begin at a quarter
_LAST_MS = 253_370_764_800_000  # the start of the year 9999
_MAX_HOURS = 72
_LEAST, _MOST = 24, 1100


class Bucket(Struct):
    key: str
    since: str
    until: str


def covering(
    period: Period, first: str, last: str, size: Size | None = None
) -> tuple[Size, list[Bucket]]:
    """`first` and `last` are the times of the data. Quiet stretches count too, and there are enough to make a chart."""
    first_ms, last_ms = epoch_ms(first), epoch_ms(last)
    start_ms = epoch_ms(period.since) if period.since else first_ms
    if start_ms < first_ms - _MOST * 24 * _HOUR_MS // 10:  # such as since=1970-01-01
        start_ms = first_ms
    if period.since:
        last_ms = max(
            last_ms,
            min(time.time_ns() // 10**6, epoch_ms(period.until) - 1 if period.until else _LAST_MS),
        )
    if size != "day":
        size = (
            "hour"
            if last_ms - start_ms <= (_MOST - 2 if size else _MAX_HOURS) * _HOUR_MS
            else "day"
        )
    longest_ms = 25 * _HOUR_MS if size == "day" else _HOUR_MS
    until_ms = _start_ms(_start_ms(last_ms, size, period) + longest_ms, size, period)
    found: list[Bucket] = []
    while (
        until_ms > 0
        and len(found) <= _MOST
        and (until_ms > start_ms or (len(found) < _LEAST and not period.since))
    ):
        since_ms = max(0, _start_ms(until_ms - 1, size, period))
        since, until = timestamp(since_ms * 10**6), timestamp(until_ms * 10**6)
        found.append(Bucket(period.name_of(since, size), since, until))
        until_ms = since_ms
    return size, found[::-1]


def _start_ms(at_ms: int, size: Size, period: Period) -> int:
    """Of the day or the hour in the period's zone."""
    at_ms = min(max(0, at_ms), _LAST_MS)
    if size == "day":
        local = datetime.fromtimestamp(at_ms // 1000, period.zone)
        return int(local.replace(hour=0, minute=0, second=0, fold=0).timestamp()) * 1000
    # Clocks may change in the middle of an hour.
    ticks = (at_ms // _TICK_MS * _TICK_MS - back * _TICK_MS for back in range(4))
    names = {tick: period.name_of(timestamp(max(0, tick) * 10**6), size) for tick in ticks}
    return min(tick for tick, name in names.items() if name == names[max(names)])
