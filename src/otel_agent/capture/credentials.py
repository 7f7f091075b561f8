"""Finding the credentials in a request. Headers and URLs are never recorded, but errors and prompts can echo them."""

import base64
import contextlib
import functools
import operator
import re
from collections.abc import Sequence
from urllib.parse import parse_qsl

from otel_agent.base.redaction import Redactor

_SECRET_NAME = re.compile(
    r"(?<![a-z])(?<!idempotency-)((api|access)?(key|token)|secret|password|auth|authorization|cookie|sig|signature)$",
    re.I,
)


@functools.lru_cache(maxsize=256)
def _secret_places(names: tuple[bytes, ...]) -> list[int]:
    return [
        place for place, name in enumerate(names) if _SECRET_NAME.search(name.decode("latin-1"))
    ]


def learn(redactor: Redactor, headers: Sequence[tuple[bytes, bytes]], query: bytes) -> None:
    redactor.learn_new_variables()
    for place in _secret_places(tuple(map(operator.itemgetter(0), headers))):
        scheme, _, credential = headers[place][1].decode("latin-1").strip().rpartition(" ")
        if scheme.startswith("AWS4-"):
            continue  # a signature, which is new each time and gives nothing away
        redactor.learn(credential)
        if scheme.lower() == "basic":  # also how a password in the URL is sent
            with contextlib.suppress(ValueError):
                redactor.learn(base64.b64decode(credential).decode().partition(":")[2])
    if query:
        for parameter, value in parse_qsl(query.decode("latin-1")):
            if _SECRET_NAME.search(parameter):
                redactor.learn(value)
