"""The implicit chats that wait for their next request, and how a request or a tool finds its own among them."""

from collections.abc import Hashable, Iterable
from typing import Any

from msgspec import Struct

from otel_agent.base.indexed import Indexed
from otel_agent.protocols import lenient_json
from otel_agent.protocols.types import Request, Response, ToolRequest, ToolResult
from otel_agent.rules.sent import Sent
from otel_agent.tracing import retries, scope
from otel_agent.tracing.chat import Chat
from otel_agent.tracing.retries import Sender
from otel_agent.tracing.scope import Owner

_MAX_COMPARED = (
    32  # of the chats under one key, so that the time for a request does not grow with their number
)

_MIN_UNIQUE_ID_LENGTH = 16  # some providers count their tool calls from 0 in each conversation

_ANY = "any"
_ARGUMENTS_NOT_FILED = "arguments not filed"


class Waiting(Struct):
    """What tells a conversation from others when tool call ids are missing or reused. It holds no history."""

    status: str
    end_ns: int
    since: float
    tools: list[ToolRequest]
    length: int  # of its latest request, in messages
    last_message: int  # the fingerprint of that request's last
    sender: Sender

    def is_history_of(self, request: Request) -> bool:
        """Whether the request has this chat's latest message in the same place."""
        return retries.fingerprint(request, self.length) == self.last_message


def keys_of_response(request: Request, response: Response) -> list[Hashable]:
    """Return the ids by which the next request may name this response."""
    keys: list[Hashable] = [("response", response.id)]
    if request.conversation:
        keys.append(("response", request.conversation))
    return keys + [("tool", tool.id) for tool in response.tool_requests if tool.id]


def keys_of_results(results: Iterable[ToolResult]) -> list[Hashable]:
    return [("tool", result.id) for result in results if result.id]


def key_of_question(question: str | None) -> Hashable:
    """Return a key with only the question's hash, so that the index keeps no long text in memory."""
    return "question", hash(question)


def _keys_of_arguments(arguments: Any) -> list[Hashable]:
    if type(arguments) is not dict:
        return []
    return [
        ("argument", name, hash(value))
        for name, value in arguments.items()
        if type(value) in (str, int)
    ]


class WaitingChats:
    """Its caller holds a lock around a search and the removal of what was found."""

    def __init__(self) -> None:
        self._waiting: dict[Chat, Waiting] = {}
        self._index = Indexed[Chat]()
        self.get = self._waiting.get
        self.all = self._index.all
        self.oldest_beyond = self._index.oldest_beyond

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def __contains__(self, chat: Chat) -> bool:
        return chat in self._waiting

    def add(self, chat: Chat, waiting: Waiting, keys: list[Hashable]) -> None:
        keys = [
            *keys,
            _ANY,
            key_of_question(chat.seen.user),
            ("after", waiting.last_message, hash(chat.seen.system)),
        ]
        if len(self._waiting) >= _MAX_COMPARED:  # among fewer, a tool looks at them all
            for tool in waiting.tools:
                keys += _keys_of_arguments(lenient_json.decode(tool.arguments))
        else:
            keys.append(_ARGUMENTS_NOT_FILED)
        self._waiting[chat] = waiting
        self._index.add(chat, [(chat.owner, key) for key in keys], chat.bytes_held)

    def remove(self, chat: Chat) -> Waiting | None:
        self._index.remove(chat)
        return self._waiting.pop(chat, None)

    def newest(self, owner: Owner, key: Hashable) -> list[Chat]:
        return self._index.newest((owner, key), _MAX_COMPARED)

    def retried_by(self, owner: Owner, sent: Sent, sender: Sender) -> Chat | None:
        """Return the chat whose failed request this one repeats."""
        if not self._index.newest((owner, retries.ANY_FAILURE), 1):
            return None
        for key in retries.keys_of_request(sent.request, sender):
            for chat in self.newest(owner, key):
                return chat
        return None

    def continued_by(
        self, owner: Owner, sent: Sent, sender: Sender, own: Chat | None
    ) -> Chat | None:
        """Return the chat whose response this request answers. `own` is the latest chat of the same worker."""
        if sent.asks_anew:
            return self._acknowledged_by(owner, sent, own)
        request = sent.request
        keys = keys_of_results(sent.results if sent.tail else request.results_before(sent.tail, 2))
        # Tool requests' ids may repeat across conversations, where that of a response does not.
        if request.continues and self.newest(owner, ("response", request.continues)):
            keys = [("response", request.continues)]
        named = list(dict.fromkeys(chat for key in keys for chat in self.newest(owner, key)))
        if len(named) == 1:
            return named[0]

        conversation = _Conversation(sent, sender)
        likely = [own] if own and own in self._waiting and own.owner == owner else []
        likely += self.newest(
            owner, ("after", conversation.before_reply, hash(conversation.system))
        )
        if named:
            candidates = [chat for chat in likely if self._has_key(chat, keys)] + named
        else:
            likely += self.newest(owner, key_of_question(conversation.question))
            candidates = [
                chat for chat in likely if conversation.may_continue(chat, self._waiting[chat])
            ]
        return max(
            candidates,
            key=lambda chat: conversation.likeness(chat, self._waiting[chat]),
            default=None,
        )

    def _acknowledged_by(self, owner: Owner, sent: Sent, own: Chat | None) -> Chat | None:
        """Return the chat whose results the program has followed with its own "Noted.", and then a user message.

        Some models accept no user message right after a tool's. An ordinary second turn looks the same, so the id
        must be one that this conversation alone can have.
        """
        for result in sent.request.results_before(sent.tail, 2):
            for chat in self.newest(owner, ("tool", result.id)):
                waiting = self._waiting[chat]
                is_its_id = chat is own or len(result.id or "") >= _MIN_UNIQUE_ID_LENGTH
                if waiting.tools and is_its_id and waiting.is_history_of(sent.request):
                    return chat
        return None

    def asking_for(
        self, owner: Owner, tool: str, arguments: Any, call_id: str | None, own: Chat | None
    ) -> Chat | None:
        """Return the chat whose model asked for this run of a tool."""
        worker = scope.worker_token()
        best, best_score = None, (False, False, False)
        for chat in self._may_ask_for(owner, arguments, call_id, own):
            requested = chat.tools.find(tool, arguments, call_id)
            if requested is None:
                continue
            has_same_id = not call_id or requested.request.id == call_id
            score = (
                has_same_id,
                requested.fits(arguments),
                self._waiting[chat].sender.worker is worker,
            )
            if best is None or score > best_score:
                best, best_score = chat, score
            if all(score):
                break
        return best

    def _may_ask_for(
        self, owner: Owner, arguments: Any, call_id: str | None, own: Chat | None
    ) -> Iterable[Chat]:
        if own and own in self._waiting and own.owner == owner:
            yield own
        keys = [("tool", call_id), *_keys_of_arguments(arguments), _ARGUMENTS_NOT_FILED, _ANY]
        yield from dict.fromkeys(chat for key in keys for chat in self.newest(owner, key))

    def _has_key(self, chat: Chat, keys: list[Hashable]) -> bool:
        return not self._index.keys_of(chat).isdisjoint((chat.owner, key) for key in keys)


class _Conversation:
    """What a request shows of the conversation that it continues, for when no id tells."""

    def __init__(self, sent: Sent, sender: Sender) -> None:
        self._sent = sent
        self._sender = sender
        request = sent.request
        before_tail = len(request.messages) - len(sent.tail)
        self.question = Request(
            request.protocol, b"", messages=request.messages[:before_tail]
        ).newest_user_text()
        self.system = request.system_text()
        self.before_reply = retries.fingerprint(request, sent.reply_start)
        self._echoed = request.message(before_tail - 1).tool_requests if before_tail else []

    def may_continue(self, chat: Chat, waiting: Waiting) -> bool:
        """Whether the chat has the same question, and asked for the same tools."""
        if chat.seen.user != self.question or waiting.status != "ok":
            return False
        if bool(self._sent.results) != bool(waiting.tools):
            return False
        if not {tool.name for tool in self._echoed} <= {tool.name for tool in waiting.tools}:
            return False
        return waiting.is_history_of(self._sent.request) or not all(
            tool.id for tool in waiting.tools
        )

    def likeness(self, chat: Chat, waiting: Waiting) -> tuple[bool, ...]:
        has_same_question = chat.seen.user == self.question
        return (
            has_same_question,
            waiting.is_history_of(self._sent.request),
            chat.seen.system == self.system,
            has_same_question and _arguments_of(waiting.tools) == _arguments_of(self._echoed),
            waiting.sender.worker is self._sender.worker,
            waiting.sender.trace_id == self._sender.trace_id,
        )


def _arguments_of(tools: list[ToolRequest]) -> list[Any]:
    return [lenient_json.decode(tool.arguments) for tool in tools]
