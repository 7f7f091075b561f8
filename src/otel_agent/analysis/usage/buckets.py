"""The hours, days or months that a chart of a period has."""

import time
from datetime import datetime
from typing import Literal

from msgspec import Struct

from otel_agent.store.db.rows import epoch_ms, timestamp
from otel_agent.store.read.periods import Period

Size = Literal["hour", "day", "month"]

_HOUR_MS = 3_600_000
_DAY_MS = 24 * _HOUR_MS
_QUARTER_MS = _HOUR_MS // 4  # every zone's hours begin at a quarter
_LONGEST_MS = {"hour": _HOUR_MS, "day": _DAY_MS + _HOUR_MS, "month": 31 * _DAY_MS + _HOUR_MS}
_END_OF_TIME_MS = 253_370_764_800_000  # the start of the year 9999

_MIN_BUCKETS = 24  # of a period without a start
_MAX_BUCKETS = 1100
_MAX_HOURS_BY_DEFAULT = 72
_MAX_QUIET_START_MS = 110 * _DAY_MS  # with more, as after since=1970-01-01, we start at the data


class Bucket(Struct):
    key: str
    since: str
    until: str


def covering(
    period: Period, first: str, last: str, size: Size | None = None
) -> tuple[Size, list[Bucket]]:
    """Return the size and the buckets of a chart whose data lies between `first` and `last`.

    Quiet stretches have buckets too. Too many hours become days.
    """
    start_ms = _chart_start_ms(period, epoch_ms(first))
    last_ms = _chart_last_ms(period, epoch_ms(last))
    if size is None or size == "hour":
        max_hours = _MAX_BUCKETS - 2 if size else _MAX_HOURS_BY_DEFAULT
        size = "hour" if last_ms - start_ms <= max_hours * _HOUR_MS else "day"

    last_start_ms = _bucket_start_ms(last_ms, size, period)
    until_ms = _bucket_start_ms(last_start_ms + _LONGEST_MS[size], size, period)
    found: list[Bucket] = []
    while until_ms > 0 and len(found) <= _MAX_BUCKETS:
        has_enough = bool(period.since) or len(found) >= _MIN_BUCKETS
        if until_ms <= start_ms and has_enough:
            break
        since_ms = max(0, _bucket_start_ms(until_ms - 1, size, period))
        since = timestamp(since_ms * 10**6)
        found.append(Bucket(period.name_of(since, size), since, timestamp(until_ms * 10**6)))
        until_ms = since_ms
    return size, found[::-1]


def _chart_start_ms(period: Period, first_ms: int) -> int:
    if period.since and epoch_ms(period.since) >= first_ms - _MAX_QUIET_START_MS:
        return epoch_ms(period.since)
    return first_ms


def _chart_last_ms(period: Period, last_ms: int) -> int:
    """Return the last moment to show. A period with a start is shown up to its end, or to now."""
    if not period.since:
        return last_ms
    end_ms = time.time_ns() // 10**6
    if period.until:
        end_ms = min(end_ms, epoch_ms(period.until) - 1)
    return max(last_ms, end_ms)


def _bucket_start_ms(at_ms: int, size: Size, period: Period) -> int:
    """Return the start of the hour, day or month that a moment lies in, in the period's zone."""
    at_ms = min(max(0, at_ms), _END_OF_TIME_MS)
    if size == "hour":
        return _hour_start_ms(at_ms, period)
    local = datetime.fromtimestamp(at_ms // 1000, period.zone)
    start = local.replace(hour=0, minute=0, second=0, fold=0)
    if size == "month":
        start = start.replace(day=1)
    return int(start.timestamp()) * 1000


def _hour_start_ms(at_ms: int, period: Period) -> int:
    """Go back a quarter at a time, since clocks may change in the middle of an hour."""
    latest = at_ms // _QUARTER_MS * _QUARTER_MS
    quarters = [latest - back * _QUARTER_MS for back in range(4)]
    hours = {ms: period.name_of(timestamp(max(0, ms) * 10**6), "hour") for ms in quarters}
    return min(ms for ms in quarters if hours[ms] == hours[latest])
