"""Find the credentials in an HTTP request, so that they can be redacted.

Headers and URLs are never recorded, but errors and prompts can echo them.
"""

import base64
import contextlib
import functools
import re
from collections.abc import Sequence
from urllib.parse import parse_qsl

from otel_agent.base.redaction import Redactor

# Such as "x-api-key", "Authorization" and "access_token", but not "monkey" or "Idempotency-Key"
_SECRET_NAME = re.compile(
    r"(?<![a-z])(?<!idempotency-)"
    r"((api|access)?(key|token)|secret|password|auth|authorization|cookie|sig|signature)$",
    re.IGNORECASE,
)


def learn(redactor: Redactor, headers: Sequence[tuple[bytes, bytes]], query: bytes) -> None:
    """Teach the redactor each credential in the headers, the query and the environment."""
    redactor.learn_new_variables()
    names = tuple([name for name, _ in headers])
    for index in _indexes_of_secrets(names):
        _, value = headers[index]
        _learn_header(redactor, value.decode("latin-1"))
    if query:
        for parameter, parameter_value in parse_qsl(query.decode("latin-1")):
            if _SECRET_NAME.search(parameter):
                redactor.learn(parameter_value)


@functools.lru_cache(maxsize=256)  # a client sends the same header names with every call
def _indexes_of_secrets(names: tuple[bytes, ...]) -> list[int]:
    return [
        index for index, name in enumerate(names) if _SECRET_NAME.search(name.decode("latin-1"))
    ]


def _learn_header(redactor: Redactor, value: str) -> None:
    """Learn the credential in a header, with or without a scheme such as Bearer or Basic."""
    scheme, _, credential = value.strip().rpartition(" ")
    if scheme.startswith("AWS4-"):
        return  # a signature, which is new each time and gives nothing away
    redactor.learn(credential)
    if scheme.lower() == "basic":  # also how a password in the URL is sent
        with contextlib.suppress(ValueError):
            _, _, password = base64.b64decode(credential).decode().partition(":")
            redactor.learn(password)
