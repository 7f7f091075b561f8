"""Reading the value of one setting.

For a bad value, each function raises ValueError with a message that says what was expected.
"""

import difflib
import logging
import math
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args
from urllib.parse import urlsplit

from otel_agent.rules.budget_rules import ATTRIBUTE_PREFIX, GROUPS, PERIODS, BudgetRule
from otel_agent.rules.limits import checked_value

# What an entry of [prices] may give a rate for
RATES = (
    "input",
    "output",
    "cache_read",
    "cache_write",
    "cache_write_1h",
    "input_audio",
    "output_audio",
    "output_image",
    "per_call",
)
YES = ("1", "true", "yes", "on")
NO = ("0", "false", "no", "off")

# OpenTelemetry's modes for capturing content, and whether each puts it on spans
_CONTENT_MODES = {
    "no_content": False,
    "event_only": False,
    "span_only": True,
    "span_and_event": True,
}
_SQLITE_PREFIX = "sqlite:///"

_DECIMAL = re.compile(r"\d+(\.\d+)?")
# "5", "$0.50", "100_000" or "1e-3"
_AMOUNT = re.compile(r"\s*\$?(?P<number>[\d_]*\.?\d+(e-?\d+)?)\s*", re.IGNORECASE)
_HTTP_URL_WITHOUT_QUERY = re.compile(r"https?://[^\s/?#]+[^\s?#]*", re.IGNORECASE)
_AT_SIGN_IN_QUERY = re.compile(r"\?\w+=.*@")
# "host=db user=app", or a URL that lacks a slash, such as "postgres:/db"
_OTHER_POSTGRES_ADDRESS = re.compile(
    r"(host|hostaddr|dbname|user|password|service) ?=|postgres(ql)?(\+\w+)?:"
)

Api = Literal["openai", "anthropic", "gemini"]


class Upstream(NamedTuple):
    """A provider that the proxy forwards calls to."""

    url: str
    key_env: str | None = None  # the variable that holds the provider's key
    api: Api | None = None


class Alias(NamedTuple):
    """The model, and perhaps the upstream, that the proxy uses in place of a model's name."""

    model: str
    upstream: str | None = None


def read_boolean(value: object) -> bool:
    """Read true or false, in any of their usual spellings."""
    text = str(value).strip().lower()
    if text not in YES + NO:
        raise ValueError(f"expected true or false, not {value!r}")
    return text in YES


def read_text(value: object) -> str:
    """Read a string or a path that is not blank, and strip the space around it."""
    if not isinstance(value, str | os.PathLike) or not str(value).strip():
        raise ValueError(f"expected some text, not {value!r}")
    return str(os.fspath(value)).strip()


def read_duration(value: object) -> float:
    """Read a duration, which is a number above 0."""
    text = str(value).strip()
    if not _DECIMAL.fullmatch(text) or float(text) == 0:
        raise ValueError(f"expected a number above 0, not {value!r}")
    return float(text)


def read_limit(name: str, value: object) -> float:
    """Read a value for the limit of this name, from a number or from text such as "$0.50"."""
    if isinstance(value, str):
        written = _AMOUNT.fullmatch(value)
        if written:
            value = float(written["number"])
    return checked_value(name, value)  # type: ignore[no-any-return]


def read_path(value: object) -> Path:
    """Read a path, and make it absolute.

    A program that changes its directory then keeps writing to the same place.
    """
    return Path(os.path.expanduser(read_text(value))).absolute()


def read_sqlite_path(value: object) -> Path:
    """Read the path of a SQLite file, which may be written as a sqlite:/// URL."""
    return read_path(read_text(value).removeprefix(_SQLITE_PREFIX))


def read_recording(value: object) -> str:
    """Read what to replay: the path of a file if there is one, and otherwise a session."""
    text = read_text(value)
    if os.path.isfile(text):
        return str(read_path(text))
    return text


def read_web_address(value: object) -> str:
    """Read an HTTP or HTTPS URL that has no query, and drop the slash at its end."""
    text = read_text(value)
    if not _HTTP_URL_WITHOUT_QUERY.fullmatch(text):
        raise ValueError(
            "expected an address that starts with http:// or https://, and has no query"
        )
    try:
        _ = urlsplit(text).port
    except ValueError:
        raise ValueError("its port is not a number up to 65535") from None
    return text.rstrip("/")


def read_database(value: object) -> str | None:
    """Read a store's address, as an absolute path or a postgresql:// URL. "none" gives None."""
    text = read_text(value)
    if text.lower() == "none":
        return None
    scheme, _, rest = text.partition("://")
    dialect = scheme.partition("+")[0]  # without the driver of "postgresql+psycopg"
    if dialect in ("postgresql", "postgres") and rest:
        # With a stray @, a part of the password would be taken for the host.
        if rest.count("@") > 1 or _AT_SIGN_IN_QUERY.search(rest):
            raise ValueError("write an @ in the user's name or the password as %40")
        return f"postgresql://{rest}"
    if _OTHER_POSTGRES_ADDRESS.match(text):
        raise ValueError(
            "write PostgreSQL's address as postgresql://user:password@host:5432/database"
        )
    if "://" in text and not text.startswith(_SQLITE_PREFIX):
        raise ValueError(
            f"expected a path, or a sqlite:/// or postgresql:// URL, not a {scheme}:// URL"
        )
    return str(read_sqlite_path(text))


def _read_parts(value: object, names: tuple[str, ...]) -> dict[str, str]:
    """Read a table of texts whose keys are among `names`.

    The first name is required. A value that is not a table is short for that part alone.
    """
    required = names[0]
    if not isinstance(value, dict):
        return {required: read_text(value)}
    for name, part in value.items():
        if isinstance(part, dict):
            raise ValueError("a name with a dot needs quotes")
        if name not in names:
            raise ValueError(unknown_name_message("part", name, names))
    if required not in value:
        raise ValueError(f"{required} is needed")
    return {name: read_text(part) for name, part in value.items()}


def read_alias(value: object) -> Alias:
    """Read an entry of [aliases]: a model's name, or a table."""
    return Alias(**_read_parts(value, Alias._fields))


def read_upstream(value: object) -> Upstream:
    """Read an entry of [upstreams]: a URL, or a table."""
    parts: dict[str, Any] = _read_parts(value, Upstream._fields)
    api = parts.get("api")
    if api is not None and api not in get_args(Api):
        raise ValueError(unknown_name_message("api", api, get_args(Api)))
    return Upstream(url=read_web_address(parts["url"]), key_env=parts.get("key_env"), api=api)


def read_export_content(value: object) -> bool:
    """Read whether exported spans carry text: true, false, or one of OpenTelemetry's modes."""
    mode = str(value).strip().lower()
    if mode in _CONTENT_MODES:
        return _CONTENT_MODES[mode]
    return read_boolean(value)


def read_log_levels(value: object) -> dict[str, int]:
    """Read a level for each logger, from text such as "info,otel_agent.capture=debug"."""
    levels = {}
    for entry in read_text(value).split(","):
        if not entry.strip():
            continue
        module, _, name = (part.strip() for part in entry.rpartition("="))
        level = logging.getLevelNamesMapping().get(name.upper())
        if level is None:
            raise ValueError(f'unknown level "{name}"; use debug, info, warning or error')
        if module and module.partition(".")[0] != "otel_agent":
            raise ValueError(f'"{module}" is not one of our modules, such as otel_agent.capture')
        levels[module or "otel_agent"] = level
    return levels


def read_price(rates: object) -> dict[str, float]:
    """Read an entry of [prices]: a model's rates, in USD per million tokens."""
    if not isinstance(rates, dict):
        raise ValueError("expected a table with input and output, in USD per million tokens")
    for name, rate in rates.items():
        if isinstance(rate, dict):
            raise ValueError('a model name with a dot needs quotes, as in [prices."gpt-5.4"]')
        if name not in RATES:
            raise ValueError(unknown_name_message("rate", name, RATES))
        if not _is_a_rate(rate):
            unit = "USD" if name == "per_call" else "USD per million tokens"
            raise ValueError(f"{name} must be a number of {unit}, 0 or more, not {rate!r}")
    if rates.keys() != {"per_call"} and not rates.keys() >= {"input", "output"}:
        raise ValueError("both input and output are needed")
    return rates


def _is_a_rate(value: object) -> bool:
    if isinstance(value, bool):
        return False
    return isinstance(value, int | float) and 0 <= value < math.inf


def read_provider(value: object) -> str:
    """Read an entry of [providers]: the name of the provider at a host."""
    if isinstance(value, dict):
        raise ValueError('a host with a dot needs quotes, as in "llm.example.com" = "openai"')
    return read_text(value).lower()


def read_pattern(value: object) -> re.Pattern[str]:
    """Read an entry of [redact]: a regular expression."""
    if not isinstance(value, str):
        raise ValueError(f"expected a regular expression in quotes, not {value!r}")
    if "\b" in value:
        raise ValueError(r"in double quotes \b is a backspace; put the pattern in single quotes")
    try:
        return re.compile(value)
    except re.error as error:
        raise ValueError(f"not a regular expression: {error}") from None


def read_tool_names(value: object) -> list[str]:
    """Read a list of tool names, or a single name."""
    if isinstance(value, str):
        return [read_text(value)]
    if not isinstance(value, list):
        raise ValueError(f'expected a list of tool names, as in ["wait_for_build"], not {value!r}')
    return [read_text(name) for name in value]


def read_budgets(value: object) -> list[BudgetRule]:
    """Read the [[budgets]] tables. A budget that is given twice counts once."""
    if not isinstance(value, list):  # [budgets] with single brackets is one budget
        return [_read_budget(value)]
    budgets = [_read_budget(entry) for entry in value]
    return list(dict.fromkeys(budgets))


def _read_budget(entry: object) -> BudgetRule:
    """Read one [[budgets]] table."""
    if not isinstance(entry, dict):
        raise ValueError("expected a table, [[budgets]], with max_cost_usd and period")
    for name in entry:
        if name not in BudgetRule._fields:
            problem = unknown_name_message("entry", name, BudgetRule._fields)
            raise ValueError(f"{problem} (a setting must stand above [[budgets]])")
    if "max_cost_usd" not in entry or "period" not in entry:
        raise ValueError('each budget needs max_cost_usd, and a period of "day" or "month"')
    period: Any = read_text(entry["period"]).lower()
    if period not in PERIODS:
        raise ValueError(unknown_name_message("period", period, PERIODS))
    per = None
    if "per" in entry:
        per = _read_budget_group(entry["per"])
    return BudgetRule(read_limit("max_cost_usd", entry["max_cost_usd"]), period, per)


def _read_budget_group(value: object) -> str:
    """Read a budget's `per`. Only the name of an attribute keeps its case."""
    per = read_text(value)
    if per.lower().startswith(ATTRIBUTE_PREFIX):
        attribute = per[len(ATTRIBUTE_PREFIX) :].strip()
        if attribute:
            return ATTRIBUTE_PREFIX + attribute
    if per.lower() not in GROUPS:
        raise ValueError(
            f'per is "user", "key", "agent" or an attribute such as "attr:customer", not "{per}"'
        )
    return per.lower()


def unknown_name_message(kind: str, name: str, known: Iterable[str]) -> str:
    """Return the message for an unknown name. It suggests a close name, or else lists them all."""
    close = difflib.get_close_matches(name.lower(), list(known), n=1)
    if close:
        return f'unknown {kind} "{name}"; did you mean "{close[0]}"?'
    return f'unknown {kind} "{name}"; use {", ".join(known)}'
