"""`record_call`, for models that are not reached over HTTP."""

import operator
import time
from collections.abc import Mapping, Sequence
from typing import Any

from otel_agent.base.guard import guard, warn_once
from otel_agent.protocols import BY_NAME, genai, lenient_json
from otel_agent.protocols.types import Charge, Message, Request, Response, Usage
from otel_agent.spans import CallContent
from otel_agent.tracing import state
from otel_agent.tracing.call import Call
from otel_agent.tracing.endings import Ending
from otel_agent.tracing.state import Recorder
from otel_agent.tracing.values import PlainCopy, label


def record_call(
    model: str,
    *,
    provider: str | None = None,
    messages: str | Sequence[Mapping[str, Any]] | None = None,
    text: str | None = None,
    input_tokens: int | None = None,
    output_tokens: int | None = None,
    cache_read_tokens: int = 0,
    cache_write_tokens: int = 0,
    reasoning_tokens: int = 0,
    cost_usd: float | None = None,
    latency_ms: float = 0,
    error: str | BaseException | None = None,
) -> None:
    """Record a call that has just ended, to a model that is not reached over HTTP.

    `messages` is the prompt, or `{"role", "content"}` mappings. `text` is the answer.
    `input_tokens` includes cached tokens, and `output_tokens` includes reasoning. Without
    `cost_usd`, the call is priced by its model.
    """
    with guard:
        end_ns = time.time_ns()
        recorder = state.ready()
        if recorder is None:
            return
        model = label(model)
        response = Response(model=model, stated_cost=_checked_amount("cost_usd", cost_usd))
        if text is not None:
            response.text = label(text)
        if error is not None:
            response.error = label(error)
        all_input = _checked_tokens("input_tokens", input_tokens)
        if all_input is not None:
            response.usage = Usage(
                input=all_input,
                output=_checked_tokens("output_tokens", output_tokens),
                cache_read=_checked_tokens("cache_read_tokens", cache_read_tokens) or 0,
                cache_write=_checked_tokens("cache_write_tokens", cache_write_tokens) or 0,
                reasoning=_checked_tokens("reasoning_tokens", reasoning_tokens) or 0,
            )
            response.charges = [Charge(response.usage)]

        request = _make_request(model, messages)
        response_body = genai.response_body([genai.write_message(response.message)])
        latency_ns = int((_checked_amount("latency_ms", latency_ms) or 0) * 1e6)
        provider = _provider_name(recorder, provider, model)
        call = Call(recorder, request, provider, start_ns=end_ns - latency_ns)
        call.start_in_the_past()
        call.finish(CallContent(request, response, response_body), _ending(error, end_ns))


def _make_request(model: str, messages: object) -> Request:
    """Return a request whose body holds the messages, in the form of the GenAI conventions."""
    body = genai.request_body([genai.write_message(one) for one in _read_messages(messages)])
    request = genai.GENAI.read_request("", body)
    request.model = model
    return request


def _read_messages(messages: object) -> list[Message]:
    """Read a prompt, or a sequence of messages in OpenAI's form. Anything else has no messages."""
    if isinstance(messages, str):
        return [Message("user", label(messages))]
    if not isinstance(messages, Sequence):
        return []
    return [BY_NAME["openai-chat"].read_message(PlainCopy(message).value) for message in messages]


def _provider_name(recorder: Recorder, given: str | None, model: str) -> str:
    """Return the provider that the program names, or else the one that the model suggests."""
    if given:
        return label(given)
    return recorder.providers.identify("", None, "", model) or "unknown"


def _ending(error: str | BaseException | None, end_ns: int) -> Ending:
    if error is None:
        return Ending("completed", end_ns=end_ns)
    if isinstance(error, BaseException):
        return Ending("error", exception=error, end_ns=end_ns)
    return Ending("error", end_ns=end_ns)


def _checked_tokens(name: str, value: Any) -> int | None:
    """Return an argument as a count of tokens. Warn and return None if it is not one."""
    if hasattr(value, "__index__"):  # as NumPy's integers have
        value = operator.index(value)
    count = lenient_json.count(value)
    if count is None and value is not None:
        warn_once(f"record_call: {name} must be a whole number, 0 or more, so it was left out")
    return count


def _checked_amount(name: str, value: Any) -> float | None:
    """Return an argument as a number, 0 or more. Warn and return None if it is not one."""
    amount = None
    if hasattr(value, "__float__"):
        amount = lenient_json.money(float(value))
    if amount is None and value is not None:
        warn_once(f"record_call: {name} must be a number, 0 or more, so it was left out")
    return amount
