"""A chat of the past, as the spans that an agent would have sent."""

import json
import random
from typing import Any

from otel_agent.base import attributes as attr
from otel_agent.protocols import genai
from otel_agent.spans import SpanData, SpanEvent
from otel_agent.store.db.rows import timestamp

_SECOND = 10**9
_SECONDS_A_CALL = {"gpt-5-mini": 0.9, "gpt-5": 2.6, "claude-haiku-4-5": 0.8}


class Conversation:
    def __init__(
        self, chance: random.Random, session: str, user: str | None, start_ns: int
    ) -> None:
        self.chance, self.session, self.user, self.now_ns = chance, session, user, start_ns
        self.spans: list[SpanData] = []
        self.history: list[dict[str, Any]] = []
        self.cached_tokens = 0

    def wait(self, seconds: float) -> None:
        self.now_ns += int(seconds * self.chance.lognormvariate(0, 0.3) * _SECOND)


class MadeUpChat:
    def __init__(
        self,
        talk: Conversation,
        agent: str,
        model: str,
        system: str,
        version: str,
        parent: "MadeUpChat | None" = None,
    ) -> None:
        self._talk, self._model, self._system = talk, model, system
        self._history = [] if parent else talk.history
        self.trace_id: int = parent.trace_id if parent else talk.chance.getrandbits(128)
        own = {
            attr.OPERATION: attr.INVOKE_AGENT,
            attr.AGENT_NAME: agent,
            "otel_agent.prompt_version": version,
        }
        self._id: int | None = parent._id if parent else None
        self._span = self._add(
            f"invoke_agent {agent}", own | ({attr.USER: talk.user} if talk.user else {}), 0
        )
        self._id, self._events = self._span.span_id, list[SpanEvent]()

    def hear(self, request: str, *attachments: dict[str, str]) -> None:
        self._history.append({"role": "user", "parts": [*genai.text_parts(request), *attachments]})

    def use(
        self,
        tool: str,
        arguments: dict[str, Any],
        result: object,
        seconds: float = 0.2,
        fails: bool = False,
    ) -> None:
        call_id = f"call_{self._talk.chance.getrandbits(48):012x}"
        self._call({"type": "tool_call", "id": call_id, "name": tool, "arguments": arguments})
        told = {
            attr.TOOL_NAME: tool,
            attr.TOOL_CALL_ID: call_id,
            attr.TOOL_ARGUMENTS: json.dumps(arguments),
        }
        told |= {attr.OPERATION: attr.EXECUTE_TOOL, attr.TOOL_RESULT: json.dumps(result)}
        self._add(f"execute_tool {tool}", told, seconds).error = str(result) if fails else None
        self._history.append(
            {
                "role": "tool",
                "parts": [{"type": "tool_call_response", "id": call_id, "response": result}],
            }
        )

    def answer(self, text: str) -> None:
        self._call({"type": "text", "content": text})
        self._span.end_time = self._talk.now_ns

    def fail(self, error: str, seconds: float) -> None:
        self._talk.wait(seconds)
        self._span.error, self._span.end_time = error, self._talk.now_ns

    def rate(self, name: str, value: float, comment: str | None = None) -> None:
        fields = {
            attr.EVALUATION_NAME: name,
            attr.EVALUATION_VALUE: value,
            attr.EVALUATION_COMMENT: comment,
        }
        self._events.append(SpanEvent(attr.EVALUATION_EVENT, fields, self._talk.now_ns))
        self._span.events = self._events

    def _call(self, part: dict[str, Any]) -> None:
        """Four characters make a token. A system prompt that starts with the time is never in the cache."""
        talk, reply = self._talk, {"role": "assistant", "parts": [part]}
        system = self._system.replace("{time}", timestamp(talk.now_ns))
        sent = json.dumps([{"role": "system", "parts": genai.text_parts(system)}, *self._history])
        tokens, is_own = len(sent) // 4, self._history is talk.history
        cached = talk.cached_tokens // 128 * 128 if is_own and system == self._system else 0
        talk.cached_tokens = tokens if is_own else talk.cached_tokens
        usage = {
            attr.INPUT_TOKENS: tokens,
            attr.CACHE_READ_TOKENS: cached,
            attr.OUTPUT_TOKENS: len(str(part)) // 4 + 60,
        }
        told = {
            attr.OPERATION: "chat",
            attr.PROVIDER: "anthropic" if "claude" in self._model else "openai",
        }
        told |= {
            attr.REQUEST_MODEL: self._model,
            attr.INPUT_MESSAGES: sent,
            attr.OUTPUT_MESSAGES: json.dumps([reply]),
        }
        counts = {attr.USAGE + name: count for name, count in usage.items()}
        self._add(f"chat {self._model}", {**told, **counts}, _SECONDS_A_CALL[self._model])
        self._history.append(reply)

    def _add(self, name: str, attributes: dict[str, Any], seconds: float) -> SpanData:
        talk, start = self._talk, self._talk.now_ns
        talk.wait(seconds)
        ids = (self.trace_id, talk.chance.getrandbits(64), self._id)
        span = SpanData(
            name,
            *ids,
            attributes | {attr.SESSION: talk.session},
            start,
            talk.now_ns,
            resource={},
            library="demo",
        )
        talk.spans.append(span)
        talk.now_ns += 2_000_000
        return span
