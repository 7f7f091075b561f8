"""Text, tables and progress for a terminal.

Recorded text passes through here, and nothing is left in it that a terminal would act on.
"""

import contextlib
import dataclasses
import itertools
import json
import os
import re
import shutil
import sys
import textwrap
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import click
import msgspec

from otel_agent.analysis import differences
from otel_agent.analysis.words import UNKNOWN
from otel_agent.base.controls import UNICODE_CONTROLS, escape_controls

_UNSAFE_IN_JSON = re.compile(f"[{UNICODE_CONTROLS}]")
_COLORS = {
    "error": "red",
    "interrupted": "yellow",
    "limited": "yellow",
    "running": "cyan",
    UNKNOWN: "yellow",
}
_MIN_WIDTH = 60
_PIPED_WIDTH = 80
_MIN_SHRUNK_WIDTH = 12
_MAX_LINE_CHARACTERS = 2000
_MAX_DIFFERENT_CHARACTERS = 4000  # in one stretch
_COLUMN_GAP = "  "
_ELLIPSIS = "..."
_BAR_WIDTH = 30
_PROGRESS_DELAY_SECONDS = 0.5
_PROGRESS_INTERVAL_SECONDS = 0.1


def one_line(text: str | None) -> str:
    """Return the start of a text as one line, with its control characters spelled out."""
    words = (text or "")[:_MAX_LINE_CHARACTERS].split()
    return escape_controls(" ".join(words))


def width_of(text: str) -> int:
    """Return the number of columns that a text takes on a terminal."""
    if text.isascii():
        return len(text)
    from wcwidth import wcswidth  # its tables are slow to import, and most text is ASCII

    return int(wcswidth(text))


def wrapped(text: str, width: int) -> list[str]:
    """Break a text into lines of at most `width` columns."""
    if text.isascii():  # a long path or id stays whole, to be copied
        return textwrap.wrap(text, width, break_on_hyphens=False, break_long_words=False)
    return _wrapped_by_columns(text, width)


def _wrapped_by_columns(text: str, width: int) -> list[str]:
    """Wrap text whose characters may take two columns or none, and split any overlong word.

    wcwidth can do this only in its releases of 2026, and many programs pin an older one.
    """
    lines: list[str] = []
    line = ""
    for word in filter(None, text.split(" ")):
        joined = f"{line} {word}" if line else word
        if width_of(joined) <= width:
            line = joined
        elif width_of(word) <= width:
            lines.append(line)
            line = word
        else:
            *full_lines, line = _split_by_columns(joined, width)
            lines.extend(full_lines)
    if line:
        lines.append(line)
    return lines


def _split_by_columns(text: str, width: int) -> list[str]:
    """Cut text into pieces of at most `width` columns.

    An accent takes no column, so it stays with its letter.
    """
    pieces = [""]
    for character in text:
        if pieces[-1] and width_of(pieces[-1] + character) > width:
            pieces.append("")
        pieces[-1] += character
    return [piece.strip(" ") for piece in pieces]


def _lines_within(text: str, width: int) -> list[str]:
    """Make a text safe and wrap it. It keeps its line breaks, and a long word is split."""
    lines = []
    for line in text.expandtabs(4).splitlines():
        lines += _wrapped_by_columns(escape_controls(line), width) or [""]
    return lines


def folded_row(name: str, a: str | None, b: str | None) -> tuple[str, str, str]:
    """Return a row for `side_by_side`, in which long texts fold around their differences."""
    marked = differences.mark(a or "", b or "")
    left = differences.as_folded_text(marked.a, _MAX_DIFFERENT_CHARACTERS)
    right = differences.as_folded_text(marked.b, _MAX_DIFFERENT_CHARACTERS)
    return name, left or "(none)", right or "(none)"


def clipped(text: str, width: int) -> str:
    """Cut a text to `width` columns, and end it with an ellipsis if it was longer."""
    if width_of(text) <= width:
        return text
    room = max(0, width - len(_ELLIPSIS))
    text = text[:room]
    while text and width_of(text) > room:
        text = text[:-1]
    return text + _ELLIPSIS


def as_json(value: object, indent: int | None = None) -> str:
    """Return a value as JSON, in which all that a terminal would act on is escaped."""
    text = msgspec.json.format(msgspec.json.encode(value), indent=indent or 0).decode()
    return _UNSAFE_IN_JSON.sub(_json_escape, text)


def _json_escape(match: re.Match[str]) -> str:
    return json.dumps(match[0]).strip('"')


def json_line(value: object) -> bytes:
    """Return a value as one line of a JSON Lines file."""
    return f"{as_json(value)}\n".encode()


@dataclasses.dataclass
class _Column:
    """One column of a table."""

    title: str
    width: int
    aligns_left: bool
    may_shrink: bool


def _columns(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> list[_Column]:
    """Return the columns that the titles describe, each as wide as its widest cell."""
    columns = []
    for index, marked_title in enumerate(titles):
        title = marked_title.lstrip("<~")
        cells = [row[index] for row in rows]
        column = _Column(
            title,
            width=max(width_of(text) for text in [title, *cells]),
            aligns_left=marked_title.startswith(("<", "~")),
            may_shrink=marked_title.startswith("~"),
        )
        columns.append(column)
    return columns


def _shrink_to_fit(columns: list[_Column], table_width: int) -> None:
    """Narrow the widest of the columns that may shrink, until the table fits or none can."""
    shrinkable = [column for column in columns if column.may_shrink]
    if not shrinkable:
        return
    needed = sum(column.width for column in columns) + len(_COLUMN_GAP) * (len(columns) - 1)
    for _ in range(needed - table_width):
        widest = max(shrinkable, key=lambda column: column.width)
        if widest.width <= _MIN_SHRUNK_WIDTH:
            return
        widest.width -= 1


class Printer:
    """Prints to stdout or stderr, wrapped to its width, and in colour if it is a terminal."""

    def __init__(self, *, err: bool = False) -> None:
        self._err = err
        stream = sys.stderr if err else sys.stdout
        self.is_terminal = stream.isatty()
        if self.is_terminal:
            self.width = max(_MIN_WIDTH, shutil.get_terminal_size().columns)
            self._colored = not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        else:
            self.width = _PIPED_WIDTH
            self._colored = False

    def style(self, text: str, **how: Any) -> str:
        """Return text in a style, which is given as to `click.style`, if colours are on."""
        if self._colored and any(how.values()):
            return click.style(text, **how)
        return text

    def write(self, line: str = "") -> None:
        """Print a line as it is. Any recorded text in it must have been made safe."""
        click.echo(line, err=self._err)

    def say(self, text: str, first: str = "", rest: str | None = None, **how: Any) -> None:
        """Print a paragraph. `first` goes before its first line, and `rest` before the others."""
        if rest is None:
            rest = " " * len(first)
        room = self.width - max(len(first), len(rest))
        prefix = first
        for line in wrapped(one_line(text), room):
            self.write(prefix + self.style(line, **how))
            prefix = rest

    def suggest(self, command: str, indent: str = "") -> None:
        """Print the command to run next. It is not wrapped, so that it can be copied."""
        self.write(f"{indent}next: {self.style(escape_controls(command), fg='cyan')}")

    def json(self, value: object) -> None:
        click.echo(as_json(value, indent=2).encode(), err=self._err)

    def facts(self, pairs: Sequence[tuple[str, str]], indent: str = "", least: int = 0) -> None:
        """Print names and values in two columns. The names get at least `least` characters."""
        name_width = max(least, *(len(name) for name, _ in pairs))
        for name, value in pairs:
            self.say(value, first=f"{indent}{name:<{name_width}}  ")

    def side_by_side(self, titles: Sequence[str], rows: Sequence[tuple[str, str, str]]) -> None:
        """Print rows of a name and two texts, each wrapped in its column. No text is cut."""
        name_width = max(len(name) for name, _, _ in rows)
        width = (self.width - name_width) // 2 - len(_COLUMN_GAP)
        for index, (name, left, right) in enumerate([("", titles[0], titles[1]), *rows]):
            columns = ([name], _lines_within(left, width), _lines_within(right, width))
            for start, left_line, right_line in itertools.zip_longest(*columns, fillvalue=""):
                padding = " " * (width - width_of(left_line))
                line = _COLUMN_GAP.join([start.ljust(name_width), left_line + padding, right_line])
                self.write(self.style(line.rstrip(), dim=index == 0))

    def table(
        self,
        titles: Sequence[str],
        rows: Sequence[Sequence[str]],
        has_total: bool = False,
        headings: Mapping[int, str] = {},
        notes: Sequence[str] = (),
    ) -> None:
        """Print a table. With `has_total`, its last row is bold.

        A column aligns right, unless its title starts with < or ~. With ~ it may also be cut to
        fit. `headings` stand above the rows that have their index. `notes` has a line to stand
        below each row.
        """
        safe_rows = [list(map(one_line, row)) for row in rows]
        columns = _columns(titles, safe_rows)
        _shrink_to_fit(columns, self.width)
        lines = [self._table_line(columns, [column.title for column in columns], is_header=True)]
        for index, row in enumerate(safe_rows):
            if index in headings:
                for line in wrapped(one_line(headings[index]), self.width):
                    lines.append(self.style(line, bold=True))
            is_total = has_total and index == len(rows) - 1
            lines.append(self._table_line(columns, row, is_total=is_total))
            if notes:
                note = clipped(one_line(notes[index]), self.width - 2)
                lines.append(self.style(f"  {note}", dim=True))
        self.write("\n".join(lines))

    def _table_line(
        self,
        columns: list[_Column],
        cells: list[str],
        *,
        is_header: bool = False,
        is_total: bool = False,
    ) -> str:
        """Return one row of a table, with each cell cut, styled and padded to its column."""
        parts = []
        for column, cell in zip(columns, cells, strict=True):
            text = clipped(cell, column.width)
            padding = " " * (column.width - width_of(text))
            if is_header:
                text = self.style(text, dim=True)
            else:
                # A column that may shrink holds free text, in which "error" is no status.
                color = None if column.may_shrink else _COLORS.get(text)
                # For False, click would write the code that switches bold off.
                text = self.style(text, bold=is_total or None, fg=color)
            if column.aligns_left:
                parts.append(text + padding)
            else:
                parts.append(padding + text)
        return _COLUMN_GAP.join(parts).rstrip()


def progress(label: str) -> contextlib.AbstractContextManager[Callable[..., None]]:
    """Yield a function to call with how much is done, and optionally of how much.

    The count shows only on a terminal, and only once the work proves long. It is wiped at the end.
    """

    def describe(done: int, of: int | None) -> str:
        if of:
            return f"{label} {done:,} of {of:,}"
        return f"{label} {done:,}"

    return _progress_line(describe)


def progress_bar(label: str) -> contextlib.AbstractContextManager[Callable[..., None]]:
    """Do as `progress` does, but show the share that is done as a bar."""

    def describe(done: int, of: int | None) -> str:
        share = done / (of or 1)
        bar = "#" * round(share * _BAR_WIDTH)
        return f"{label} [{bar:<{_BAR_WIDTH}}] {share:.0%}"

    return _progress_line(describe)


@contextlib.contextmanager
def _progress_line(describe: Callable[[int, int | None], str]) -> Iterator[Callable[..., None]]:
    next_update = time.monotonic() + _PROGRESS_DELAY_SECONDS
    widest = 0

    def show(done: int, of: int | None = None) -> None:
        nonlocal next_update, widest
        if time.monotonic() <= next_update or not sys.stderr.isatty():
            return
        text = describe(done, of)
        next_update = time.monotonic() + _PROGRESS_INTERVAL_SECONDS
        widest = max(widest, len(text))
        click.echo(f"\r{text}", err=True, nl=False)

    try:
        yield show
    finally:
        if widest:
            click.echo(f"\r{' ' * widest}\r", err=True, nl=False)
