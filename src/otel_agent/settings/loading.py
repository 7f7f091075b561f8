"""Loading the settings from arguments, the environment and otel-agent.toml."""

import difflib
import io
import os
import tomllib
from collections.abc import Mapping
from typing import Any

from otel_agent.settings import limit_names, values
from otel_agent.settings.schema import ALLOWED_ENTRIES, NAMES, READERS, VARIABLES, Settings
from otel_agent.settings.variables import FILE_VARIABLE, PREFIX, default_otlp_endpoint

FILE = "otel-agent.toml"
_DEFAULT_DB = "logs/evals.sqlite"
_MAX_FILE_BYTES = 1 << 20


def load(arguments: Mapping[str, object] | None = None, *, outputs: bool = True) -> Settings:
    """Read the settings. An argument overrides a variable, which overrides the file.

    A bad argument raises ValueError, and any other mistake is added to `problems`.
    Without `outputs`, spans go nowhere but to the store.
    """
    settings = Settings(db=values.read_database(_DEFAULT_DB))
    redaction_problem = _read_file(settings)
    _read_variables(settings)
    _report_mistyped_limit_variables(settings)
    _read_arguments(settings, arguments or {})
    if not settings.budgets:
        # A mistake in `db` endangers only budgets, which would be counted in the wrong store.
        settings.lost_limits.pop("db", None)
    if settings.otlp_endpoint is None:
        settings.otlp_endpoint = default_otlp_endpoint()
        if settings.otlp_endpoint:
            settings.sources["otlp_endpoint"] = "OTEL_TRACES_EXPORTER"
    if not outputs:
        settings.otlp_endpoint = None
        settings.events = None
    if redaction_problem is not None:
        _switch_content_off(settings, redaction_problem)
    return settings


def file_path() -> str:
    """Return the path of the settings file that applies here, whether it exists or not."""
    file_of_the_run = os.environ.get(FILE_VARIABLE)
    if file_of_the_run and not os.path.exists(FILE):
        return file_of_the_run
    return os.path.abspath(FILE)


def _set(settings: Settings, name: str, value: object, *, source: str) -> None:
    """Read a setting's value and store it. Raise ValueError if the value is not valid."""
    setattr(settings, name, READERS[name](value))
    settings.sources[name] = source
    settings.lost_limits.pop(name, None)


def _set_or_report(
    settings: Settings, name: str, value: object, *, source: str, place: str
) -> None:
    """Set a setting, or else add a problem that starts with `place`."""
    try:
        _set(settings, name, value, source=source)
    except ValueError as error:
        problem = f"{place}: {error}"
        settings.problems.append(problem)
        if name == "content":  # the user may have meant to switch it off
            settings.content = False
        if limit_names.is_meant_as_a_limit(name) or name == "db":
            settings.lost_limits[name] = problem


def _switch_content_off(settings: Settings, problem_index: int) -> None:
    """Record no text, because a problem may have cost the user's redaction patterns.

    A secret that has been stored cannot be taken back.
    """
    for name in ("content", "export_content"):
        setattr(settings, name, False)
        settings.sources[name] = f"a mistake in {FILE}"
    settings.problems[problem_index] += (
        " (no text is recorded until this is fixed, as it may hide secrets)"
    )


def _read_arguments(settings: Settings, arguments: Mapping[str, object]) -> None:
    """Apply each argument that is not None. Raise ValueError for one that is not valid."""
    for name, value in arguments.items():
        if value is None:
            continue
        try:
            _set(settings, name, value, source="argument")
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None


def _read_variables(settings: Settings) -> None:
    """Apply, for each setting, the first of its variables that is not blank."""
    for name, variables in VARIABLES.items():
        for variable in variables:
            value = os.environ.get(variable, "")
            if value.strip():
                _set_or_report(settings, name, value, source=variable, place=variable)
                break


def _report_mistyped_limit_variables(settings: Settings) -> None:
    """Add a problem for each unknown variable with our prefix that looks like a limit."""
    known: list[str] = []
    for variables in VARIABLES.values():
        known += variables
    limits = [variable for variable in known if variable.startswith(f"{PREFIX}MAX_")]
    for variable, value in os.environ.items():
        is_unknown = variable.startswith(PREFIX) and variable not in known
        if not is_unknown or not value.strip():
            continue
        if limit_names.is_meant_as_a_limit(variable.removeprefix(PREFIX)):
            problem = f"unknown variable {variable}; the limits are {', '.join(limits)}"
            settings.problems.append(problem)
            settings.lost_limits[problem] = problem


def _read_file(settings: Settings) -> int | None:
    """Apply the settings file, if there is one.

    If a problem may have cost the user's redaction patterns, return its index in `problems`.
    """
    content = b""
    try:
        with open(file_path(), "rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
        document = _parse(content)
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        problem = f"{FILE}: {error}"
        settings.problems.append(problem)
        if limit_names.seems_to_set_a_limit(content):
            settings.lost_limits[FILE] = problem
        return len(settings.problems) - 1
    return _read_document(settings, document)


def _parse(content: bytes) -> dict[str, Any]:
    """Parse the file's bytes as TOML. Raise ValueError with a message for the user."""
    if len(content) > _MAX_FILE_BYTES:
        raise ValueError("it is larger than 1 MiB")
    try:
        # Reading it as a text file drops a byte order mark, and accepts any line ending.
        text = io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()
    except UnicodeDecodeError:
        raise ValueError("save it as UTF-8") from None
    return tomllib.loads(text)


def _read_document(settings: Settings, document: dict[str, Any]) -> int | None:
    """Apply each top-level key of the file. Return what `_read_file` does."""
    redaction_problem = None
    for name, value in document.items():
        problems_before = len(settings.problems)
        _read_key(settings, name, value)
        if len(settings.problems) == problems_before:
            continue
        problem = settings.problems[-1]
        if name not in VARIABLES and limit_names.names_a_limit({name: value}):
            settings.lost_limits[problem] = problem
        if difflib.get_close_matches(name.lower(), ["redact"]):
            redaction_problem = len(settings.problems) - 1
    return redaction_problem


def _read_key(settings: Settings, name: str, value: object) -> None:
    """Apply one top-level key of the file, which is a setting or a table."""
    if name in VARIABLES or name == "budgets":
        _set_or_report(settings, name, value, source=FILE, place=f"{FILE}, {name}")
    elif name not in NAMES:
        settings.problems.append(f"{FILE}: {values.unknown_name_message('setting', name, NAMES)}")
    elif not isinstance(value, dict):
        settings.problems.append(
            f"{FILE}, {name}: expected a table, [{name}], with a name for each entry"
        )
    else:
        _read_table(settings, name, value)


def _read_table(settings: Settings, table: str, entries: dict[str, object]) -> None:
    """Apply each valid entry of a table, and add a problem for each of the others."""
    settings.sources[table] = FILE
    for key, entry in entries.items():
        try:
            getattr(settings, table)[key] = _read_table_entry(table, key, entry)
        except ValueError as error:
            settings.problems.append(f'{FILE}, {table} "{key}": {error}')


def _read_table_entry(table: str, key: str, entry: object) -> Any:
    """Return the value of one entry of a table. Raise ValueError if it is not valid there."""
    if key in VARIABLES and not isinstance(entry, dict):
        raise ValueError(f"this is a setting; move it above [{table}]")
    if table in ALLOWED_ENTRIES and key not in ALLOWED_ENTRIES[table]:
        raise ValueError(values.unknown_name_message("entry", key, ALLOWED_ENTRIES[table]))
    return READERS[table](entry)
