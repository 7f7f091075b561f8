"""Times as people type and read them, in their zone. The store has them in UTC."""

import contextlib
import os
import re
import zoneinfo
from datetime import UTC, date, datetime, timedelta, timezone, tzinfo
from typing import Any

from msgspec import Struct, structs

from otel_agent.store.read.periods import in_zone

_TIME_FIELDS = ("ts", "since", "until", "before", "bucket")
_DAYS_BACK = {"today": 0, "yesterday": 1}
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_LONGEST_DATE = len("2026-01-31")
# Matches "7d", "1.5h" and "3 weeks ago". A capital M might mean months, so it is refused.
_AGE = re.compile(
    r"(\d{1,9}(?:\.\d+)?) ?(s|(?-i:m)|h|d|w|(?:sec|second|min|minute|hour|day|week)s?)(?: ago)?",
    re.IGNORECASE,
)


def zone_named(name: str) -> tzinfo:
    """Return the time zone with this name, in any case. Raises ValueError."""
    name = name.strip()
    if name.upper() in ("UTC", "ETC/UTC", "Z"):
        return UTC
    with contextlib.suppress(LookupError, ValueError, OSError):
        return zoneinfo.ZoneInfo(name)
    for known in zoneinfo.available_timezones():
        if known.lower() == name.lower().replace(" ", "_"):
            return zoneinfo.ZoneInfo(known)
    examples = "UTC, Europe/Berlin or America/New_York"
    raise ValueError(f'"{name[:60]}" is not the name of a time zone, such as {examples}')


def machine_zone() -> tzinfo:
    """Return the machine's time zone. If it has no name, as with TZ=JST-9, use today's offset."""
    import tzlocal

    offset = datetime.now().astimezone().utcoffset()
    with contextlib.suppress(LookupError, ValueError, OSError):
        zone = zone_named(tzlocal.get_localzone_name() or "")
        # tzlocal ignores a TZ that is no name.
        if "TZ" not in os.environ or datetime.now(zone).utcoffset() == offset:
            return zone
    if not offset:
        return UTC
    return timezone(offset)


def clock(ts: str, zone: tzinfo) -> str:
    """Write a timestamp as in 2026-01-31 09:00:00. Text that is no time is not converted."""
    local = in_zone(ts, zone)
    if local:
        ts = local.isoformat()
    return ts[:19].replace("T", " ")


def localized(value: Any, zone: tzinfo) -> Any:
    """Return a copy of a report with its times in a zone.

    Recorded values, which are never Structs, stay as they are.
    """
    if zone is UTC or not isinstance(value, Struct | list):
        return value
    if isinstance(value, list):
        return [localized(item, zone) for item in value]
    changes = {}
    for name, item in structs.asdict(value).items():
        local = None
        if name in _TIME_FIELDS and type(item) is str:
            local = in_zone(item, zone)
        if local:
            changes[name] = local.isoformat(timespec="milliseconds")
        else:
            changes[name] = localized(item, zone)
    return structs.replace(value, **changes)


def moment(text: str, zone: tzinfo = UTC, *, end: bool = False) -> str:
    """Turn an age, a date or a time into a timestamp. Raises ValueError.

    The text is taken to be in `zone` unless it has an offset. As an `end`, a date includes its day.
    """
    text = text.strip()
    try:
        parsed = _parse(text, zone, end=end)
        in_utc = parsed.replace(tzinfo=parsed.tzinfo or zone).astimezone(UTC)
    except (ValueError, OverflowError):
        raise ValueError(
            f'"{text}" is not an age such as 7d or 12h, '
            "or a time such as today, 2026-01-31 or 2026-01-31T09:00"
        ) from None
    return in_utc.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _parse(text: str, zone: tzinfo, *, end: bool) -> datetime:
    age = _AGE.fullmatch(text)
    if age:
        amount, unit = age.groups()
        return datetime.now(UTC) - timedelta(**{_UNITS[unit[0].lower()]: float(amount)})
    if len(text) > _LONGEST_DATE:
        return datetime.fromisoformat(text.upper())
    midnight = datetime.combine(_parse_date(text, zone), datetime.min.time())
    if end:
        return midnight + timedelta(days=1)
    return midnight


def _parse_date(text: str, zone: tzinfo) -> date:
    days_back = _DAYS_BACK.get(text.lower())
    if days_back is None:
        return date.fromisoformat(text)
    return datetime.now(zone).date() - timedelta(days=days_back)
