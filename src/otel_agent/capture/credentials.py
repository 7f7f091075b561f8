"""Finding the credentials in a request. Headers and URLs are never recorded, but errors and prompts can echo them."""

import base64
import contextlib
import functools
import re
from collections.abc import Iterable
from urllib.parse import parse_qsl

from otel_agent.redaction import Redactor

_SECRET_NAME = re.compile(
    r"(?<![a-z])(?<!idempotency-)((api|access)?(key|token)|secret|password|auth|authorization|cookie|sig|signature)$",
    re.I,
)


@functools.lru_cache(maxsize=512)
def _is_secret(name: bytes) -> bool:
    return bool(_SECRET_NAME.search(name.decode("latin-1")))


def learn(redactor: Redactor, headers: Iterable[tuple[bytes, bytes]], query: bytes) -> None:
    for name, raw in headers:
        if _is_secret(name):
            scheme, _, credential = raw.decode("latin-1").strip().rpartition(" ")
            if scheme.startswith("AWS4-"):
                continue  # a signature, which is new each time and gives nothing away
            redactor.learn(credential)
            if scheme.lower() == "basic":  # also how a password in the URL is sent
                with contextlib.suppress(ValueError):
                    redactor.learn(base64.b64decode(credential).decode().partition(":")[2])
    if query:
        for parameter, value in parse_qsl(query.decode("latin-1")):
            if _is_secret(parameter.encode()):
                redactor.learn(value)
