"""Reading the value of one setting. Each function raises ValueError, with a message that says what was expected."""

import difflib
import logging
import math
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args
from urllib.parse import urlsplit

from otel_agent.rules.budget_rules import ATTRIBUTE, GROUPS, PERIODS, BudgetRule
from otel_agent.rules.limits import amount

RATES = (
    "input",
    "output",
    "cache_read",
    "cache_write",
    "cache_write_1h",
    "input_audio",
    "output_audio",
    "output_image",
)
YES, NO = ("1", "true", "yes", "on"), ("0", "false", "no", "off")

Api = Literal["openai", "anthropic", "gemini"]


class Upstream(NamedTuple):
    url: str
    key_env: str | None = None
    api: Api | None = None


class Alias(NamedTuple):
    model: str
    upstream: str | None = None


def boolean(value: object) -> bool:
    text = str(value).strip().lower()
    if text not in YES + NO:
        raise ValueError(f"expected true or false, not {value!r}")
    return text in YES


def read_text(value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not str(value).strip():
        raise ValueError(f"expected some text, not {value!r}")
    return str(os.fspath(value)).strip()


def seconds(value: object) -> float:
    if not re.fullmatch(r"\d+(\.\d+)?", text := str(value).strip()) or not float(text):
        raise ValueError(f"expected a number above 0, not {value!r}")
    return float(text)


def limit(name: str, value: object) -> float:
    is_number = isinstance(value, str) and re.fullmatch(
        r"\s*\$?([\d_]*\.?\d+(e-?\d+)?)\s*", value, re.IGNORECASE
    )
    return amount(name, float(is_number[1]) if is_number else value)  # type: ignore[no-any-return]


def read_path(value: object) -> Path:
    # Absolute, so that a program that changes directory keeps writing to one place.
    return Path(os.path.expanduser(read_text(value))).absolute()


def read_recording(value: object) -> str:
    return str(read_path(value)) if os.path.isfile(read_text(value)) else read_text(value)


def web_address(value: object) -> str:
    if not re.fullmatch(r"https?://[^\s/?#]+[^\s?#]*", text := read_text(value), re.IGNORECASE):
        raise ValueError(
            "expected an address that starts with http:// or https://, and has no query"
        )
    try:
        _ = urlsplit(text).port
    except ValueError:
        raise ValueError("its port is not a number up to 65535") from None
    return text.rstrip("/")


def read_database(value: object) -> str | None:
    text = read_text(value)
    if text.lower() == "none":
        return None
    scheme, _, rest = text.partition("://")
    if scheme.partition("+")[0] in ("postgresql", "postgres") and rest:
        if rest.count("@") > 1 or re.search(
            r"\?\w+=.*@", rest
        ):  # a part of the password would pass for the host
            raise ValueError("write an @ in the user's name or the password as %40")
        return f"postgresql://{rest}"
    if re.match(r"(host|hostaddr|dbname|user|password|service) ?=|postgres(ql)?(\+\w+)?:", text):
        raise ValueError(
            "write PostgreSQL's address as postgresql://user:password@host:5432/database"
        )
    if "://" in text and not text.startswith("sqlite:///"):
        raise ValueError(
            f"expected a path, or a sqlite:/// or postgresql:// URL, not a {scheme}:// URL"
        )
    return str(read_path(text.removeprefix("sqlite:///")))


def _parts(value: object, kind: type[Upstream | Alias]) -> dict[str, str]:
    """Text alone is the first part."""
    parts = value if isinstance(value, dict) else {kind._fields[0]: value}
    for name, part in parts.items():
        if isinstance(part, dict):
            raise ValueError("a name with a dot needs quotes")
        if name not in kind._fields:
            raise ValueError(unknown("part", name, kind._fields))
    if kind._fields[0] not in parts:
        raise ValueError(f"{kind._fields[0]} is needed")
    return {name: read_text(part) for name, part in parts.items()}


def read_alias(value: object) -> Alias:
    return Alias(**_parts(value, Alias))


def read_upstream(value: object) -> Upstream:
    parts: dict[str, Any] = _parts(value, Upstream)
    if parts.get("api", "openai") not in get_args(Api):
        raise ValueError(unknown("api", parts["api"], get_args(Api)))
    return Upstream(web_address(parts["url"]), parts.get("key_env"), parts.get("api"))


def read_export_content(value: object) -> bool:
    modes = {"no_content": False, "event_only": False, "span_only": True, "span_and_event": True}
    mode = str(value).strip().lower()
    return modes[mode] if mode in modes else boolean(value)


def read_log_levels(value: object) -> dict[str, int]:
    levels = {}
    for entry in filter(str.strip, read_text(value).split(",")):
        module, _, name = (part.strip() for part in entry.rpartition("="))
        level = logging.getLevelNamesMapping().get(name.upper())
        if level is None:
            raise ValueError(f'unknown level "{name}"; use debug, info, warning or error')
        if module and module.partition(".")[0] != "otel_agent":
            raise ValueError(f'"{module}" is not one of our modules, such as otel_agent.capture')
        levels[module or "otel_agent"] = level
    return levels


def read_price(rates: object) -> dict[str, float]:
    if not isinstance(rates, dict):
        raise ValueError("expected a table with input and output, in USD per million tokens")
    for name, rate in rates.items():
        if isinstance(rate, dict):
            raise ValueError('a model name with a dot needs quotes, as in [prices."gpt-5.4"]')
        if name not in RATES:
            raise ValueError(unknown("rate", name, RATES))
        if isinstance(rate, bool) or not isinstance(rate, int | float) or not 0 <= rate < math.inf:
            raise ValueError(
                f"{name} must be a number of USD per million tokens, 0 or more, not {rate!r}"
            )
    if not {"input", "output"} <= rates.keys():
        raise ValueError("both input and output are needed")
    return rates


def read_provider(value: object) -> str:
    if isinstance(value, dict):
        raise ValueError('a host with a dot needs quotes, as in "llm.example.com" = "openai"')
    return read_text(value).lower()


def read_pattern(value: object) -> re.Pattern[str]:
    if not isinstance(value, str):
        raise ValueError(f"expected a regular expression in quotes, not {value!r}")
    if "\b" in value:
        raise ValueError(r"in double quotes \b is a backspace; put the pattern in single quotes")
    try:
        return re.compile(value)
    except re.error as error:
        raise ValueError(f"not a regular expression: {error}") from None


def read_tool_names(value: object) -> list[str]:
    if not isinstance(value, list | str):
        raise ValueError(f'expected a list of tool names, as in ["wait_for_build"], not {value!r}')
    return list(map(read_text, value if isinstance(value, list) else [value]))


def read_budgets(value: object) -> list[BudgetRule]:
    entries = (
        value if isinstance(value, list) else [value]
    )  # [budgets] with single brackets is one budget
    return list(dict.fromkeys(map(_budget, entries)))


def _budget(entry: object) -> BudgetRule:
    if not isinstance(entry, dict):
        raise ValueError("expected a table, [[budgets]], with max_cost_usd and period")
    for name in entry.keys() - BudgetRule._fields:
        raise ValueError(
            f"{unknown('entry', name, BudgetRule._fields)} (a setting must stand above [[budgets]])"
        )
    if "max_cost_usd" not in entry or "period" not in entry:
        raise ValueError('each budget needs max_cost_usd, and a period of "day" or "month"')
    period: Any = read_text(entry["period"]).lower()
    if period not in PERIODS:
        raise ValueError(unknown("period", period, PERIODS))
    per = _budget_group(entry["per"]) if "per" in entry else None
    return BudgetRule(limit("max_cost_usd", entry["max_cost_usd"]), period, per)


def _budget_group(value: object) -> str:
    per = read_text(value)
    if per.lower().startswith(ATTRIBUTE) and (name := per[len(ATTRIBUTE) :].strip()):
        return ATTRIBUTE + name
    if per.lower() not in GROUPS:
        raise ValueError(
            f'per is "user", "key", "agent" or an attribute such as "attr:customer", not "{per}"'
        )
    return per.lower()


def unknown(kind: str, name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name.lower(), list(known), n=1)
    return f'unknown {kind} "{name}"; ' + (
        f'did you mean "{close[0]}"?' if close else f"use {', '.join(known)}"
    )
