"""What the model saw at each call.

Histories share their beginnings, so they are kept as a tree, and the work grows with the conversation and not with
its square. A message is compared by what it says: moving a cache mark or dropping old reasoning does not change it.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import Struct

from otel_agent.protocols import BY_NAME, lenient_json
from otel_agent.protocols.attachments import Attachment, found_in
from otel_agent.protocols.interface import Protocol
from otel_agent.protocols.reader import read_response
from otel_agent.protocols.types import Message, Response
from otel_agent.store.db.snapshots import Snapshot
from otel_agent.store.read import contents
from otel_agent.store.read.records import CallRecord

# An image is not billed by its characters.
_BINARY = re.compile(r'(?<=[",])[A-Za-z0-9+/_-]{1000,}={0,2}(?=")')


class Said(Struct, frozen=True, cache_hash=True):
    """A message, or one of the tool results in it."""

    role: str
    text: str
    requests: tuple[
        tuple[str | None, str, str], ...
    ] = ()  # the id, name and arguments of the tools that it asks for
    answers: str | None = None  # the id of the tool request
    tool: str | None = None  # only where the protocol names it

    @property
    def content(self) -> str:
        return "\n".join(
            filter(
                None, (self.text, *(f"{name}({arguments})" for _, name, arguments in self.requests))
            )
        )

    @property
    def asks_for(self) -> str | None:
        return ", ".join(dict.fromkeys(name for _, name, _ in self.requests)) or None

    @property
    def size(self) -> int:
        return len(self.content if self.requests else self.text)


class HistoryNode:
    """A message at its place in a history. The root stands for none."""

    __slots__ = ("characters", "children", "first_call", "length", "name", "parent", "said")

    def __init__(self, parent: "HistoryNode | None", said: Said, first_call: CallRecord) -> None:
        self.parent, self.said, self.first_call = parent, said, first_call
        self.length: int = parent.length + 1 if parent else 0
        self.characters: int = parent.characters + said.size if parent else 0
        self.children: dict[Said, HistoryNode] = {}
        self.name = said.tool or self._tool_name()

    def upwards(self) -> Iterator["HistoryNode"]:
        node = self
        while node.parent:
            yield node
            node = node.parent

    def history(self) -> list["HistoryNode"]:
        return list(self.upwards())[::-1]

    def _tool_name(self) -> str | None:
        if self.said.role != "tool":
            return self.said.asks_for
        return self.request[0] if self.request else None

    @property
    def request(self) -> tuple[str, str] | None:
        """The name and arguments of the tool request that this result answers."""
        wanted, named = self.said.answers, self.said.tool
        for node in self.upwards():
            fitting = [
                (n, a) for id, n, a in node.said.requests if id == wanted and named in (None, n)
            ]
            if fitting:
                return (
                    fitting[0]
                    if len(fitting) == 1
                    else (fitting[0][0], "")
                    if len(dict(fitting)) == 1
                    else None
                )
        return None


class Context(Struct):
    system: tuple[Said, ...]
    tip: HistoryNode
    size: int  # of the JSON, in characters, with tools and images


class Histories:
    def __init__(self, store: Snapshot, calls: Sequence[CallRecord]) -> None:
        self._store = store
        self._links, self._json = contents.read_pieces(store, calls)
        self._said: dict[tuple[str, str], list[Said]] = {}
        self._systems: dict[str | None, tuple[Said, ...]] = {None: ()}
        self._built: dict[tuple[HistoryNode, str | None], Context] = {}
        self._by_response: dict[str | None, tuple[CallRecord, Context]] = {}
        self._earlier_by_frame: dict[str | None, tuple[str | None, str | None]] = {}
        self.continues: dict[
            CallRecord, CallRecord
        ] = {}  # the call whose turns the provider has kept
        self.root = HistoryNode(None, Said("", ""), CallRecord())
        self.nodes: list[HistoryNode] = []  # each after its parent
        self.of: dict[CallRecord, Context] = {}
        for call in calls:
            # Another library's span that ran out of room has lost messages that the model did see.
            is_whole = call.history_id and not (call.cut and call.protocol == "genai")
            if is_whole and call.operation != "embeddings" and call.protocol in BY_NAME:
                self.of[call] = self._context(call, BY_NAME[call.protocol])

    def answer(self, call: CallRecord) -> Said:
        return _said(response(self._store, call).message)[0]

    def attachments(self, call: CallRecord) -> list[list[Attachment]]:
        """For each message of its history, from the last one backwards."""
        found: list[list[Attachment]] = []
        current: CallRecord | None = call
        while current:
            protocol, link = BY_NAME[current.protocol or ""], current.history_id
            while link in self._links:
                message_id, link = self._links[link].message_id, self._links[link].parent_id
                sayings = self._said[protocol.name, message_id]
                kept = [said for said in sayings if said.size or said.role != "assistant"]
                found += reversed(
                    _attachments(protocol, self._json.get(message_id, ""), len(sayings))[
                        : len(kept)
                    ]
                )
            if (current := self.continues.get(current)) and self.answer(current).size:
                found.append([])
        return found

    def tools_json(self, call: CallRecord) -> str:
        return self._json.get(call.tools_id or "", "")

    def frame(self, call: CallRecord) -> lenient_json.Object:
        """The request, apart from its system prompt, tools and messages."""
        frame = contents.read_body(self._store, call.request_frame_id) or b""
        return lenient_json.obj(
            lenient_json.decode(re.sub(rb"\x01|\x02|\x03[^\x03]*\x03", b"null", frame))
        )

    def _context(self, call: CallRecord, protocol: Protocol) -> Context:
        start = Context((), self.root, 0)
        # The provider keeps the earlier turns of a chained call, and bills them too.
        previous_id, conversation = self._earlier(call, protocol)
        if (continued := previous_id or conversation) and continued in self._by_response:
            previous, earlier = self._by_response[continued]
            self.continues[call] = previous
            if protocol.keeps_instructions:
                call.system_id, call.tools_id = (
                    call.system_id or previous.system_id,
                    call.tools_id or previous.tools_id,
                )
            answer = self.answer(previous)
            start = self._extend(earlier, [answer], answer.size, call)
        link, new = call.history_id, []
        while link in self._links and (start.tip, link) not in self._built:
            new.append(link)
            link = self._links[link].parent_id
        context = self._built.get((start.tip, link), start)
        for link in reversed(new):
            message_id = self._links[link].message_id
            text = self._json.get(message_id, "")
            if (protocol.name, message_id) not in self._said:
                self._said[protocol.name, message_id] = _said(
                    protocol.read_message(lenient_json.decode(text))
                )
            context = self._extend(context, self._said[protocol.name, message_id], len(text), call)
            self._built[start.tip, link] = context
        if call.outcome != "error":
            self._by_response[call.response_id] = self._by_response[conversation] = (call, context)
        system = self._json.get(call.system_id or "", "")
        if call.system_id not in self._systems:
            text = protocol.read_system(lenient_json.decode(system))
            self._systems[call.system_id] = (Said("system", text),) if text else ()
        size = context.size + len(system) + len(self.tools_json(call))
        return Context(self._systems[call.system_id] + context.system, context.tip, size)

    def _earlier(self, call: CallRecord, protocol: Protocol) -> tuple[str | None, str | None]:
        if protocol.chains and call.request_frame_id not in self._earlier_by_frame:
            self._earlier_by_frame[call.request_frame_id] = protocol.earlier(self.frame(call))
        return self._earlier_by_frame.get(call.request_frame_id, (None, None))

    def _extend(
        self, context: Context, sayings: list[Said], size: int, call: CallRecord
    ) -> Context:
        system, tip = context.system, context.tip
        for said in sayings:
            if said.role == "system" and tip is self.root:
                system += (said,)
            elif said.size or said.role != "assistant":
                if said not in tip.children:
                    tip.children[said] = HistoryNode(tip, said, call)
                    self.nodes.append(tip.children[said])
                tip = tip.children[said]
        return Context(system, tip, context.size + size)


def response(store: Snapshot, call: CallRecord) -> Response:
    body = contents.read_body(store, call.response_body_id)
    if not body or call.protocol not in BY_NAME:
        return Response()
    return read_response(BY_NAME[call.protocol], body, call.http_status or 200)


def as_text(value: Any) -> str:
    return (
        value
        if type(value) is str
        else ""
        if value is None
        else _BINARY.sub("[binary]", lenient_json.encode(value))
    )


def _attachments(protocol: Protocol, text: str, sayings: int) -> list[list[Attachment]]:
    """Of a message, for each of its sayings. One that no tool's result holds goes with the last."""
    message, shares = lenient_json.decode(text), [list[Attachment]() for _ in range(sayings)]
    if rest := list(found_in(message)):
        for share, result in zip(shares, protocol.read_message(message).tool_results, strict=False):
            for one in found_in(result.content):
                share += [rest.pop(rest.index(one))] if one in rest else []
        shares[-1] += rest
    return shares


def _said(message: Message) -> list[Said]:
    results = [
        Said("tool", as_text(r.content), answers=r.id, tool=r.name) for r in message.tool_results
    ]
    if results:
        return [*results, Said("user", message.text)] if message.text else results
    requests = tuple(
        (r.id, r.name, as_text(lenient_json.structure(r.arguments))) for r in message.tool_requests
    )
    return [Said(message.role, message.text, requests)]
