"""Defines the requests, responses and messages that every wire protocol is read into."""

import bisect
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Literal

from msgspec import Raw, Struct

from otel_agent.protocols import excerpts, lenient_json

# In a response's price context: the call went to an endpoint that keeps it in one region
REGIONAL = ("endpoint", "regional")
_MAX_BYTES_TO_READ_A_ROLE = 64 << 10


class Usage(Struct, frozen=True):
    """Counts the tokens of one call. `input` includes cached tokens, and `output` reasoning."""

    input: int
    output: int | None  # None if the stream stopped before it gave the count
    cache_read: int = 0
    cache_write: int = 0
    reasoning: int = 0

    @property
    def uncached_input(self) -> int:
        # Some gateways report more cached tokens than input tokens.
        return max(0, self.input - self.cache_read - self.cache_write)


class Charge(Struct):
    """Describes one billed run of a model.

    A call has several when the provider also ran an advisor or a compaction.
    """

    usage: Usage
    model: str | None = None  # None means the call's own model
    # The part of the cache writes that is kept for an hour at Anthropic, or 12 hours at OpenAI.
    long_cache_write: int = 0
    units: dict[str, int] = {}  # anything else that has a price, by its name in genai-prices
    has_tokens: bool = True  # False if the provider counts none, as for a minute of audio


class ToolRequest(Struct):
    """Describes a tool that the model asks the program to run."""

    id: str | None
    name: str
    arguments: str = ""  # as the model wrote them, usually JSON
    # True for a tool that the provider defines, such as a shell, in place of a function.
    built_in: bool = False


class ToolResult(Struct):
    """Holds what the program sends back to the model for one tool request."""

    id: str | None
    name: str | None
    content: Any
    failed: bool = False


class ProviderTool(Struct):
    """Describes a tool that the provider ran during the call, such as a web search."""

    id: str | None
    name: str
    arguments: Any = None
    result: Any = None
    failed: bool = False
    server: str | None = None  # the MCP server that it called


class Message(Struct):
    """Holds one message of a conversation."""

    role: Literal["system", "user", "assistant", "tool"]
    text: str = ""
    reasoning: str = ""
    tool_requests: list[ToolRequest] = []
    tool_results: list[ToolResult] = []

    def with_tool_role(self) -> "Message":
        """Change the role to "tool" if the message has results, and return the message.

        Some protocols send the results of tools in a user's message.
        """
        if self.tool_results:
            self.role = "tool"
        return self


class Response(Struct):
    """Holds the model's reply to one call, and what the call is billed for."""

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
    stated_cost: float | None = None  # the whole charge, as the provider states it
    stated_fee: float = 0.0  # a gateway's charge on top of the model's

    @property
    def message(self) -> Message:
        """Return the reply as a message of the conversation."""
        return Message("assistant", self.text, self.reasoning, self.tool_requests)

    @property
    def function_requests(self) -> list[dict[str, str | None]]:
        """Return the id and the name of each requested tool, apart from built-in ones."""
        return [
            {"id": request.id, "name": request.name}
            for request in self.tool_requests
            if not request.built_in
        ]

    def set_message(self, message: Message) -> None:
        """Take the reply's text, reasoning and tool requests from a message."""
        self.text = message.text
        self.reasoning = message.reasoning
        self.tool_requests = message.tool_requests

    def set_service_tier(self, tier: str | None) -> None:
        """Make the service tier the price context, if the provider named one."""
        if tier:
            self.price_context = (("service_tier", tier),)


class RequestFormat(ABC):
    """Reads the requests of one wire format.

    This is the half of `interface.Protocol` that a `Request` needs to decode itself on demand.
    """

    name: str
    operation: str = "chat"
    # Bytes that every user message but the first contains. Other messages need not be decoded.
    user_hint: ClassVar[bytes] = b'"user"'

    @abstractmethod
    def read_request(self, path: str, body: bytes) -> "Request | None":
        """Split a request body into its parts. The path is empty for a stored body.

        Return None for another API's request, at a path that only looks like this protocol's.
        """

    @abstractmethod
    def read_message(self, message: Any) -> Message:
        """Read one decoded item of a request's `messages`."""

    def read_system(self, system: Any) -> str:
        """Return the text of a request's decoded `system` field."""
        return lenient_json.joined_text(system, "\n\n")


class Request(Struct):
    """Holds a request body that is split into messages, and decodes each on demand.

    An agent's history is long, and only its end is new.
    """

    protocol: RequestFormat
    body: bytes
    model: str | None = None
    stream: bool = False
    messages: list[Raw] = []
    system: Raw = Raw()
    tools: Raw = Raw()
    previous_response_id: str | None = None
    conversation: str | None = None  # the id of a conversation that the provider keeps
    # How much of each message to read. It is set once a server reads excerpts of this request.
    _excerpt_bytes: list[int] | None = None

    @property
    def continues(self) -> str | None:
        """Return the id that the request names in place of resending its history."""
        return self.previous_response_id or self.conversation

    def message(self, index: int) -> Message:
        """Decode and read one message."""
        return self._read(self._decode(index))

    def tail(self) -> list[Message]:
        """Return the messages that follow the model's latest reply."""
        tail = []
        for index in reversed(range(len(self.messages))):
            document = self._decode(index)
            # In most protocols the role is plain to see, which spares reading the reply.
            if type(document) is dict and document.get("role") == "assistant":
                break
            message = self._read(document)
            if message.role == "assistant":
                break
            tail.append(message)
        tail.reverse()
        return tail

    def results_before(self, tail: list[Message], max_messages: int) -> list[ToolResult]:
        """Return the tool results in the last few messages before the tail.

        Some programs put each result right after its tool request. Others end the request with
        the start of the model's answer. Either way, new results are not in the tail.
        """
        end = len(self.messages) - len(tail)
        results = []
        for index in range(max(0, end - max_messages), end):
            results += self.message(index).tool_results
        return results

    def newest_user_text(self) -> str | None:
        """Return the text of the latest user message that has any."""
        hint = self.protocol.user_hint
        for index in reversed(range(self._count_up_to_last(hint))):
            if index > 0 and hint not in bytes(self.messages[index]):
                continue
            message = self.message(index)
            if message.role == "user" and message.text:
                return message.text
        return None

    def system_text(self, tail: Sequence[Message] = ()) -> str | None:
        """Return the system prompt, together with the system messages that open the request.

        Pass the `tail` if you have it. When it is all the messages, they are not read again.
        """
        texts = []
        system: bytes | Raw = self.system
        if self._reads_excerpts():
            system = excerpts.shortened(system)
        if system:
            texts.append(self.protocol.read_system(lenient_json.decode(system)))
        messages: Iterable[Message] = tail
        if len(tail) != len(self.messages):
            messages = map(self.message, range(len(self.messages)))
        for message in messages:
            if message.role != "system":
                break
            texts.append(message.text)
        return "\n\n".join(text for text in texts if text) or None

    def _count_up_to_last(self, hint: bytes) -> int:
        """Count the messages up to the last that contains `hint`, or else the first message.

        An agent's question is often far back, and one search is faster than one for each message.
        """
        position = b"".join(self.messages).rfind(hint)
        ends = list(itertools.accumulate(map(len, self.messages)))
        return min(bisect.bisect(ends, position) + 1, len(self.messages))

    def _read(self, document: Any) -> Message:
        message = self.protocol.read_message(document)
        if self._excerpt_bytes is not None:
            message.text = excerpts.without_excess_parts(message.text)
        return message

    def _decode(self, index: int) -> Any:
        """Decode a message. A server reads only an excerpt of a very long turn."""
        if not self._reads_excerpts():
            return lenient_json.decode(self.messages[index])
        if self._excerpt_bytes is None:
            self._excerpt_bytes = self._share_out_excerpts()
        excerpt = excerpts.shortened(self.messages[index], self._excerpt_bytes[index])
        return lenient_json.decode(excerpt)

    def _reads_excerpts(self) -> bool:
        # The body is empty in a request that stands for a part of another.
        may_be_long = not self.body or len(self.body) > excerpts.MAX_TEXT_BYTES
        return may_be_long and excerpts.meter.get() is not None

    def _share_out_excerpts(self) -> list[int]:
        """Return how many bytes to read of each message.

        The messages of one turn share the limit, because they are read together.
        """
        shares = []
        for _, turn in itertools.groupby(self.messages, key=self._is_from_the_model):
            lengths = [len(message) for message in turn]
            share = excerpts.common_length(lengths, excerpts.MAX_TEXT_BYTES)
            shares += [share] * len(lengths)
        return shares

    def _is_from_the_model(self, message: Raw) -> bool:
        outline = lenient_json.decode(excerpts.shortened(message, _MAX_BYTES_TO_READ_A_ROLE))
        return self.protocol.read_message(outline).role == "assistant"
