"""Figures in words, the same in findings, in the terminal and on the pages."""

from collections.abc import Sequence

UNKNOWN = "unknown"


def dollars(cost: float | None, unpriced: int = 0) -> str:
    """Write a cost. Small ones keep their digits, and a sum that leaves calls out has a plus."""
    if cost is None:
        return UNKNOWN
    amount = abs(cost)
    decimals = 2
    if 0 < amount < 1:
        exponent = int(f"{amount:e}".partition("e")[2])
        decimals = max(4, 2 - exponent)  # at least three significant digits
    text = f"${amount:,.{decimals}f}"
    if cost < 0:
        text = f"-{text}"
    if unpriced:
        text += "+"
    return text


def number(value: int | None) -> str:
    if value is None:
        return UNKNOWN
    return f"{value:,}"


def mean(value: float | None) -> str:
    """Write a mean, with one decimal if it is under 100."""
    if value is None:
        return UNKNOWN
    if value < 100:
        return f"{value:,.1f}".removesuffix(".0")
    return f"{value:,.0f}"


def score(value: float) -> str:
    """Write a score with two decimals, or with more if it would look like zero."""
    if value == 0 or abs(value) >= 0.005:
        return f"{value:,.2f}"
    return f"{value:.1g}"


def growth(share: float) -> str:
    """Write a relative change with its sign, or nothing for less than half a percent."""
    if abs(share) >= 0.005:
        return f"{share:+,.0%}"
    return ""


def duration(ms: float | None) -> str:
    """Write a duration as in 850ms, 1.5s, 2m05s or 1h30m."""
    if ms is None:
        return UNKNOWN
    if ms < 999.5:
        return f"{ms:.0f}ms"
    if ms < 59_950:
        return f"{ms / 1000:.1f}s"
    minutes, seconds = divmod(round(ms / 1000), 60)
    if minutes < 60:
        return f"{minutes}m{seconds:02}s"
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h{minutes:02}m"


def size(length: int) -> str:
    """Write a number of bytes."""
    if length < 1000:
        return count(length, "byte")
    if length < 999_950:
        return f"{length / 1000:,.1f} kB"
    return f"{length / 1e6:,.1f} MB"


def change(name: str, value: float) -> str:
    """Write the change in a named figure. That of a rate is in percentage points."""
    if name.endswith("_rate"):
        return f"{100 * value:+.1f} pt"
    return growth(value) or "0%"


def percent(share: float) -> str:
    """Write a share. Only all is 100%, and only nothing is 0%."""
    rounded = round(100 * share)
    if 0 < share < 0.01:
        return f"{100 * share:.2g}%"
    if rounded == 100 and share < 1:
        return "99%"
    return f"{rounded}%"


def count(how_many: int, noun: str) -> str:
    """Write a number with its noun, as in "1 call" or "2 calls"."""
    if how_many == 1:
        return f"{how_many:,} {noun}"
    return f"{how_many:,} {noun}s"


def listed(names: Sequence[str], most: int = 10) -> str:
    """Write names as in "a, b and c". Those beyond `most` are only counted."""
    shown = list(names[:most])
    if len(names) > most:
        shown.append(f"{len(names) - most:,} more")
    if len(shown) < 2:
        return "".join(shown)
    return f"{', '.join(shown[:-1])} and {shown[-1]}"


def a_or_an(name: str) -> str:
    if name[:1].lower() in "aeio":
        return f"an {name}"
    return f"a {name}"


def times(how_many: int) -> str:
    return {1: "once", 2: "twice"}.get(how_many, f"{how_many:,} times")


def excerpt(text: str | None, most: int = 60) -> str:
    """Return the start of a text, as one line of at most `most` characters."""
    start = (text or "")[: 20 * most]  # a text may be huge
    line = " ".join(start.split())
    if len(line) <= most:
        return line
    return f"{line[: most - 3]}..."


def shortened(text: str, most: int) -> str:
    """Cut a text after `most` characters. Unlike an excerpt, it keeps its lines."""
    if len(text) <= most:
        return text
    return f"{text[:most]}..."


def whole_percent(share: float) -> str:
    """Write a share that may be over 1. It is rounded down, so that 100% means all of it."""
    return f"{int(round(100 * share, 6)):,}%"
