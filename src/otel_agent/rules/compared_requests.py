"""What makes two requests the same for a replay: all that the model sees, and nothing else."""

import hashlib
import re

import msgspec

from otel_agent.protocols import BY_NAME, lenient_json
from otel_agent.protocols.lenient_json import Object

# They say who asks and how the call is kept or billed. SDKs often draw them anew for each run.
_UNSEEN_FIELDS = frozenset(
    {
        "keep_alive",
        "labels",
        "litellm_metadata",
        "litellm_session_id",
        "litellm_trace_id",
        "metadata",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "request_id",
        "requestMetadata",
        "safety_identifier",
        "service_tier",
        "session_id",
        "store",
        "stream_options",  # we may have added it ourselves, to get a stream's usage
        "trace",
        "user",
    }
)
_PROTOCOL = "(protocol)"
# The value of a field such as "id", "tool_call_id" or "toolUseId"
_ID_VALUE = re.compile(rb'(?:(?<="id":")|(?<=_id":")|(?<=Id":"))[^"]+')


def compared_fields(protocol: str, model: str | None, body: bytes) -> Object:
    """Return the fields by which requests are compared."""
    fields: Object = {_PROTOCOL: protocol, "model": model}  # the model may be only in the path
    fields |= lenient_json.obj(lenient_json.decode(body))
    return {name: value for name, value in fields.items() if name not in _UNSEEN_FIELDS}


def canonical_json(fields: Object) -> bytes:
    return msgspec.json.encode(fields, order="deterministic")


def exact_key(fields: Object) -> bytes:
    """Return a key that equal requests share."""
    return hashlib.sha256(canonical_json(fields)).digest()


def key_without_ids(fields: Object) -> bytes:
    """Return a key that requests share if they differ only in the ids of their tool calls.

    Where a provider gives tool calls no ids, frameworks draw random ones.
    """
    text = canonical_json(fields)
    numbers = _numbers_of_tool_calls(fields[_PROTOCOL], text)
    renumbered = _ID_VALUE.sub(lambda value: numbers.get(value[0], value[0]), text)
    return hashlib.sha256(renumbered).digest()


def _numbers_of_tool_calls(protocol: str, body: bytes) -> dict[bytes, bytes]:
    """Number the tool calls in a request's messages, by their ids."""
    request = BY_NAME[protocol].read_request("", body) if protocol in BY_NAME else None
    if request is None:
        return {}
    numbers: dict[bytes, bytes] = {}
    for index in range(len(request.messages)):
        for tool in request.message(index).tool_requests:
            if tool.id:
                numbers.setdefault(tool.id.encode(errors="replace"), b"#%d" % len(numbers))
    return numbers
