"""The Jinja environment, with the filters and functions that templates may use."""

import functools
import re
import shlex
import time
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from datetime import tzinfo
from typing import Any
from urllib.parse import quote

import jinja2
import msgspec

from otel_agent.analysis import differences, times, words
from otel_agent.analysis.profile import lines
from otel_agent.analysis.selection import Condition
from otel_agent.protocols import lenient_json
from otel_agent.protocols.attachments import ENCODED_IMAGE, PLAIN_IMAGES
from otel_agent.web import charts, outline

CORE_TEMPLATES = "otel_agent.web"

# The zone of the page that is being rendered. An imported macro cannot see the page's variables.
page_zone: ContextVar[tzinfo] = ContextVar("otel_agent.zone")

# Control characters, changes of writing direction, and lone surrogates.
_INVISIBLE = re.compile(
    "[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)
_ENCODED_FILE = re.compile(r"(?<![A-Za-z0-9+/_-])[A-Za-z0-9+/_-]{1000,}={0,2}")


def _visible(value: Any) -> Any:
    """Spell out the characters that a browser would drop or obey, and print None as nothing."""
    if value is None:
        return ""
    if type(value) is not str:
        return value
    return _INVISIBLE.sub(_spelled_out, value)


def _spelled_out(match: re.Match[str]) -> str:
    return match[0].encode("unicode_escape").decode()


def _pretty(value: Any) -> str:
    """Return a value for a person to read. What is not a text becomes indented JSON."""
    if type(value) is not str:
        value = msgspec.json.format(lenient_json.encode(value), indent=2)
    return _readable(value)


def _readable(text: str | None) -> str:
    """Write the letters that JSON has escaped as themselves, and leave encoded images out."""
    return lenient_json.with_plain_letters(ENCODED_IMAGE.sub(_size_of_file, text or ""))


def _without_files(text: str) -> str:
    return _ENCODED_FILE.sub(_size_of_file, ENCODED_IMAGE.sub(_size_of_file, text))


def _size_of_file(encoded: re.Match[str]) -> str:
    return f"[{words.count(len(encoded[0]), 'character')} of base64]"


def _clock(timestamp: str, short: bool) -> str:
    """Return a time in the page's zone, as in 2026-01-31 09:00:00.

    The short form is 01-31 09:00 in the current year, and only the date in any other.
    """
    full = times.clock(timestamp, page_zone.get())
    if not short:
        return full
    if full[:4] == str(time.gmtime().tm_year):
        return full[5:16]
    return full[:10]


def _percent(share: float | None) -> str:
    if share is None:
        return words.UNKNOWN
    return words.percent(share)


def _saving(usd: float) -> str:
    if usd >= 0:
        return f"saved {words.dollars(usd)}"
    return f"cost {words.dollars(-usd)} extra"


def _twice(values: Iterable[str]) -> list[tuple[str, str]]:
    """Return the choices for a <select> in which each value is its own label."""
    return [(value, value) for value in values]


def _label(name: str) -> str:
    """Return the word that a page shows for a parameter or a grouping."""
    if name == "helper":  # its released name in URLs and JSON
        return "agent"
    return name


_FILTERS: dict[str, Callable[..., Any]] = {
    "clock": _clock,
    "counted": words.count,
    "dollars": words.dollars,
    "duration": words.duration,
    "excerpt": words.excerpt,
    "growth": words.growth,
    "label": _label,
    "mean": words.mean,
    "number": words.number,
    "percent": _percent,
    "pretty": _pretty,
    "readable": _readable,
    "saving": _saving,
    "score": words.score,
    "segment": functools.partial(quote, safe=""),
    "shell": shlex.quote,
    "size": words.size,
    "times": words.times,
    "twice": _twice,
    "whole_percent": words.whole_percent,
    "without_files": _without_files,
}
_GLOBALS = {
    "change": words.change,
    "charts": charts,
    "condition": lambda name, value: str(Condition(name, value or "")),
    "mark": differences.mark,
    "outline": outline,
    "profile_lines": lines,
    "plain_images": PLAIN_IMAGES,
    "zone": page_zone.get,
}


@functools.cache
def environment(package: str) -> jinja2.Environment:
    """Return the templates of a package, which may extend those of the core pages."""
    loaders = [jinja2.PackageLoader(package), jinja2.PackageLoader(CORE_TEMPLATES)]
    templates = jinja2.Environment(
        loader=jinja2.ChoiceLoader(loaders),
        autoescape=True,
        auto_reload=False,
        undefined=jinja2.StrictUndefined,
        finalize=_visible,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(_FILTERS)
    templates.globals.update(_GLOBALS)
    return templates
