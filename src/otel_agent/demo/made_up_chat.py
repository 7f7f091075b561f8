"""Building a chat of the past, as the spans that an agent would have sent."""

import json
import random
from typing import Any, NamedTuple

from otel_agent.base import attributes as attr
from otel_agent.protocols import genai
from otel_agent.spans import ChatContent, Invocation, SpanData, SpanEvent
from otel_agent.store.db.rows import timestamp

_SECOND_NS = 10**9
_GAP_BETWEEN_SPANS_NS = 2_000_000
_SECONDS_PER_CALL = {"gpt-5-mini": 0.9, "gpt-5": 2.6, "claude-haiku-4-5": 0.8}
_CHARACTERS_PER_TOKEN = 4
_CACHE_BLOCK_TOKENS = 128  # a provider caches a prompt in whole blocks
_EXTRA_OUTPUT_TOKENS = 60  # in each reply, beyond its text


class Agent(NamedTuple):
    """A made-up agent. In its system prompt, `{time}` stands for the time of each call."""

    name: str
    model: str
    system_prompt: str
    prompt_version: str


class Conversation:
    """One made-up session. It holds the clock, the history and the spans that its chats share."""

    def __init__(self, rng: random.Random, session: str, user: str | None, start_ns: int) -> None:
        self.rng = rng
        self.session = session
        self.user = user
        self.now_ns = start_ns
        self.spans: list[SpanData] = []
        self.history: list[dict[str, Any]] = []
        self.last_prompt_tokens = 0

    def wait(self, seconds: float) -> None:
        """Move the clock on by about this much."""
        self.now_ns += int(seconds * self.rng.lognormvariate(0, 0.3) * _SECOND_NS)


class MadeUpChat:
    """Adds the spans of one chat to a conversation, step by step.

    A chat with a `parent` is a sub-agent's. It has a history of its own, which is never cached.
    """

    def __init__(
        self, conversation: Conversation, agent: Agent, parent: "MadeUpChat | None" = None
    ) -> None:
        self._conversation = conversation
        self._agent = agent
        self._is_sub_agent = parent is not None
        self._events: list[SpanEvent] = []
        self._history: list[dict[str, Any]]
        self.trace_id: int
        if parent:
            self._history = []
            self.trace_id = parent.trace_id
            parent_id = parent._span.span_id
        else:
            self._history = conversation.history
            self.trace_id = conversation.rng.getrandbits(128)
            parent_id = None

        attributes = {
            attr.OPERATION: attr.INVOKE_AGENT,
            attr.AGENT_NAME: agent.name,
            "otel_agent.prompt_version": agent.prompt_version,
        }
        if conversation.user:
            attributes[attr.USER] = conversation.user
        name = f"invoke_agent {agent.name}"
        self._span: SpanData = self._add_span(name, attributes, parent_id, seconds=0)

    def receive(self, message: str, *attachments: dict[str, str]) -> None:
        """Add the user's message to the history."""
        self._history.append({"role": "user", "parts": [*genai.text_parts(message), *attachments]})

    def call_tool(
        self,
        tool: str,
        arguments: dict[str, Any],
        *,
        result: object,
        seconds: float = 0.2,
        fails: bool = False,
    ) -> None:
        """Add a model call that asks for a tool, and then the tool's run."""
        call_id = f"call_{self._conversation.rng.getrandbits(48):012x}"
        self._call_model({"type": "tool_call", "id": call_id, "name": tool, "arguments": arguments})
        attributes = {
            attr.TOOL_NAME: tool,
            attr.TOOL_CALL_ID: call_id,
            attr.TOOL_ARGUMENTS: json.dumps(arguments),
            attr.OPERATION: attr.EXECUTE_TOOL,
            attr.TOOL_RESULT: json.dumps(result),
        }
        span = self._add_span(f"execute_tool {tool}", attributes, self._span.span_id, seconds)
        if fails:
            span.error = str(result)
        response = {"type": "tool_call_response", "id": call_id, "response": result}
        self._history.append({"role": "tool", "parts": [response]})

    def answer(self, text: str) -> None:
        """End the chat with a model call that answers."""
        self._call_model({"type": "text", "content": text})
        self._span.end_time = self._conversation.now_ns

    def fail(self, error: str, *, after_seconds: float) -> None:
        """End the chat with an error."""
        self._conversation.wait(after_seconds)
        self._span.error = error
        self._span.end_time = self._conversation.now_ns

    def rate(self, name: str, value: float, comment: str | None = None) -> None:
        """Give the chat a score."""
        attributes = {
            attr.EVALUATION_NAME: name,
            attr.EVALUATION_VALUE: value,
            attr.EVALUATION_COMMENT: comment,
        }
        self._events.append(SpanEvent(attr.EVALUATION_EVENT, attributes, self._conversation.now_ns))
        self._span.events = self._events

    def mark_as_made_by(self, target: str) -> None:
        """Name the function that does what this chat did, for a scenario to call."""
        self._span.content = ChatContent(invocation=Invocation(target, message=""))

    def mark_as_scenario(self, dataset_id: str, scenario_id: str) -> None:
        """Make the chat look like one that `otel-agent evals` started."""
        ids = {attr.DATASET_ID: dataset_id, attr.SCENARIO_ID: scenario_id}
        self._span.attributes = {**self._span.attributes, **ids}

    def _call_model(self, part: dict[str, Any]) -> None:
        """Add a model call that is sent the whole history, and replies with this one part."""
        model = self._agent.model
        now = timestamp(self._conversation.now_ns)
        system_prompt = self._agent.system_prompt.replace("{time}", now)
        system_message = {"role": "system", "parts": genai.text_parts(system_prompt)}
        prompt = json.dumps([system_message, *self._history])
        reply = {"role": "assistant", "parts": [part]}

        prompt_tokens = len(prompt) // _CHARACTERS_PER_TOKEN
        output_tokens = len(str(part)) // _CHARACTERS_PER_TOKEN + _EXTRA_OUTPUT_TOKENS
        attributes = {
            attr.OPERATION: "chat",
            attr.PROVIDER: "anthropic" if "claude" in model else "openai",
            attr.REQUEST_MODEL: model,
            attr.INPUT_MESSAGES: prompt,
            attr.OUTPUT_MESSAGES: json.dumps([reply]),
            attr.USAGE + attr.INPUT_TOKENS: prompt_tokens,
            attr.USAGE + attr.CACHE_READ_TOKENS: self._cached_tokens(),
            attr.USAGE + attr.OUTPUT_TOKENS: output_tokens,
        }
        self._add_span(f"chat {model}", attributes, self._span.span_id, _SECONDS_PER_CALL[model])
        self._history.append(reply)
        if not self._is_sub_agent:
            self._conversation.last_prompt_tokens = prompt_tokens

    def _cached_tokens(self) -> int:
        """Return how much of the next prompt is cached. One that starts with the time never is."""
        if self._is_sub_agent or "{time}" in self._agent.system_prompt:
            return 0
        return self._conversation.last_prompt_tokens // _CACHE_BLOCK_TOKENS * _CACHE_BLOCK_TOKENS

    def _add_span(
        self, name: str, attributes: dict[str, Any], parent_id: int | None, seconds: float
    ) -> SpanData:
        """Add a span that starts now and takes about `seconds`, and move the clock past it."""
        conversation = self._conversation
        start_ns = conversation.now_ns
        conversation.wait(seconds)
        span = SpanData(
            name=name,
            trace_id=self.trace_id,
            span_id=conversation.rng.getrandbits(64),
            parent_id=parent_id,
            attributes=attributes | {attr.SESSION: conversation.session},
            start_time=start_ns,
            end_time=conversation.now_ns,
            resource={},
            library="demo",
        )
        conversation.spans.append(span)
        conversation.now_ns += _GAP_BETWEEN_SPANS_NS
        return span
