"""The secrets in the process's own variables."""

from collections.abc import Iterator, Mapping
from urllib.parse import unquote

from otel_agent.base.redaction import forms, named, names, values
from otel_agent.base.redaction.names import Name

_ALWAYS_SECRET = (
    "_API_KEY",
    "_AUTH_TOKEN",
    "_SECRET_ACCESS_KEY",
    "OTEL_AGENT_TOKEN",
    "OTEL_AGENT_ADMIN_TOKEN",
)
_WORKING_DIRECTORIES = ("PWD", "OLDPWD")


def secrets_in(variables: Mapping[str, str]) -> Iterator[str]:
    """Yield the values of variables with secret names, and the passwords in URLs and connection strings."""
    for name, written in variables.items():
        value = written.strip()
        if _is_secret(name, value):
            yield value
        for start, end in forms.url_passwords(value):
            yield unquote(value[start:end])
        if ";" in value:
            yield from (value[match.start : match.end] for match in named.find(value))


def _is_secret(name: str, value: str) -> bool:
    if name.endswith(_ALWAYS_SECRET):
        return True
    if name in _WORKING_DIRECTORIES:
        return False
    kind = names.kind_of(name)
    return kind is not None and values.is_secret(Name(name, kind), value)
