"""Finding the secrets in the process's environment variables."""

from collections.abc import Iterator, Mapping
from urllib.parse import unquote

from otel_agent.base.redaction import forms, named, names, values
from otel_agent.base.redaction.names import Name

_SECRET_ENDINGS = (
    "_API_KEY",
    "_AUTH_TOKEN",
    "_SECRET_ACCESS_KEY",
    "OTEL_AGENT_TOKEN",
    "OTEL_AGENT_ADMIN_TOKEN",
)
# Elsewhere "pwd" is short for a password.
_WORKING_DIRECTORIES = ("PWD", "OLDPWD")


def secrets_in(variables: Mapping[str, str]) -> Iterator[str]:
    """Yield each value that has a secret's name, and each password inside a value.

    A password can be inside a URL or a connection string.
    """
    for name, written in variables.items():
        value = written.strip()
        if _is_secret(name, value):
            yield value
        for password in forms.url_passwords(value):
            yield unquote(password.of(value))
        if ";" in value:  # it may be a connection string
            for match in named.find(value):
                yield value[match.start : match.end]


def _is_secret(name: str, value: str) -> bool:
    """Return whether a variable's whole value is a secret."""
    if name.endswith(_SECRET_ENDINGS):
        return True
    if name in _WORKING_DIRECTORIES:
        return False
    kind = names.kind_of(name)
    return kind is not None and values.is_secret(Name(name, kind), value)
