"""Times as people type and read them, in their zone. The store has them in UTC."""

import contextlib
import re
import zoneinfo
from datetime import UTC, date, datetime, timedelta, timezone, tzinfo
from typing import Any

from msgspec import Struct, structs

from otel_agent.store.read.periods import in_zone

_TIME_FIELDS = ("ts", "since", "until", "before", "bucket")
_DAYS_BACK = {"today": 0, "yesterday": 1}
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_AGE = re.compile(
    r"(\d{1,9}(?:\.\d+)?) ?(s|(?-i:m)|h|d|w|(?:sec|second|min|minute|hour|day|week)s?)(?: ago)?",
    re.IGNORECASE,
)


def zone_named(name: str) -> tzinfo:
    """Raises ValueError."""
    if (name := name.strip()).upper() in ("UTC", "ETC/UTC", "Z"):
        return UTC
    with contextlib.suppress(LookupError, ValueError, OSError):
        return zoneinfo.ZoneInfo(name)
    for known in zoneinfo.available_timezones():
        if known.lower() == name.lower().replace(" ", "_"):
            return zoneinfo.ZoneInfo(known)
    raise ValueError(
        f'"{name[:60]}" is not the name of a time zone, such as UTC, Europe/Berlin or America/New_York'
    )


def machine_zone() -> tzinfo:
    """If the machine does not name one, as with TZ=JST-9, its offset of today."""
    import tzlocal

    with contextlib.suppress(LookupError, ValueError, OSError):
        return zone_named(tzlocal.get_localzone_name() or "")
    local = datetime.now().astimezone()
    return timezone(offset) if (offset := local.utcoffset()) else UTC


def clock(ts: str, zone: tzinfo) -> str:
    """As in 2026-01-31 09:00:00. What is no time stays as it is."""
    found = in_zone(ts, zone)
    return (found.isoformat() if found else ts)[:19].replace("T", " ")


def localized(value: Any, zone: tzinfo) -> Any:
    """A report with its times in that zone. Recorded values, which are never Structs, stay as they are."""
    if zone is UTC or not isinstance(value, Struct | list):
        return value
    if isinstance(value, list):
        return [localized(item, zone) for item in value]
    changes = {}
    for name, item in structs.asdict(value).items():
        found = in_zone(item, zone) if name in _TIME_FIELDS and type(item) is str else None
        changes[name] = found.isoformat(timespec="milliseconds") if found else localized(item, zone)
    return structs.replace(value, **changes)


def moment(text: str, zone: tzinfo = UTC, *, end: bool = False) -> str:
    """A timestamp from an age, a date or a time; in `zone` unless it says otherwise. Raises ValueError.

    As an `end`, a date includes its day.
    """
    text = text.strip()
    try:
        if age := _AGE.fullmatch(text):
            found = datetime.now(UTC) - timedelta(**{_UNITS[age[2][0].lower()]: float(age[1])})
        elif len(text) <= 10:
            back = _DAYS_BACK.get(text.lower())
            day = (
                date.fromisoformat(text)
                if back is None
                else datetime.now(zone).date() - timedelta(days=back)
            )
            found = datetime.combine(day, datetime.min.time()) + timedelta(days=end)
        else:
            found = datetime.fromisoformat(text.upper())
        found = found.replace(tzinfo=found.tzinfo or zone).astimezone(UTC)
    except (ValueError, OverflowError):
        raise ValueError(
            f'"{text}" is not an age such as 7d or 12h, or a time such as today, 2026-01-31 or 2026-01-31T09:00'
        ) from None
    return found.isoformat(timespec="milliseconds").replace("+00:00", "Z")
