"""Settings: an argument, then the environment, then otel-agent.toml, then the default."""

import difflib
import functools
import io
import os
import re
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from otel_agent.rules.budget_rules import BudgetRule
from otel_agent.rules.limits import LEAST, Limits, maxima
from otel_agent.settings import values
from otel_agent.settings.meant_limits import (
    is_meant_as_a_limit,
    names_a_limit,
    seems_to_set_a_limit,
)
from otel_agent.settings.values import (
    Alias,
    Upstream,
    boolean,
    limit,
    seconds,
    unknown,
    web_address,
)

FILE = "otel-agent.toml"
RUN_VARIABLE = (
    "_OTEL_AGENT_RUN"  # set by `otel-agent run`, to find its chats whatever their sessions
)
NOTICES_VARIABLE = (
    "_OTEL_AGENT_NOTICES"  # likewise: a folder in which to say what we refused or missed
)
FILE_VARIABLE = (
    "_OTEL_AGENT_FILE"  # likewise: its settings file, for a process in a directory that has none
)
RESUME_VARIABLE = "_OTEL_AGENT_RESUME"  # likewise: go live where the replay ends
RA_H_URL_VARIABLE, RA_H_PATH = "RAH_EVALS_BASE_URL", "/api/rah/chat"
_MAX_FILE_BYTES = 1 << 20
_VARIABLE_PREFIX = "OTEL_AGENT_"
_OTLP_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")


def is_url(db: str) -> bool:
    return db.startswith("postgresql://")


def without_password(db: str) -> str:
    return re.sub(
        r"(://[^:/]*:).*(?=@)|(password=)[^&]*", lambda found: f"{found[1] or found[2]}***", db
    )


def shown_path(db: str) -> str:
    return os.path.relpath(db) if db.startswith(os.getcwd() + os.sep) else without_password(db)


def _setting(read: Callable[[object], Any], default: Any = None, *variables: str) -> Any:
    """Unless `variables` name others, of which the first that is set wins, its variable is OTEL_AGENT_<NAME>."""
    return field(default=default, metadata={"read": read, "variables": variables})


def _limit(name: str) -> Any:
    return _setting(functools.partial(limit, name))


def _table(read_entry: Callable[[object], Any]) -> Any:
    return field(default_factory=dict, metadata={"read_entry": read_entry})


@dataclass(repr=False)  # it holds tokens and passwords
class Settings:
    db: str | None = _setting(values.read_database)  # an absolute path or a URL; None is no store
    session: str | None = _setting(values.read_text)
    content: bool = _setting(boolean, True)
    export_content: bool = _setting(
        values.read_export_content, False, "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
    )
    otlp_endpoint: str | None = _setting(values.read_text, None, *_OTLP_VARIABLES)
    service_name: str | None = _setting(values.read_text, None, "OTEL_SERVICE_NAME")
    idle_seconds: float = _setting(seconds, 600)
    stream_usage: bool = _setting(boolean, False)
    events: Path | None = _setting(values.read_path)
    max_cost_usd: float | None = _limit("max_cost_usd")
    max_tokens: int | None = _limit("max_tokens")
    max_llm_calls: int | None = _limit("max_llm_calls")
    max_tool_calls: int | None = _limit("max_tool_calls")
    max_repeats: int | None = _limit("max_repeats")
    max_seconds: float | None = _limit("max_seconds")
    max_session_cost_usd: float | None = _limit("max_cost_usd")
    warn_only: bool = _setting(boolean, False)
    replay: str | None = _setting(values.read_recording)
    replay_by_order: bool = _setting(boolean, False)
    evals_url: str | None = _setting(
        values.read_text, None, "OTEL_AGENT_EVALS_URL", RA_H_URL_VARIABLE
    )
    evals_timeout_ms: float = _setting(
        seconds, 60_000, "OTEL_AGENT_EVALS_TIMEOUT_MS", "RAH_EVALS_TIMEOUT_MS"
    )
    token: str | None = _setting(values.read_text)
    admin_token: str | None = _setting(values.read_text)
    jaeger_url: str | None = _setting(web_address)
    app_db: Path | None = _setting(
        lambda value: values.read_path(values.read_text(value).removeprefix("sqlite:///"))
    )
    log: dict[str, int] | None = _setting(values.read_log_levels)
    log_file: Path | None = _setting(values.read_path)
    prices: dict[str, dict[str, float]] = _table(values.read_price)
    providers: dict[str, str] = _table(values.read_provider)
    redact: dict[str, re.Pattern[str]] = _table(values.read_pattern)
    upstreams: dict[str, Upstream] = _table(values.read_upstream)
    aliases: dict[str, Alias] = _table(values.read_alias)
    loops: dict[str, list[str]] = _table(values.read_tool_names)
    judge: dict[str, str] = _table(values.read_text)
    budgets: list[BudgetRule] = field(default_factory=list, metadata={"read": values.read_budgets})
    sources: dict[str, str] = field(default_factory=dict, compare=False)
    problems: list[str] = field(default_factory=list, compare=False)
    # The problems that have cost a limit, by its name, or by the problem itself where that is not known
    lost_limits: dict[str, str] = field(default_factory=dict, compare=False)
    own_limits: Limits | None = None  # those of `init`, which replace the settings that they name
    test_limits: Limits | None = None

    @property
    def limits(self) -> list[Limits]:
        """For each chat."""
        named = maxima(self.own_limits or Limits())
        rest = Limits(**{name: getattr(self, name) for name in LEAST if name not in named})
        return [
            limits
            for limits in (self.own_limits, rest, self.test_limits)
            if limits and maxima(limits)
        ]

    @property
    def has_limits(self) -> bool:
        """Whether the user has set any limit or budget, or has tried to."""
        return (
            bool(self.limits or self.budgets or self.lost_limits)
            or self.max_session_cost_usd is not None
        )

    @property
    def unreadable_limit(self) -> str | None:
        """The mistake that keeps us from reading a limit, unless the same limit was given in another way too."""
        if self.warn_only:
            return None
        replaced = maxima(self.own_limits or Limits())
        return next(
            (problem for name, problem in self.lost_limits.items() if name not in replaced), None
        )

    @property
    def budget_attributes(self) -> set[str]:
        """The attributes whose values each have a budget. Like a user's id, they are kept while content is off."""
        return {rule.attribute for rule in self.budgets if rule.attribute}

    @property
    def ignored_in_loops(self) -> list[str]:
        return self.loops.get("ignore", [])

    @property
    def exports_otlp(self) -> bool:
        named = "otlp" in (os.environ.get("OTEL_TRACES_EXPORTER", "").strip().lower() or "otlp")
        return self.otlp_endpoint is not None and (
            named or self.sources["otlp_endpoint"] == "argument"
        )


_HOW = {one.name: one.metadata for one in fields(Settings) if one.metadata}
NAMES = tuple(_HOW)
VARIABLES = {
    name: how["variables"] or (_VARIABLE_PREFIX + name.upper(),)
    for name, how in _HOW.items()
    if "variables" in how
}
_ONLY_ENTRIES = {
    "loops": ("ignore",),
    "judge": ("model", "url", "key_env"),
}  # other tables take any name


def load(arguments: Mapping[str, object] | None = None, *, outputs: bool = True) -> Settings:
    """Read the settings. A bad argument raises ValueError, and any other mistake goes to `problems`.

    Without `outputs`, spans go nowhere but to the store.
    """
    settings = Settings(db=values.read_database("logs/evals.sqlite"))
    rules_lost = _read_file(settings)
    for name, variables in VARIABLES.items():
        if variable := next((v for v in variables if os.environ.get(v, "").strip()), None):
            _try_set(settings, name, os.environ[variable], variable, variable)
    _note_mistyped_variables(settings)
    for name, value in (arguments or {}).items():
        if value is not None:
            try:
                setattr(settings, name, _HOW[name]["read"](value))
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
            settings.sources[name] = "argument"
            settings.lost_limits.pop(name, None)
    if not settings.budgets:  # which would be counted in the wrong store
        settings.lost_limits.pop("db", None)
    if settings.otlp_endpoint is None:
        _use_default_otlp_endpoint(settings)
    if not outputs:
        settings.otlp_endpoint = settings.events = None
    if rules_lost:
        # A stored secret cannot be taken back.
        settings.content = settings.export_content = False
        settings.sources["content"] = settings.sources["export_content"] = f"a mistake in {FILE}"
        settings.problems[rules_lost - 1] += (
            " (no text is recorded until this is fixed, as it may hide secrets)"
        )
    return settings


def _use_default_otlp_endpoint(settings: Settings) -> None:
    """Export to the official SDK's default endpoint, if `OTEL_TRACES_EXPORTER` asks for OTLP."""
    exporters = os.environ.get("OTEL_TRACES_EXPORTER", "").lower()
    if "otlp" not in exporters:
        return
    for_traces = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "").strip()
    protocol = for_traces or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL", "")
    if "http" in protocol.lower() or "otlp_proto_http" in exporters:
        settings.otlp_endpoint = "http://localhost:4318"
    else:
        settings.otlp_endpoint = "http://localhost:4317"  # for gRPC
    settings.sources["otlp_endpoint"] = "OTEL_TRACES_EXPORTER"


def _try_set(settings: Settings, name: str, value: object, source: str, place: str) -> None:
    try:
        setattr(settings, name, _HOW[name]["read"](value))
        settings.sources[name] = source
        settings.lost_limits.pop(name, None)
    except ValueError as error:
        settings.problems.append(f"{place}: {error}")
        if name == "content":
            settings.content = False
        if is_meant_as_a_limit(name) or name == "db":
            settings.lost_limits[name] = settings.problems[-1]


def _note_mistyped_variables(settings: Settings) -> None:
    known = [variable for variables in VARIABLES.values() for variable in variables]
    for variable, value in os.environ.items():
        name = variable.removeprefix(_VARIABLE_PREFIX)
        if (
            name != variable
            and variable not in known
            and value.strip()
            and is_meant_as_a_limit(name)
        ):
            limits = [one for one in known if one.startswith(f"{_VARIABLE_PREFIX}MAX_")]
            problem = f"unknown variable {variable}; the limits are {', '.join(limits)}"
            settings.problems.append(problem)
            settings.lost_limits[problem] = problem


def file_path() -> str:
    """Return the settings file that applies here, whether it exists or not."""
    of_the_run = os.environ.get(FILE_VARIABLE)
    return of_the_run if of_the_run and not os.path.exists(FILE) else os.path.abspath(FILE)


def _read_file(settings: Settings) -> int:
    """If the user's redaction rules may have been lost, return the number of the problem that says why."""
    problems, rules_lost, content = settings.problems, 0, b""
    try:
        with open(file_path(), "rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
        if len(content) > _MAX_FILE_BYTES:
            raise ValueError("it is larger than 1 MiB")
        document = tomllib.loads(io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read())
    except FileNotFoundError:
        return 0
    except (OSError, ValueError) as error:
        problems.append(
            f"{FILE}: {'save it as UTF-8' if isinstance(error, UnicodeDecodeError) else error}"
        )
        if seems_to_set_a_limit(content):
            settings.lost_limits[FILE] = problems[-1]
        return len(problems)
    for name, value in document.items():
        before = len(problems)
        _read_entry(settings, name, value)
        if len(problems) == before:
            continue
        if name not in VARIABLES and names_a_limit({name: value}):
            settings.lost_limits[problems[-1]] = problems[-1]
        if difflib.get_close_matches(name.lower(), ["redact"]):
            rules_lost = len(problems)
    return rules_lost


def _read_entry(settings: Settings, name: str, value: object) -> None:
    problems = settings.problems
    if name in VARIABLES or name == "budgets":
        _try_set(settings, name, value, FILE, f"{FILE}, {name}")
    elif name not in NAMES:
        problems.append(f"{FILE}: {unknown('setting', name, NAMES)}")
    elif not isinstance(value, dict):
        problems.append(f"{FILE}, {name}: expected a table, [{name}], with a name for each entry")
    else:
        settings.sources[name] = FILE
        for key, entry in value.items():
            try:
                if key in VARIABLES and not isinstance(entry, dict):
                    raise ValueError(f"this is a setting; move it above [{name}]")
                if key not in _ONLY_ENTRIES.get(name, (key,)):
                    raise ValueError(unknown("entry", key, _ONLY_ENTRIES[name]))
                getattr(settings, name)[key] = _HOW[name]["read_entry"](entry)
            except ValueError as error:
                problems.append(f'{FILE}, {name} "{key}": {error}')


def new_session_id() -> str:
    return os.urandom(6).hex()


@functools.lru_cache(maxsize=64)
def is_made_up(session: str) -> bool:
    """Whether it has the form of our ids for a process or a proxy's key. It may have come from another process."""
    return re.fullmatch("(key_)?[0-9a-f]{12}", session) is not None


def sdk_disabled() -> bool:
    return os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"
