"""Reading a file of JSON lines that may be damaged, or still being written."""

import math
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

from otel_agent.protocols import lenient_json
from otel_agent.protocols.lenient_json import Object

MAX_LINE_CHARACTERS = 32 << 20
_YEARS = range(1971, 2200)


class Lines:
    """Yields the objects of a file, and notes the number of each line that it had to skip."""

    def __init__(self, path: Path, max_damaged: float = math.inf) -> None:
        self._path = path
        self._max_damaged = max_damaged
        self.damaged: list[int] = []
        self.characters_read = 0

    def __iter__(self) -> Iterator[Object]:
        """Raises OSError."""
        for number, text in enumerate(self._texts(), 1):
            if not text.strip():
                continue
            line = lenient_json.decode(text)
            if type(line) is dict:
                yield line
            elif text.endswith("\n"):  # otherwise the rest of it is yet to be written
                self.damaged.append(number)
                if len(self.damaged) > self._max_damaged:
                    return

    def _texts(self) -> Iterator[str]:
        with self._path.open(encoding="utf-8-sig", errors="replace") as file:
            is_too_long = False
            while text := file.readline(MAX_LINE_CHARACTERS):
                self.characters_read += len(text)
                if not text.endswith("\n") and len(text) == MAX_LINE_CHARACTERS:
                    is_too_long = True
                elif is_too_long:
                    is_too_long = False
                    yield "too long\n"
                else:
                    yield text


def time_of(line: Object) -> int | None:
    """Return the time of a line in nanoseconds, or None if it has none."""
    try:
        moment = datetime.fromisoformat(lenient_json.text(line.get("timestamp")))
    except ValueError:
        return None
    if moment.year not in _YEARS:
        return None
    return round(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 1e6) * 1000
