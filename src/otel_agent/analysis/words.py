"""Figures in words, the same in findings, in the terminal and on the pages."""

UNKNOWN = "unknown"


def dollars(cost: float | None, unpriced: int = 0) -> str:
    """Small costs keep their digits. A sum that leaves calls out has a plus."""
    if cost is None:
        return UNKNOWN
    size = abs(cost)
    decimals = 2 if size >= 1 or size == 0 else max(4, 2 - int(f"{size:e}".partition("e")[2]))
    return f"{'-' * (cost < 0)}${size:,.{decimals}f}{'+' * bool(unpriced)}"


def number(value: int | None) -> str:
    return UNKNOWN if value is None else f"{value:,}"


def mean(value: float | None) -> str:
    return UNKNOWN if value is None else f"{value:,.{int(value < 100)}f}".removesuffix(".0")


def score(value: float) -> str:
    return f"{value:,.2f}" if abs(value) >= 0.005 or not value else f"{value:.1g}"


def growth(share: float) -> str:
    """Nothing for less than half a percent."""
    return f"{share:+,.0%}" if abs(share) >= 0.005 else ""


def duration(ms: float | None) -> str:
    if ms is None:
        return UNKNOWN
    if ms < 999.5:
        return f"{ms:.0f}ms"
    if ms < 59_950:
        return f"{ms / 1000:.1f}s"
    minutes, seconds = divmod(round(ms / 1000), 60)
    return f"{minutes}m{seconds:02}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02}m"


def size(length: int) -> str:
    if length < 1000:
        return count(length, "byte")
    return f"{length / 1000:,.1f} kB" if length < 999_950 else f"{length / 1e6:,.1f} MB"


def change(name: str, value: float) -> str:
    """A rate's is in percentage points."""
    return f"{100 * value:+.1f} pt" if name.endswith("_rate") else growth(value) or "0%"


def percent(share: float) -> str:
    """Only all is 100%, and only nothing is 0%."""
    rounded = round(100 * share)
    return (
        f"{100 * share:.2g}%"
        if 0 < share < 0.01
        else "99%"
        if rounded == 100 and share < 1
        else f"{rounded}%"
    )


def count(how_many: int, noun: str) -> str:
    return f"{how_many:,} {noun}{'s' * (how_many != 1)}"


def a_or_an(name: str) -> str:
    return f"{'an' if name[:1].lower() in 'aeio' else 'a'} {name}"


def times(how_many: int) -> str:
    return {1: "once", 2: "twice"}.get(how_many, f"{how_many:,} times")


def excerpt(text: str | None, most: int = 60) -> str:
    line = " ".join((text or "")[: 20 * most].split())
    return line if len(line) <= most else f"{line[: most - 3]}..."


def shortened(text: str, most: int) -> str:
    """Unlike an excerpt, it keeps its lines."""
    return text if len(text) <= most else f"{text[:most]}..."


def whole_percent(share: float) -> str:
    """Write a share that may be over 1. It is rounded down, so that 100% means all of it."""
    return f"{int(round(100 * share, 6)):,}%"
