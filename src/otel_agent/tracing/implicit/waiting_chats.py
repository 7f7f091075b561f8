"""The implicit chats that wait for their next call, and how a call or a tool finds its own."""

from collections.abc import Hashable, Iterable, Iterator
from typing import Any

from msgspec import Struct

from otel_agent.base.indexed import Indexed
from otel_agent.protocols import lenient_json
from otel_agent.protocols.types import Request, Response, ToolRequest, ToolResult
from otel_agent.rules import text_steps
from otel_agent.rules.sent import RequestView
from otel_agent.tracing import scope
from otel_agent.tracing.chat import Chat
from otel_agent.tracing.implicit import retries
from otel_agent.tracing.implicit.retries import Sender
from otel_agent.tracing.owners import Owner

# So many of the chats under one key are compared. The time for a call then does not grow with them.
_MAX_COMPARED = 32
_MIN_UNIQUE_ID_LENGTH = 16  # some providers count their tool calls from 0 in each conversation
# A program may put a tool's result, and then an acknowledgement, before a request's tail.
_MESSAGES_BEFORE_TAIL = 2

ANY_REPLY = "any reply"  # the key of every chat whose reply in text a program may act on
_ANY = "any"  # the key of every waiting chat
_ARGUMENTS_NOT_FILED = "arguments not filed"


class Waiting(Struct):
    """The state of a waiting chat.

    It holds no history, only enough to tell one conversation from others when the ids of tool
    calls are missing or reused.
    """

    status: str  # with which the chat ends if no call comes
    end_ns: int  # as of when it then ends
    idle_since: float
    tools: list[ToolRequest]  # whose results it waits for
    message_count: int  # of its latest request
    last_message: int  # the fingerprint of that request's last message
    sender: Sender

    def is_history_of(self, request: Request) -> bool:
        """Whether the request has this chat's latest message in the same place."""
        return retries.fingerprint(request, self.message_count) == self.last_message


def keys_of_response(request: Request, response: Response) -> list[Hashable]:
    """Return the ids by which the next call may name this response."""
    keys: list[Hashable] = [("response", response.id)]
    if request.conversation:
        keys.append(("response", request.conversation))
    return keys + [("tool", tool.id) for tool in response.tool_requests if tool.id]


def keys_of_results(results: Iterable[ToolResult]) -> list[Hashable]:
    """Return the keys of the tool requests that these results answer."""
    return [("tool", result.id) for result in results if result.id]


def key_of_question(question: str | None) -> Hashable:
    """Return a key with only the question's hash, so that the index holds no long text."""
    return "question", hash(question)


def keys_of_latest_reply(chat: Chat) -> list[Hashable]:
    """Return the keys by which a call that answers the chat's latest reply in text finds it."""
    reply = chat.text_steps.latest
    if reply is None:
        return []
    return [*text_steps.keys_of_reply(reply), key_of_question(chat.seen.user), ANY_REPLY]


def _key_of_history(last_message: int, system: str | None) -> Hashable:
    return "history", last_message, hash(system)


def _keys_of_arguments(arguments: Any) -> list[Hashable]:
    """Return a key for each argument of a tool that is a text or a whole number."""
    if type(arguments) is not dict:
        return []
    return [
        ("argument", name, hash(value))
        for name, value in arguments.items()
        if type(value) in (str, int)
    ]


class WaitingChats:
    """An index of the waiting chats. Its caller holds a lock from a search until the removal.

    In its methods, `latest` is the chat in which the running thread or task last made a call.
    """

    def __init__(self) -> None:
        self._waiting: dict[Chat, Waiting] = {}
        self._index = Indexed[Chat]()

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def __contains__(self, chat: Chat) -> bool:
        return chat in self._waiting

    def get(self, chat: Chat) -> Waiting | None:
        return self._waiting.get(chat)

    def all(self) -> list[Chat]:
        """Return every waiting chat, the oldest first."""
        return self._index.all()

    def oldest_beyond(self, max_chats: int, max_bytes: int) -> Chat | None:
        """Return the oldest chat if there are too many, or if they take too much memory."""
        return self._index.oldest_beyond(max_chats, max_bytes)

    def add(self, chat: Chat, waiting: Waiting, keys: list[Hashable]) -> None:
        """File a chat under these keys, and under those that any waiting chat has."""
        keys = [
            *keys,
            _ANY,
            key_of_question(chat.seen.user),
            _key_of_history(waiting.last_message, chat.seen.system),
        ]
        if len(self._waiting) < _MAX_COMPARED:  # among so few, a tool looks at them all
            keys.append(_ARGUMENTS_NOT_FILED)
        else:
            for tool in waiting.tools:
                keys += _keys_of_arguments(lenient_json.decode(tool.arguments))
        self._waiting[chat] = waiting
        self._index.add(chat, [(chat.owner, key) for key in keys], chat.bytes_held)

    def remove(self, chat: Chat) -> Waiting | None:
        """Remove a chat and return its state, or None if it was not waiting."""
        self._index.remove(chat)
        return self._waiting.pop(chat, None)

    def under(self, owner: Owner, keys: Iterable[Hashable]) -> list[Chat]:
        """Return the owner's newest chats under each key in turn, each chat once."""
        found: dict[Chat, None] = {}
        for key in keys:
            for chat in self._index.newest((owner, key), _MAX_COMPARED):
                found[chat] = None
        return list(found)

    def retried_by(self, owner: Owner, sent: RequestView, sender: Sender) -> Chat | None:
        """Return the chat whose failed call this one repeats."""
        if not self._index.newest((owner, retries.ANY_FAILURE), 1):
            return None  # which spares hashing the request
        failed = self.under(owner, retries.keys_of_request(sent.request, sender))
        return failed[0] if failed else None

    def continued_by(
        self, owner: Owner, sent: RequestView, sender: Sender, latest: Chat | None
    ) -> Chat | None:
        """Return the chat whose response this call answers.

        The ids in the request settle that if they name just one chat. Otherwise the chat whose
        conversation is most like the request's wins.
        """
        if sent.ends_in_user_message:
            return self._acknowledged_by(owner, sent, latest)
        ids = self._ids_named_by(owner, sent)
        named = self.under(owner, ids)
        if len(named) == 1:
            return named[0]

        conversation = _Conversation(sent, sender)
        likely = []
        if latest and self._is_waiting_for(owner, latest):
            likely.append(latest)
        likely += self.under(owner, [conversation.history_key])
        if named:
            candidates = [chat for chat in likely if self._has_any_key(chat, ids)] + named
        else:
            likely += self.under(owner, [key_of_question(conversation.question)])
            candidates = [
                chat for chat in likely if conversation.may_continue(chat, self._waiting[chat])
            ]
        return max(
            candidates,
            key=lambda chat: conversation.likeness(chat, self._waiting[chat]),
            default=None,
        )

    def _ids_named_by(self, owner: Owner, sent: RequestView) -> list[Hashable]:
        """Return the keys of the response, or else of the tool requests, that a call names."""
        request = sent.request
        # The ids of tool requests may repeat across conversations, but that of a response does not.
        if request.continues:
            of_response: list[Hashable] = [("response", request.continues)]
            if self.under(owner, of_response):
                return of_response
        if sent.tail:
            return keys_of_results(sent.results)
        return keys_of_results(request.results_before(sent.tail, _MESSAGES_BEFORE_TAIL))

    def _acknowledged_by(self, owner: Owner, sent: RequestView, latest: Chat | None) -> Chat | None:
        """Return the chat whose results the program has followed with "Noted." and a message.

        Some models accept no user message right after a tool's, so the program puts words in the
        model's mouth. An ordinary second turn looks the same, so the id of the tool request must be
        one that this conversation alone can have.
        """
        for result in sent.request.results_before(sent.tail, _MESSAGES_BEFORE_TAIL):
            is_unique = len(result.id or "") >= _MIN_UNIQUE_ID_LENGTH
            for chat in self.under(owner, [("tool", result.id)]):
                waiting = self._waiting[chat]
                is_its_id = is_unique or chat is latest
                if waiting.tools and is_its_id and waiting.is_history_of(sent.request):
                    return chat
        return None

    def asking_for(
        self, owner: Owner, tool: str, arguments: Any, call_id: str | None, latest: Chat | None
    ) -> Chat | None:
        """Return the chat whose model asked for this run of a tool."""
        worker = scope.worker_token()
        best = None
        best_score = (False, False, False)
        for chat in self._may_ask_for(owner, arguments, call_id, latest):
            requested = chat.tools.find(tool, arguments, call_id)
            if requested is None:
                continue
            has_same_id = not call_id or requested.request.id == call_id
            has_same_worker = self._waiting[chat].sender.worker is worker
            score = (has_same_id, requested.fits(arguments), has_same_worker)
            if all(score):
                return chat
            if best is None or score > best_score:
                best = chat
                best_score = score
        return best

    def _may_ask_for(
        self, owner: Owner, arguments: Any, call_id: str | None, latest: Chat | None
    ) -> Iterator[Chat]:
        """Yield the chats that may have asked for a tool, the most likely first."""
        if latest and self._is_waiting_for(owner, latest):
            yield latest
        keys = [("tool", call_id), *_keys_of_arguments(arguments), _ARGUMENTS_NOT_FILED, _ANY]
        yield from self.under(owner, keys)

    def _is_waiting_for(self, owner: Owner, chat: Chat) -> bool:
        return chat in self._waiting and chat.owner == owner

    def _has_any_key(self, chat: Chat, keys: list[Hashable]) -> bool:
        return not self._index.keys_of(chat).isdisjoint((chat.owner, key) for key in keys)


class _Conversation:
    """What a request shows of the conversation that it continues, for when no id tells."""

    def __init__(self, sent: RequestView, sender: Sender) -> None:
        request = sent.request
        self._sent = sent
        self._sender = sender
        tail_start = len(request.messages) - len(sent.tail)
        history = Request(request.protocol, b"", messages=request.messages[:tail_start])
        self.question = history.newest_user_text()
        self._system = request.system_text()
        before_reply = retries.fingerprint(request, sent.reply_start)
        self.history_key = _key_of_history(before_reply, self._system)
        self._resent_tools: list[ToolRequest] = []  # that the model's latest reply asked for
        if tail_start:
            self._resent_tools = request.message(tail_start - 1).tool_requests

    def may_continue(self, chat: Chat, waiting: Waiting) -> bool:
        """Whether the chat has the same question, and asked for the same tools."""
        if chat.seen.user != self.question or waiting.status != "ok":
            return False
        if bool(self._sent.results) != bool(waiting.tools):
            return False
        resent_names = {tool.name for tool in self._resent_tools}
        if not resent_names <= {tool.name for tool in waiting.tools}:
            return False
        lacks_an_id = not all(tool.id for tool in waiting.tools)
        return lacks_an_id or waiting.is_history_of(self._sent.request)

    def likeness(self, chat: Chat, waiting: Waiting) -> tuple[bool, ...]:
        """Return a sort key: the signs that this is the chat's conversation, the surest first."""
        has_same_question = chat.seen.user == self.question
        return (
            has_same_question,
            waiting.is_history_of(self._sent.request),
            chat.seen.system == self._system,
            has_same_question and _arguments_of(waiting.tools) == _arguments_of(self._resent_tools),
            waiting.sender.worker is self._sender.worker,
            waiting.sender.trace_id == self._sender.trace_id,
        )


def _arguments_of(tools: list[ToolRequest]) -> list[Any]:
    return [lenient_json.decode(tool.arguments) for tool in tools]
