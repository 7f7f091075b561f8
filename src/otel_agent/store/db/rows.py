"""Values as the tables hold them."""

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

# The messages that a chat takes from its calls, as `llm_chats.borrows` lists them
BORROWS_ALL = "system user assistant"
# The outcomes of a call that has not ended, and of one that never will
RUNNING, INTERRUPTED = "running", "interrupted"


class Origin(enum.Enum):
    """Who made the span behind a row. The column `scope` tells."""

    OTEL_AGENT = "an empty scope"
    LIBRARY = "another instrumentation's name"
    NO_SPAN = "NULL, as in a stand-in chat or a row of RA-H's"

    @staticmethod
    def of(scope: str | None) -> "Origin":
        return Origin.LIBRARY if scope else Origin.NO_SPAN if scope is None else Origin.OTEL_AGENT


class Rows(Struct):
    """A batch, by table."""

    chats: dict[Key, Row] = {}
    tools: dict[Key, Row] = {}
    calls: dict[Key, Row] = {}
    others: dict[Key, Row] = {}
    scores: dict[Key, Row] = {}
    contents: dict[Key, CallContent] = {}
    received_traces: set[str] = set()  # those with spans that were not recorded here
    awaited_chats: dict[Key, Row] = {}  # named by such spans, and perhaps still running
    proxy_chats: set[Key] = set()  # the chats of spans that our proxy made
    fetched: list[tuple[Row, CallContent | None]] = []  # the ends of background responses
    unnamed_session: str | None = None  # given to spans that name none
    redact: Callable[[str], str] = str


@functools.lru_cache(maxsize=16)
def _second(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))


def timestamp(ns: int) -> str:
    seconds, rest = divmod(ns, 1_000_000_000)
    return f"{_second(seconds)}.{rest // 1_000_000:03}Z"


def epoch_ms(ts: str) -> int:
    """0 if another writer left something that is no time."""
    try:
        moment = datetime.fromisoformat(ts)
    except (TypeError, ValueError):
        return 0
    return round((moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp() * 1000)


def text(value: object) -> str | None:
    """Without what some database refuses: NUL, and half a surrogate pair."""
    if value is None:
        return None
    string = value if type(value) is str else str(value)
    if not string.isascii():
        string = string.encode(errors="replace").decode()
    return string.replace("\0", "\N{SYMBOL FOR NULL}")


def latency(us: int) -> Row:
    return {"latency_ms": (us + 500) // 1000, "latency_extra_us": (us + 500) % 1000 - 500}


def whole(value: object, scale: int = 1) -> int | None:
    if type(value) is str and value.isdecimal() and len(value) < 19:
        value = int(value)
    return (
        round(value * scale)
        if isinstance(value, int | float) and abs(value * scale) < 1 << 62
        else None
    )
