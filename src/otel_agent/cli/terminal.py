"""Text for a terminal. Recorded text passes through here, and nothing in it is left that a terminal would act on."""

import contextlib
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
_MIN_WIDTH, _PIPED_WIDTH = 60, 80


def one_line(text: str | None) -> str:
    return escape_controls(" ".join((text or "")[:2000].split()))


def width_of(text: str) -> int:
    if text.isascii():
        return len(text)
    from wcwidth import wcswidth

    return int(wcswidth(text))


def wrapped(text: str, width: int) -> list[str]:
    if text.isascii():  # a long path or id stays whole, to be copied
        return textwrap.wrap(text, width, break_on_hyphens=False, break_long_words=False)
    return _wrapped_by_columns(text, width)


def _wrapped_by_columns(text: str, width: int) -> list[str]:
    """Wrap text whose characters may take two columns or none. A word that is wider than a line is split.

    wcwidth has a function for this only in its releases of 2026, and many programs pin an older one.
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
    """Cut text into pieces of at most `width` columns. An accent takes no column, so it stays with its letter."""
    pieces = [""]
    for character in text:
        if pieces[-1] and width_of(pieces[-1] + character) > width:
            pieces.append("")
        pieces[-1] += character
    return [piece.strip(" ") for piece in pieces]


def clipped(text: str, width: int) -> str:
    if width_of(text) <= width:
        return text
    text = text[: max(0, width - 3)]
    while text and width_of(text) > width - 3:
        text = text[:-1]
    return f"{text}..."


def as_json(value: object, indent: int | None = None) -> str:
    text = msgspec.json.format(msgspec.json.encode(value), indent=indent or 0).decode()
    return _UNSAFE_IN_JSON.sub(lambda match: json.dumps(match[0])[1:-1], text)


class Printer:
    """Lines for stdout or stderr."""

    def __init__(self, *, err: bool = False) -> None:
        self._err, self._stream = err, sys.stderr if err else sys.stdout
        self.is_terminal = self._stream.isatty()
        self.width = (
            max(_MIN_WIDTH, shutil.get_terminal_size().columns)
            if self.is_terminal
            else _PIPED_WIDTH
        )
        self._colored = (
            self.is_terminal and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        )

    def style(self, text: str, **how: Any) -> str:
        return click.style(text, **how) if self._colored and any(how.values()) else text

    def write(self, line: str = "") -> None:
        click.echo(line, err=self._err)

    def say(self, text: str, first: str = "", rest: str | None = None, **how: Any) -> None:
        """A paragraph. `first` and `rest` go before its lines."""
        rest = " " * len(first) if rest is None else rest
        room = self.width - max(len(first), len(rest))
        for number, line in enumerate(wrapped(one_line(text), room)):
            self.write((rest if number else first) + self.style(line, **how))

    def json(self, value: object) -> None:
        click.echo(as_json(value, 2).encode(), err=self._err)

    def facts(self, pairs: Sequence[tuple[str, str]], indent: str = "", least: int = 0) -> None:
        widest = max(least, *(len(name) for name, _ in pairs))
        for name, value in pairs:
            self.say(value, f"{indent}{name:<{widest}}  ")

    def table(
        self,
        titles: Sequence[str],
        rows: Sequence[Sequence[str]],
        has_total: bool = False,
        headings: Mapping[int, str] = {},
        notes: Sequence[str] = (),
    ) -> None:
        """A column aligns right, unless its title starts with < or with ~, which also lets it be cut to fit.

        `headings` stand above the rows that have their index. `notes` has a line to stand below each row.
        """
        cells = [
            [title.lstrip("<~") for title in titles],
            *([one_line(cell) for cell in row] for row in rows),
        ]
        widths = [max(width_of(row[index]) for row in cells) for index in range(len(titles))]
        shrinking = [index for index, title in enumerate(titles) if title[0] == "~"]
        for _ in range(sum(widths) + 2 * (len(titles) - 1) - self.width if shrinking else 0):
            widest = max(shrinking, key=widths.__getitem__)
            widths[widest] -= widths[widest] > 12
        lines = []
        for number, row in enumerate(cells):
            if number - 1 in headings:
                lines += [
                    self.style(line, bold=True)
                    for line in wrapped(one_line(headings[number - 1]), self.width)
                ]
            parts = []
            for title, width, cell in zip(titles, widths, row, strict=True):
                cell = clipped(cell, width)
                gap = " " * (width - width_of(cell))
                is_total = has_total and number == len(rows)
                color = None if title[0] == "~" else _COLORS.get(cell)
                cell = self.style(
                    cell,
                    dim=not number or None,
                    bold=is_total or None,
                    fg=color if number else None,
                )
                parts.append(cell + gap if title[0] in "<~" else gap + cell)
            lines.append("  ".join(parts).rstrip())
            if number and notes:
                lines.append(
                    self.style(
                        f"  {clipped(one_line(notes[number - 1]), self.width - 2)}", dim=True
                    )
                )
        self.write("\n".join(lines))


@contextlib.contextmanager
def progress(label: str) -> Iterator[Callable[..., None]]:
    """Call it with how much is done, and of how much. It shows only on a terminal, and once the work proves long."""
    due, shown = time.monotonic() + 0.5, 0

    def show(done: int, of: int | None = None) -> None:
        nonlocal due, shown
        if time.monotonic() > due and sys.stderr.isatty():
            text = f"{label} {done:,}" + (f" of {of:,}" if of else "")
            due, shown = time.monotonic() + 0.1, max(shown, len(text))
            click.echo(f"\r{text}", err=True, nl=False)

    try:
        yield show
    finally:
        if shown:
            click.echo(f"\r{' ' * shown}\r", err=True, nl=False)
