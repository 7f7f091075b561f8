"""`record_call`, for models that are not reached over HTTP."""

import operator
import time
from collections.abc import Mapping, Sequence
from typing import Any

from otel_agent.base.guard import guard, warn_once
from otel_agent.protocols import BY_NAME, genai, lenient_json
from otel_agent.protocols.types import Charge, Message, Response, Usage
from otel_agent.spans import CallContent
from otel_agent.tracing import state
from otel_agent.tracing.call import Call, Ending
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

    `messages` is the prompt, or `{"role", "content"}` mappings; `text` is the answer. `input_tokens` includes
    cached tokens, and `output_tokens` includes reasoning. Without `cost_usd`, the call is priced by its model.
    """
    with guard:
        end_ns = time.time_ns()
        if (active := state.ready()) is None:
            return
        model = label(model)
        response = Response(model=model, text="" if text is None else label(text))
        response.stated_cost = _amount("cost_usd", cost_usd)
        response.error = None if error is None else label(error)
        if (all_input := _tokens("input_tokens", input_tokens)) is not None:
            parts = {
                "cache_read": cache_read_tokens,
                "cache_write": cache_write_tokens,
                "reasoning": reasoning_tokens,
            }
            counts = {name: _tokens(f"{name}_tokens", value) or 0 for name, value in parts.items()}
            response.usage = Usage(all_input, _tokens("output_tokens", output_tokens), **counts)
            response.charges = [Charge(response.usage)]

        request = genai.GENAI.read_request(
            "", genai.request_body([genai.write_message(m) for m in _read(messages)])
        )
        request.model = model
        seller = (
            label(provider)
            if provider
            else active.providers.identify("", None, "", model) or "unknown"
        )
        start_ns = end_ns - int((_amount("latency_ms", latency_ms) or 0) * 1e6)
        content = CallContent(
            request, response, genai.response_body([genai.write_message(response.message)])
        )
        exception = error if isinstance(error, BaseException) else None
        ending = Ending(
            "completed" if error is None else "error", exception=exception, end_ns=end_ns
        )
        call = Call(active, request, seller, start_ns=start_ns)
        call.start_in_the_past()
        call.finish(content, ending)


def _read(messages: object) -> list[Message]:
    if isinstance(messages, str):
        return [Message("user", label(messages))]
    listed = messages if isinstance(messages, Sequence) else ()
    return [BY_NAME["openai-chat"].read_message(PlainCopy(message).value) for message in listed]


def _tokens(name: str, value: Any) -> int | None:
    count = lenient_json.count(
        operator.index(value) if hasattr(value, "__index__") else value
    )  # NumPy's integers too
    if count is None and value is not None:
        warn_once(f"record_call: {name} must be a whole number, 0 or more, so it was left out")
    return count


def _amount(name: str, value: Any) -> float | None:
    amount = lenient_json.money(float(value)) if hasattr(value, "__float__") else None
    if amount is None and value is not None:
        warn_once(f"record_call: {name} must be a number, 0 or more, so it was left out")
    return amount
