"""What every wire protocol is read into."""

import bisect
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

from msgspec import Raw, Struct

from otel_agent.protocols import excerpts, lenient_json

if TYPE_CHECKING:
    from otel_agent.protocols.interface import Protocol

_OUTLINE_BYTES = 64 << 10  # of a message, to read its role


class Usage(Struct, frozen=True):
    """Tokens of one call. `input` includes cached tokens; `output` includes reasoning."""

    input: int
    output: int | None  # None: the stream stopped before it said
    cache_read: int = 0
    cache_write: int = 0
    reasoning: int = 0

    @property
    def uncached_input(self) -> int:
        # Some gateways report more cached tokens than input tokens.
        return max(0, self.input - self.cache_read - self.cache_write)


class Charge(Struct):
    """One billed run of a model. A call has several when the provider ran an advisor or a compaction."""

    usage: Usage
    model: str | None = None  # None: the call's own
    long_cache_write: int = (
        0  # of the cache writes: those for an hour at Anthropic, or for 12 hours at OpenAI
    )
    units: dict[str, int] = {}  # anything else that has a price, by its name in genai-prices


class ToolRequest(Struct):
    id: str | None
    name: str
    arguments: str = ""  # as the model wrote them, usually JSON
    built_in: bool = False  # no function, but a tool that the provider defines and the program runs, such as a shell


class ToolResult(Struct):
    id: str | None
    name: str | None
    content: Any
    failed: bool = False


class ProviderTool(Struct):
    """A tool that the provider ran during the call, such as a web search."""

    id: str | None
    name: str
    arguments: Any = None
    result: Any = None
    failed: bool = False
    server: str | None = None  # the MCP server that it called


class Message(Struct):
    role: Literal["system", "user", "assistant", "tool"]
    text: str = ""
    reasoning: str = ""
    tool_requests: list[ToolRequest] = []
    tool_results: list[ToolResult] = []

    def with_tool_role(self) -> "Message":
        """For protocols in which results come back as a user's message."""
        if self.tool_results:
            self.role = "tool"
        return self


class Response(Struct):
    id: str | None = None
    model: str | None = None
    text: str = ""
    reasoning: str = ""
    tool_requests: list[ToolRequest] = []
    refusal: str = ""
    provider_tools: list[ProviderTool] = []
    finish_reason: str | None = None
    other_choices: list["Response"] = []  # after the first, where several were asked for
    continues: bool = False  # the turn is not over, though no tool was asked for
    is_background: bool = False  # the provider works on it whether or not anybody is connected
    error: str | None = None
    usage: Usage | None = None
    charges: list[Charge] = []
    price_context: tuple[tuple[str, str], ...] = ()  # such as the service tier
    stated_cost: float | None = None  # the whole charge, in the provider's words
    stated_fee: float = 0.0  # a gateway's charge on top of the model's

    @property
    def message(self) -> Message:
        return Message("assistant", self.text, self.reasoning, self.tool_requests)

    @property
    def function_requests(self) -> list[dict[str, str | None]]:
        return [
            {"id": request.id, "name": request.name}
            for request in self.tool_requests
            if not request.built_in
        ]

    def saying(self, message: Message) -> "Response":
        self.text, self.reasoning, self.tool_requests = (
            message.text,
            message.reasoning,
            message.tool_requests,
        )
        return self


class Request(Struct):
    """A request, split but not decoded: an agent's history is long, and only its end is new."""

    protocol: "Protocol"
    body: bytes
    model: str | None = None
    stream: bool = False
    messages: list[Raw] = []
    system: Raw = Raw()
    tools: Raw = Raw()
    previous_response_id: str | None = None
    conversation: str | None = None  # which the provider keeps under this id
    _excerpt_bytes: list[int] | None = None  # for each message, once a server has needed them

    @property
    def continues(self) -> str | None:
        """What it names in place of resending its history."""
        return self.previous_response_id or self.conversation

    def message(self, index: int) -> Message:
        return self._read(self._document(index))

    def _read(self, document: Any) -> Message:
        message = self.protocol.read_message(document)
        if self._excerpt_bytes is not None:
            message.text = excerpts.without_excess_parts(message.text)
        return message

    def _document(self, index: int) -> Any:
        """Decode a message. A server reads only an excerpt of a very long turn."""
        if not self._reads_excerpts():
            return lenient_json.decode(self.messages[index])
        if self._excerpt_bytes is None:
            self._excerpt_bytes = self._share_out_excerpts()
        return lenient_json.decode(
            excerpts.shortened(self.messages[index], self._excerpt_bytes[index])
        )

    def _reads_excerpts(self) -> bool:
        # The body is empty in a request that stands for a part of another.
        may_be_long = not self.body or len(self.body) > excerpts.MAX_TEXT_BYTES
        return may_be_long and excerpts.meter.get() is not None

    def _share_out_excerpts(self) -> list[int]:
        """Return how much to read of each message. Those of one turn share the limit, as they are read together."""
        shares = []
        for _, turn in itertools.groupby(self.messages, key=self._is_the_models):
            lengths = [len(message) for message in turn]
            shares += [excerpts.common_length(lengths, excerpts.MAX_TEXT_BYTES)] * len(lengths)
        return shares

    def _is_the_models(self, message: Raw) -> bool:
        outline = lenient_json.decode(excerpts.shortened(message, _OUTLINE_BYTES))
        return self.protocol.read_message(outline).role == "assistant"

    def tail(self) -> list[Message]:
        """The messages since the model last spoke."""
        tail = []
        for index in reversed(range(len(self.messages))):
            document = self._document(index)
            if (
                type(document) is dict and document.get("role") == "assistant"
            ):  # which spares reading it
                break
            if (message := self._read(document)).role == "assistant":
                break
            tail.append(message)
        return tail[::-1]

    def results_before(self, tail: list[Message], most_messages: int) -> list[ToolResult]:
        """Some programs put each result right after its call, and some begin the model's answer for it."""
        end = len(self.messages) - len(tail)
        return [
            result
            for i in range(max(0, end - most_messages), end)
            for result in self.message(i).tool_results
        ]

    def newest_user_text(self) -> str | None:
        hint = self.protocol.user_hint
        last = b"".join(self.messages).rfind(hint)  # an agent's question is often far back
        stop = bisect.bisect(list(itertools.accumulate(map(len, self.messages))), last) + 1
        indexes = (
            i
            for i in reversed(range(len(self.messages))[:stop])
            if i == 0 or hint in bytes(self.messages[i])
        )
        messages = map(self.message, indexes)
        return next(
            (message.text for message in messages if message.role == "user" and message.text), None
        )

    def system_text(self, tail: Sequence[Message] = ()) -> str | None:
        """A `tail` that is all the messages spares reading them again."""
        system = excerpts.shortened(self.system) if self._reads_excerpts() else self.system
        texts = [self.protocol.read_system(lenient_json.decode(system))] if system else []
        for message in (
            tail
            if len(tail) == len(self.messages)
            else map(self.message, range(len(self.messages)))
        ):
            if message.role != "system":
                break
            texts.append(message.text)
        return "\n\n".join(filter(None, texts)) or None
