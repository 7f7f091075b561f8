"""What the model saw at each call.

Histories share their beginnings, so they are kept as a tree, and the work grows with the
conversation and not with its square. A message is compared by what it says: moving a cache mark or
dropping old reasoning does not change it.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from msgspec import Struct, structs

from otel_agent.protocols import BY_NAME, lenient_json
from otel_agent.protocols.attachments import Attachment, found_in
from otel_agent.protocols.interface import Protocol
from otel_agent.protocols.reader import read_response
from otel_agent.protocols.types import Message, Response
from otel_agent.store.db.snapshots import Snapshot
from otel_agent.store.read import contents
from otel_agent.store.read.records import CallRecord

# Matches the stand-ins for the system prompt, the tools and the messages in a stored frame.
_PLACEHOLDER = re.compile(rb"\x01|\x02|\x03[^\x03]*\x03")
# Matches long base64 in JSON. An image is not billed by its characters.
_BINARY = re.compile(r'(?<=[",])[A-Za-z0-9+/_-]{1000,}={0,2}(?=")')
# Matches `,"cache_control":{"type":"ephemeral"}` and `,{"cachePoint":{"type":"default"}}`.
CACHE_MARK = re.compile(r',?"cache_control": ?\{[^{}]*\}|,?\{"cachePoint": ?\{[^{}]*\}\}')


class RequestedTool(NamedTuple):
    """Holds a tool call that the model asked for."""

    id: str | None
    name: str
    arguments: str


class AttachedFile(NamedTuple):
    """Tells one attachment from another, without holding its data."""

    media_type: str  # or only its kind, such as "image"
    length: int
    name: str | None
    digest: str


class HistoryMessage(Struct, frozen=True, cache_hash=True):
    """Holds a message, or one of the tool results in it."""

    role: str
    text: str
    tool_requests: tuple[RequestedTool, ...] = ()
    tool_call_id: str | None = None  # of the tool request that a result answers
    tool_name: str | None = None  # of a result, only where the protocol names it
    attachments: tuple[AttachedFile, ...] = ()

    @property
    def content(self) -> str:
        """Its text, and a line for each tool request."""
        lines = [f"{tool.name}({tool.arguments})" for tool in self.tool_requests]
        if self.text:
            lines.insert(0, self.text)
        return "\n".join(lines)

    @property
    def asks_for(self) -> str | None:
        """The names of the tools that it asks for."""
        return ", ".join(dict.fromkeys(tool.name for tool in self.tool_requests)) or None

    @property
    def size(self) -> int:
        if self.tool_requests:
            return len(self.content)
        return len(self.text)

    @property
    def is_empty_answer(self) -> bool:
        """Whether the model said nothing in it, as in an item that only holds reasoning."""
        return self.role == "assistant" and not self.size


class HistoryNode:
    """Holds a message at its place in a history. The root stands for the empty history."""

    __slots__ = ("children", "first_call", "length", "message", "name", "parent")

    def __init__(
        self, parent: "HistoryNode | None", message: HistoryMessage, first_call: CallRecord
    ) -> None:
        self.parent = parent
        self.message = message
        self.first_call = first_call
        self.length: int = parent.length + 1 if parent else 0
        self.children: dict[HistoryMessage, HistoryNode] = {}
        self.name = message.tool_name or self._tool_name()

    def upwards(self) -> Iterator["HistoryNode"]:
        """Yield this message and those before it, the latest first."""
        node = self
        while node.parent:
            yield node
            node = node.parent

    def history(self) -> list["HistoryNode"]:
        """Return the messages up to and with this one, in order."""
        return list(self.upwards())[::-1]

    def answered_request(self) -> RequestedTool | None:
        """Find the tool request that this result answers.

        Without ids several may fit. If they are all for one tool, only the arguments are unknown.
        """
        result = self.message
        for node in self.upwards():
            fitting = [
                tool
                for tool in node.message.tool_requests
                if tool.id == result.tool_call_id and result.tool_name in (None, tool.name)
            ]
            if not fitting:
                continue
            if len(fitting) == 1:
                return fitting[0]
            if len({tool.name for tool in fitting}) == 1:
                return fitting[0]._replace(arguments="")
            return None
        return None

    def _tool_name(self) -> str | None:
        if self.message.role != "tool":
            return self.message.asks_for
        request = self.answered_request()
        if request is None:
            return None
        return request.name


class Context(Struct):
    """Holds all that the model saw at one call."""

    system: tuple[HistoryMessage, ...]
    tip: HistoryNode  # the last message


class Histories:
    """Builds the context of each call whose messages are stored."""

    def __init__(self, store: Snapshot, calls: Sequence[CallRecord]) -> None:
        self._store = store
        self._links, self._json = contents.read_pieces(store, calls)
        self._parsed: dict[tuple[str, str], list[HistoryMessage]] = {}  # by protocol and id
        self._systems: dict[str | None, tuple[HistoryMessage, ...]] = {None: ()}
        self._built: dict[tuple[HistoryNode, str | None], Context] = {}
        self._by_response: dict[str | None, tuple[CallRecord, Context]] = {}
        self._chain_ids_by_frame: dict[str | None, tuple[str | None, str | None]] = {}
        # For each chained call, the call whose turns the provider has kept.
        self.continues: dict[CallRecord, CallRecord] = {}
        self.root = HistoryNode(None, HistoryMessage(role="", text=""), CallRecord())
        self.nodes: list[HistoryNode] = []  # each after its parent
        self.of: dict[CallRecord, Context] = {}
        for call in calls:
            # Another library's span that ran out of room has lost messages that the model did see.
            is_whole = call.history_id and not (call.cut and call.protocol == "genai")
            if is_whole and call.is_chat and call.protocol in BY_NAME:
                self.of[call] = self._context(call, BY_NAME[call.protocol])

    def answer(self, call: CallRecord) -> HistoryMessage:
        """Read the model's answer to a call."""
        return _split(response(self._store, call).message)[0]

    def attachments(self, call: CallRecord) -> list[list[Attachment]]:
        """Return the attachments of each message of a call, from the last message backwards."""
        found = list(self._sent_attachments(call))
        while call in self.continues:
            call = self.continues[call]
            if self.answer(call).size:
                found.append([])
            found += self._sent_attachments(call)
        return found

    def tools_json(self, call: CallRecord) -> str:
        """Return the tools that a call offered, as it sent them."""
        return self._json.get(call.tools_id or "", "")

    def frame(self, call: CallRecord) -> lenient_json.Object:
        """Return the request body, apart from its system prompt, tools and messages."""
        frame = contents.read_body(self._store, call.request_frame_id) or b""
        return lenient_json.obj(lenient_json.decode(_PLACEHOLDER.sub(b"null", frame)))

    def has_cache_mark(self, call: CallRecord) -> bool:
        """Whether a call asks for the prompt cache, at one of the usual places."""
        last_link = self._links.get(call.history_id or "")
        ids = [call.system_id, call.tools_id, last_link and last_link.message_id]
        texts = [self._json.get(piece_id or "", "") for piece_id in ids]
        return "cache_control" in self.frame(call) or any(map(CACHE_MARK.search, texts))

    def _sent_attachments(self, call: CallRecord) -> Iterator[list[Attachment]]:
        """Yield the attachments of each message in a call's own request body, backwards."""
        protocol = BY_NAME[call.protocol or ""]
        link_id = call.history_id
        while link_id in self._links:
            link = self._links[link_id]
            parts = self._parsed[protocol.name, link.message_id]
            kept = [part for part in parts if not part.is_empty_answer]
            message = lenient_json.decode(self._json.get(link.message_id, ""))
            by_part = _attachments(protocol, message, len(parts))
            yield from reversed(by_part[: len(kept)])
            link_id = link.parent_id

    def _context(self, call: CallRecord, protocol: Protocol) -> Context:
        """Build a call's context, and remember it for the calls that are chained to it."""
        previous_id, conversation_id = self._chain_ids(call, protocol)
        start = self._kept_by_provider(call, protocol, previous_id or conversation_id)
        context = self._with_sent_messages(start, call, protocol)
        if call.outcome != "error":
            self._by_response[call.response_id] = (call, context)
            self._by_response[conversation_id] = (call, context)

        system_json = self._json.get(call.system_id or "", "")
        if call.system_id not in self._systems:
            self._systems[call.system_id] = _system_messages(protocol, system_json)
        return Context(system=self._systems[call.system_id] + context.system, tip=context.tip)

    def _chain_ids(self, call: CallRecord, protocol: Protocol) -> tuple[str | None, str | None]:
        """Return the ids of the response and of the conversation that a call is chained to."""
        frame_id = call.request_frame_id
        if protocol.chains and frame_id not in self._chain_ids_by_frame:
            self._chain_ids_by_frame[frame_id] = protocol.earlier(self.frame(call))
        return self._chain_ids_by_frame.get(frame_id, (None, None))

    def _kept_by_provider(
        self, call: CallRecord, protocol: Protocol, chain_id: str | None
    ) -> Context:
        """Return the earlier turns of a chained call, which the provider keeps and bills too."""
        if not chain_id or chain_id not in self._by_response:
            return Context(system=(), tip=self.root)
        previous, context = self._by_response[chain_id]
        self.continues[call] = previous
        if protocol.keeps_instructions:
            call.system_id = call.system_id or previous.system_id
            call.tools_id = call.tools_id or previous.tools_id
        return self._extend(context, [self.answer(previous)], call)

    def _with_sent_messages(self, start: Context, call: CallRecord, protocol: Protocol) -> Context:
        """Add a call's messages to a context. Only those that no earlier call sent are read."""
        new_link_ids = []
        link_id = call.history_id
        while link_id in self._links and (start.tip, link_id) not in self._built:
            new_link_ids.append(link_id)
            link_id = self._links[link_id].parent_id
        context = self._built.get((start.tip, link_id), start)
        for link_id in reversed(new_link_ids):
            message_id = self._links[link_id].message_id
            key = (protocol.name, message_id)
            if key not in self._parsed:
                self._parsed[key] = _read(protocol, self._json.get(message_id, ""))
            context = self._extend(context, self._parsed[key], call)
            self._built[start.tip, link_id] = context
        return context

    def _extend(
        self, context: Context, messages: list[HistoryMessage], call: CallRecord
    ) -> Context:
        """Return a context with more messages, and add those that are new to the tree."""
        system = context.system
        tip = context.tip
        for message in messages:
            if message.role == "system" and tip is self.root:
                system += (message,)
            elif not message.is_empty_answer:
                if message not in tip.children:
                    tip.children[message] = HistoryNode(tip, message, call)
                    self.nodes.append(tip.children[message])
                tip = tip.children[message]
        return Context(system, tip)


def response(store: Snapshot, call: CallRecord) -> Response:
    """Read a call's response. It is empty if the body is not stored."""
    body = contents.read_body(store, call.response_body_id)
    if not body or call.protocol not in BY_NAME:
        return Response()
    return read_response(BY_NAME[call.protocol], body, call.http_status or 200)


def as_text(value: Any) -> str:
    """Write a recorded value as text. Binary data in JSON is left out."""
    if type(value) is str:
        return value
    if value is None:
        return ""
    return _BINARY.sub("[binary]", lenient_json.encode(value))


def _system_messages(protocol: Protocol, system_json: str) -> tuple[HistoryMessage, ...]:
    text = protocol.read_system(lenient_json.decode(system_json))
    if not text:
        return ()
    return (HistoryMessage("system", text),)


def _read(protocol: Protocol, message_json: str) -> list[HistoryMessage]:
    """Read a stored message as its tool results and the rest, each with its attachments."""
    message = lenient_json.decode(message_json)
    parts = _split(protocol.read_message(message))
    for index, attachments in enumerate(_attachments(protocol, message, len(parts))):
        if attachments:
            files = tuple(
                AttachedFile(one.media_type or one.kind, len(one.data or b""), one.name, one.id)
                for one in attachments
            )
            parts[index] = structs.replace(parts[index], attachments=files)
    return parts


def _attachments(protocol: Protocol, message: Any, parts: int) -> list[list[Attachment]]:
    """Return the attachments of each part that `_split` makes of a message.

    An attachment that no tool's result holds goes with the last part.
    """
    by_part: list[list[Attachment]] = [[] for _ in range(parts)]
    unassigned = list(found_in(message))
    if not unassigned:
        return by_part
    results = protocol.read_message(message).tool_results
    for of_part, result in zip(by_part, results, strict=False):
        for attachment in found_in(result.content):
            if attachment in unassigned:
                of_part.append(unassigned.pop(unassigned.index(attachment)))
    by_part[-1] += unassigned
    return by_part


def _split(message: Message) -> list[HistoryMessage]:
    """Split a message into its tool results and the rest."""
    parts = [
        HistoryMessage(
            "tool", as_text(result.content), tool_call_id=result.id, tool_name=result.name
        )
        for result in message.tool_results
    ]
    if parts:
        if message.text:
            parts.append(HistoryMessage("user", message.text))
        return parts
    requests = tuple(
        RequestedTool(tool.id, tool.name, as_text(lenient_json.structure(tool.arguments)))
        for tool in message.tool_requests
    )
    return [HistoryMessage(message.role, message.text, requests)]
