"""The list of settings. Each has a default, a function that reads it, and its variables."""

# `_setting`, `_limit` and `_table` return a `field`, so they are safe as a dataclass's defaults.
# ruff: noqa: RUF009

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from otel_agent.rules.budget_rules import BudgetRule
from otel_agent.rules.limits import MIN_VALUES, Limits, maxima
from otel_agent.settings import values
from otel_agent.settings.values import Alias, Upstream
from otel_agent.settings.variables import PREFIX, RA_H_URL_VARIABLE, allows_otlp_export

Reader = Callable[[object], Any]


def _setting(read: Reader, *, default: Any = None, variables: tuple[str, ...] = ()) -> Any:
    """Declare a setting that has one value.

    Its variable is OTEL_AGENT_<NAME>, unless `variables` names others. Of those, the first that is
    set wins.
    """
    return field(default=default, metadata={"read": read, "variables": variables})


def _limit(name: str) -> Any:
    """Declare a setting that takes the same values as the limit of this name."""
    return _setting(functools.partial(values.read_limit, name))


def _table(read_entry: Reader) -> Any:
    """Declare a table of named entries, which only the settings file can fill."""
    return field(default_factory=dict, metadata={"read": read_entry})


@dataclass(repr=False)  # it holds tokens and passwords
class Settings:
    """The value of every setting, where each came from, and the mistakes found in reading them."""

    # Recording and exporting
    db: str | None = _setting(values.read_database)  # an absolute path or a URL; None is no store
    session: str | None = _setting(values.read_text)
    content: bool = _setting(values.read_boolean, default=True)
    export_content: bool = _setting(
        values.read_export_content,
        default=False,
        variables=("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT",),
    )
    otlp_endpoint: str | None = _setting(
        values.read_text,
        variables=("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT"),
    )
    service_name: str | None = _setting(values.read_text, variables=("OTEL_SERVICE_NAME",))
    idle_seconds: float = _setting(values.read_duration, default=600)
    stream_usage: bool = _setting(values.read_boolean, default=False)
    events: Path | None = _setting(values.read_path)

    # Limits
    max_cost_usd: float | None = _limit("max_cost_usd")
    max_tokens: int | None = _limit("max_tokens")
    max_llm_calls: int | None = _limit("max_llm_calls")
    max_tool_calls: int | None = _limit("max_tool_calls")
    max_repeats: int | None = _limit("max_repeats")
    max_seconds: float | None = _limit("max_seconds")
    max_session_cost_usd: float | None = _limit("max_cost_usd")
    warn_only: bool = _setting(values.read_boolean, default=False)

    # Replay and scenarios
    replay: str | None = _setting(values.read_recording)
    replay_by_order: bool = _setting(values.read_boolean, default=False)
    evals_url: str | None = _setting(
        values.read_text, variables=("OTEL_AGENT_EVALS_URL", RA_H_URL_VARIABLE)
    )
    evals_timeout_ms: float = _setting(
        values.read_duration,
        default=60_000,
        variables=("OTEL_AGENT_EVALS_TIMEOUT_MS", "RAH_EVALS_TIMEOUT_MS"),
    )

    # The server
    token: str | None = _setting(values.read_text)
    admin_token: str | None = _setting(values.read_text)
    jaeger_url: str | None = _setting(values.read_web_address)
    app_db: Path | None = _setting(values.read_sqlite_path)

    # Our own log
    log: dict[str, int] | None = _setting(values.read_log_levels)
    log_file: Path | None = _setting(values.read_path)

    # Tables, which exist only in the file
    prices: dict[str, dict[str, float]] = _table(values.read_price)
    providers: dict[str, str] = _table(values.read_provider)
    redact: dict[str, re.Pattern[str]] = _table(values.read_pattern)
    upstreams: dict[str, Upstream] = _table(values.read_upstream)
    aliases: dict[str, Alias] = _table(values.read_alias)
    loops: dict[str, list[str]] = _table(values.read_tool_names)
    judge: dict[str, str] = _table(values.read_text)
    budgets: list[BudgetRule] = field(default_factory=list, metadata={"read": values.read_budgets})

    # The rest are not settings themselves.
    # Where each setting came from: "argument", a variable's name, or the file
    sources: dict[str, str] = field(default_factory=dict, compare=False)
    # A message for each mistake in the variables or the file
    problems: list[str] = field(default_factory=list, compare=False)
    # The problems that kept us from reading a limit. The key is the limit's name, or the problem
    # itself if the name is not known.
    lost_limits: dict[str, str] = field(default_factory=dict, compare=False)
    # The limits that were passed to `init`. They replace the settings of the same names.
    own_limits: Limits | None = None
    test_limits: Limits | None = None

    @property
    def limits(self) -> list[Limits]:
        """The limits that apply to each chat: those of `init`, of the settings and of a test."""
        replaced = self._limits_from_init()
        from_settings = {name: getattr(self, name) for name in MIN_VALUES if name not in replaced}
        candidates = (self.own_limits, Limits(**from_settings), self.test_limits)
        return [limits for limits in candidates if limits and maxima(limits)]

    @property
    def has_limits(self) -> bool:
        """Whether the user has set any limit or budget, or has tried to."""
        if self.limits or self.budgets or self.lost_limits:
            return True
        return self.max_session_cost_usd is not None

    @property
    def unreadable_limit(self) -> str | None:
        """The first mistake that keeps us from reading a limit which must be enforced.

        A mistake does not count if the same limit was also given in another way.
        """
        if self.warn_only:
            return None
        replaced = self._limits_from_init()
        for name, problem in self.lost_limits.items():
            if name not in replaced:
                return problem
        return None

    @property
    def budget_attributes(self) -> set[str]:
        """The attributes that have a budget for each of their values.

        Like a user's id, they are stored even while content is off.
        """
        return {rule.attribute for rule in self.budgets if rule.attribute}

    @property
    def ignored_in_loops(self) -> list[str]:
        """The tools whose repeated calls do not count as a loop."""
        return self.loops.get("ignore", [])

    @property
    def exports_otlp(self) -> bool:
        """Whether spans go to `otlp_endpoint`. An argument overrides OTEL_TRACES_EXPORTER."""
        if self.otlp_endpoint is None:
            return False
        return allows_otlp_export() or self.sources["otlp_endpoint"] == "argument"

    def _limits_from_init(self) -> set[str]:
        """Return the names of the limits that were passed to `init`."""
        return set(maxima(self.own_limits or Limits()))


_DECLARATIONS = {setting.name: setting.metadata for setting in fields(Settings) if setting.metadata}

NAMES = tuple(_DECLARATIONS)
# The function that reads each setting. For a table, it reads one entry.
READERS: dict[str, Reader] = {name: declared["read"] for name, declared in _DECLARATIONS.items()}
# The variables of each setting that has one value
VARIABLES = {
    name: declared["variables"] or (PREFIX + name.upper(),)
    for name, declared in _DECLARATIONS.items()
    if "variables" in declared
}
# The entries that these tables allow. The other tables take any name.
ALLOWED_ENTRIES = {
    "loops": ("ignore",),
    "judge": ("model", "url", "key_env"),
}
