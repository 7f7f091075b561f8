"""How a model call ended, and the attributes that its span gets for that."""

from typing import Any, Literal

from msgspec import Struct

from otel_agent.base import attributes as attr
from otel_agent.protocols import lenient_json
from otel_agent.protocols.openai_responses import UNFINISHED
from otel_agent.protocols.types import Response, Usage
from otel_agent.rules.replay import RecordedAnswer

Outcome = Literal["completed", "error", "closed", "cancelled", "abandoned"]

_RETRIED_CLIENT_ERRORS = (408, 409, 429)


class Ending(Struct):
    """How a call went, apart from what the model said."""

    outcome: Outcome = "completed"
    http_status: int | None = None
    exception: BaseException | None = None
    rejected: bool = False  # the model never ran, so nothing was billed
    first_chunk_ns: int | None = None
    first_token_ns: int | None = None
    end_ns: int | None = None
    replayed: RecordedAnswer | None = None
    is_gateway_cache_hit: bool = False
    proxy_call: str | None = None  # if it went through our proxy, which has recorded it too

    @property
    def may_be_retried(self) -> bool:
        """Whether an SDK sends the HTTP request again after this ending."""
        status = self.http_status or 0
        if 300 <= status < 400:  # it follows the redirect
            return True
        if self.outcome != "error":
            return False
        is_client_error = 400 <= status < 500
        return status in _RETRIED_CLIENT_ERRORS or not is_client_error


def is_unfinished(response: Response) -> bool:
    """Whether the provider is still working on this background response."""
    return response.finish_reason is None or response.finish_reason in UNFINISHED


def response_attributes(response: Response, ending: Ending) -> dict[str, Any]:
    """Return the attributes that describe a call's response. What is unknown is left out."""
    attributes: dict[str, Any] = {attr.OUTCOME: ending.outcome}
    if ending.http_status is not None:
        attributes[attr.HTTP_STATUS] = ending.http_status
    if response.id is not None:
        attributes[attr.RESPONSE_ID] = response.id
    if response.model is not None:
        attributes[attr.RESPONSE_MODEL] = response.model
    if response.finish_reason:
        attributes[attr.FINISH_REASONS] = _finish_reasons(response)
    if response.tool_requests and response.function_requests:
        attributes[attr.TOOL_REQUESTS] = lenient_json.encode(response.function_requests)
    if ending.proxy_call is not None:
        attributes[attr.PROXY_CALL] = ending.proxy_call
    if response.usage:
        for name, count in token_counts(response.usage).items():
            attributes[attr.USAGE + name] = count
    return attributes


def _finish_reasons(response: Response) -> tuple[str, ...]:
    """Return the finish reason of each choice."""
    reasons = []
    for choice in (response, *response.other_choices):
        reasons.append(choice.finish_reason or "error")
    return tuple(reasons)


def token_counts(usage: Usage) -> dict[str, int]:
    """Return each known count of tokens, under the last part of its attribute's name."""
    counts = {
        attr.INPUT_TOKENS: usage.input,
        attr.CACHE_READ_TOKENS: usage.cache_read,
        attr.CACHE_WRITE_TOKENS: usage.cache_write,
    }
    if usage.output is not None:
        counts[attr.OUTPUT_TOKENS] = usage.output
        counts[attr.REASONING_TOKENS] = usage.reasoning
    return counts
