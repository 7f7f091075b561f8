"""Values as the tables hold them, and a batch of rows that is about to be written."""

import enum
import functools
import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from msgspec import Struct

from otel_agent.spans import CallContent

Row = dict[str, Any]
Key = tuple[str, str]  # trace id, span id

# Another library's span for a chat may lack some of its three messages, which we then copy from the
# chat's calls. The column `borrows` lists their roles. This is its value when all are copied.
BORROWS_ALL = "system user assistant"

# The columns that say what a call used and cost. They are only ever copied together.
BILL_COLUMNS = (
    "input_tokens",
    "output_tokens",
    "cache_read_tokens",
    "cache_write_tokens",
    "reasoning_tokens",
    "estimated_cost_usd",
    "cache_saved_usd",
    "input_price",
    "cache_read_price",
    "unpriced",
)

# The outcomes of a call that has not ended, and of one that never will
RUNNING = "running"
INTERRUPTED = "interrupted"

MAX_INTEGER = 1 << 62  # safely within a 64-bit column


class Origin(enum.Enum):
    """Who made the span behind a row. The column `scope` tells."""

    OTEL_AGENT = enum.auto()  # the scope is empty
    LIBRARY = enum.auto()  # the scope names another instrumentation
    NO_SPAN = enum.auto()  # the scope is NULL, as for a chat that holds calls without an agent

    @staticmethod
    def of(scope: str | None) -> "Origin":
        if scope is None:
            return Origin.NO_SPAN
        if scope:
            return Origin.LIBRARY
        return Origin.OTEL_AGENT


def _unchanged(text: str) -> str:
    return text


class Rows(Struct):
    """A batch of rows by table, with what the writer needs to know about them."""

    chats: dict[Key, Row] = {}
    tools: dict[Key, Row] = {}
    calls: dict[Key, Row] = {}
    others: dict[Key, Row] = {}
    scores: dict[Key, Row] = {}
    contents: dict[Key, CallContent] = {}  # the request and the response of each call

    # Chats that proved to be steps of another, each with that one
    absorbed: dict[Key, Key] = {}
    # The traces with spans that came from another library or another process
    received_traces: set[str] = set()
    # A first row for each chat that a received step names, in case its own span never arrives
    awaited_chats: dict[Key, Row] = {}
    # The chats of the spans that our proxy made
    proxy_chats: set[Key] = set()
    # Answers that were fetched for background calls, which another process may have started
    fetched: list[tuple[Row, CallContent | None]] = []
    # The session that was given to spans that name none
    unnamed_session: str | None = None
    # Removes secrets from any text that the writer adds
    redact: Callable[[str], str] = _unchanged


@functools.lru_cache(maxsize=16)
def _whole_second(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))


def timestamp(ns: int) -> str:
    """Write a time as the store does, such as 2026-01-31T09:00:00.000Z."""
    seconds, rest = divmod(ns, 1_000_000_000)
    return f"{_whole_second(seconds)}.{rest // 1_000_000:03}Z"


def epoch_ms(ts: str) -> int:
    """Read a stored time. It is 0 if another writer left something that is no time."""
    try:
        moment = datetime.fromisoformat(ts)
    except (TypeError, ValueError):
        return 0
    if moment.tzinfo is None:
        moment = moment.replace(tzinfo=UTC)
    return round(moment.timestamp() * 1000)


def start_us(ts: str, extra_us: int | None) -> int:
    """Return a row's start in microseconds, from its columns `ts` and `ts_extra_us`."""
    return epoch_ms(ts) * 1000 + (extra_us or 0)


def duration_us(latency_ms: int | None, extra_us: int | None) -> int:
    """Return a row's latency in microseconds. It is 0 until the row has ended."""
    return (latency_ms or 0) * 1000 + (extra_us or 0)


def latency_columns(us: int) -> Row:
    """Split a latency into whole milliseconds, and the microseconds that those round away."""
    latency_ms = (us + 500) // 1000
    return {"latency_ms": latency_ms, "latency_extra_us": us - latency_ms * 1000}


def as_text(value: object) -> str | None:
    """Return a value as text that every database takes: without NUL, or half a surrogate pair."""
    if value is None:
        return None
    text = str(value)
    if not text.isascii():
        text = text.encode(errors="replace").decode()
    return text.replace("\0", "\N{SYMBOL FOR NULL}")


def as_int(value: object, scale: int = 1) -> int | None:
    """Return a number, or its digits, times `scale` as an integer, if a column can hold it."""
    if type(value) is str and value.isdecimal() and len(value) < 19:
        value = int(value)
    if isinstance(value, int | float) and abs(value * scale) < MAX_INTEGER:
        return round(value * scale)
    return None
