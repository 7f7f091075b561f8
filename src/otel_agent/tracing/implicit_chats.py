"""Chats that nobody declared, pieced together from the traffic.

A chat waits after a response that asks for tools, or after a failure that may be retried. The request that
carries the results, or repeats the failed one, continues it. Any other request starts a new chat.

A reply in text may be an action or an answer. Its chat waits if it is surely an action. Otherwise the chat ends, and
is opened again if the next request shows that a program acted on the reply after all.

A request only ever joins a chat of the same owner.
"""

import time
from collections.abc import Callable, Hashable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from otel_agent.base import attributes as attr
from otel_agent.base import native
from otel_agent.base.guard import guard
from otel_agent.base.indexed import Indexed
from otel_agent.protocols.types import Response, ToolRequest
from otel_agent.rules import steps, text_steps
from otel_agent.rules.sent import Sent
from otel_agent.rules.text_steps import Match, TrackedReply
from otel_agent.tracing import retries, scope, waiting_chats
from otel_agent.tracing.chat import Chat
from otel_agent.tracing.retries import Sender
from otel_agent.tracing.scope import Owner, latest_implicit_chat
from otel_agent.tracing.waiting_chats import Waiting, WaitingChats

if TYPE_CHECKING:
    from otel_agent.tracing.call import Call, Outcome

MAX_WAITING = 100_000
_MAX_WAITING_BYTES = 256 << 20
_MIN_ENDED = 256  # more are kept if more calls have run side by side
_MAX_ENDED_BYTES = 64 << 20
_MAX_COMPARED = 64
_BARE_QUESTION_SECONDS = (
    5  # for which a limit goes on refusing the first question of a user without a name
)

_ANY_REPLY = "any reply"


class Resumed(NamedTuple):
    chat: Chat
    is_retry: bool


class ImplicitChats:
    def __init__(self, idle_seconds: float, on_lost: Callable[[], None]) -> None:
        """`on_lost` is called for each tool result whose chat there was no room to keep."""
        self._idle_seconds = idle_seconds
        self._on_lost = on_lost
        self._calling: dict[Chat, Sender] = {}
        self._waiting = WaitingChats()
        self._ended = Indexed[Chat]()  # the latest that ended on a reply in text
        self._max_ended = _MIN_ENDED
        self._dropped_tools = 0
        self._lock = native.RLock()
        self._closed = self._has_sweeper = False
        self._closing: native.SimpleQueue[bool] = native.SimpleQueue()

    def add(self, chat: Chat, sender: Sender) -> None:
        """Note that a chat is making a call."""
        latest_implicit_chat.set(chat)
        self._calling[chat] = sender
        self._max_ended = max(self._max_ended, 2 * len(self._calling))

    def resume(self, owner: Owner, sent: Sent, sender: Sender) -> Resumed | None:
        """Return the waiting chat that this request continues."""
        if not self._waiting and not self._dropped_tools:
            return None
        with self._lock:
            retried = self._waiting.retried_by(owner, sent, sender)
            chat = retried or self._waiting.continued_by(
                owner, sent, sender, latest_implicit_chat.get()
            )
            waiting = self._waiting.remove(chat) if chat else None
            if chat is None or waiting is None:
                self._note_unknown_results(sent)
                return None
            self.add(chat, sender)
        if waiting.status != "ok" and not chat.ended:
            chat.reopen()
        return Resumed(chat, is_retry=chat is retried)

    def resume_by_text(
        self, owner: Owner, sent: Sent, sender: Sender
    ) -> tuple[Chat, Match, steps.Reading] | None:
        """Return the chat whose reply a program answers with this request."""
        if not sent.may_follow_a_reply:
            return None
        if (found := self._find_by_text(owner, sent)) is None:
            return None
        chat, match = found
        if (reading := chat.text_steps.read(match, sent, is_declared=False)) is None:
            self._ended.remove(chat)
            if not chat.own_breach:
                self._expire(chat)
            return None
        with self._lock:
            if self._waiting.remove(chat) is None and not self._ended.remove(chat):
                return None  # another thread was first
            self.add(chat, sender)
        if chat.span.end_ns and not chat.own_breach:
            chat.reopen()
        return chat, match, reading

    def _find_by_text(self, owner: Owner, sent: Sent) -> tuple[Chat, Match] | None:
        own = latest_implicit_chat.get()
        best, best_score = None, (False, False, False)
        for chat in self._chats_with_a_reply(owner, sent, own):
            match = chat.text_steps.match(sent, has_ended=chat.ended)
            if match is None:
                continue
            is_in_place, has_same_question = (
                match.follow.is_in_place,
                chat.seen.user == sent.first_message,
            )
            score = (is_in_place, has_same_question, chat is own)
            if score > best_score and (is_in_place or has_same_question):
                best, best_score = (chat, match), score
            if is_in_place and chat is own:
                break
        return best

    def _chats_with_a_reply(self, owner: Owner, sent: Sent, own: Chat | None) -> Iterable[Chat]:
        """Yield the chats that a request may go on from, the most likely first."""
        if own and own.owner == owner and (own in self._waiting or own in self._ended):
            yield own
        keys = [
            *text_steps.keys_of_follow_up(sent),
            waiting_chats.key_of_question(sent.first_message),
            _ANY_REPLY,
        ]
        chats = [chat for key in keys for chat in self._waiting.newest(owner, key)]
        chats += [chat for key in keys for chat in self._ended.newest((owner, key), _MAX_COMPARED)]
        for chat in dict.fromkeys(chats):
            # A stranger whose conversation opens alike must not be refused for this chat's limit.
            if chat is not own and (not chat.own_breach or chat.recorder.is_named(owner)):
                yield chat

    def after_call(
        self, chat: Chat, call: "Call", response: Response, outcome: "Outcome", again: bool
    ) -> None:
        """End the chat, or have it wait for the request that continues it. `again` says that a retry may come."""
        end_ns = call.span.end_ns or time.time_ns()
        status = {"error": "error", "cancelled": "interrupted"}.get(outcome, "ok")
        if status != "ok" and not chat.ended:
            chat.span.own_error = call.span.own_error
            chat.span.recorded[attr.ERROR_TYPE] = call.span.recorded.get(attr.ERROR_TYPE, outcome)
        keys, tools = self._what_is_awaited(chat, call, response, status, again)
        if not keys or self._closed:
            self.end(chat, end_ns, status)
            if call.tracked_reply:
                self._remember(chat, call.tracked_reply)
            return
        if status != "ok" and not chat.ended:
            # No retry may ever come, and until one does the chat has failed.
            chat.span.end_ns, chat.span.recorded[attr.STATUS] = end_ns, status
            chat.publish()
        self._wait(chat, call.sent, keys, status, end_ns, tools)

    def _what_is_awaited(
        self, chat: Chat, call: "Call", response: Response, status: str, again: bool
    ) -> tuple[list[Hashable], list[ToolRequest]]:
        """Return the keys by which the next request will find the chat, and the tools that are to run meanwhile."""
        if again:
            return self._retry_keys(chat, call.sent), []
        if status == "ok" and (response.tool_requests or response.continues):
            return waiting_chats.keys_of_response(call.request, response), response.tool_requests
        reply = call.tracked_reply.reply if call.tracked_reply else None
        if reply and steps.awaits_program(reply, call.sent.prompt, chat.text_steps.style):
            return [_ANY_REPLY], [ToolRequest(None, reply.action.name)] if reply.action else []
        return [], []

    def _retry_keys(self, chat: Chat, sent: Sent) -> list[Hashable]:
        text_is_enough = self._is_told_by_text(chat)
        return retries.keys_after_failure(
            sent.request, self._calling[chat], text_is_enough=text_is_enough
        )

    def _is_told_by_text(self, chat: Chat) -> bool:
        """Whether an equal request of the same owner is surely this chat's."""
        # In the middle of a task, the text holds a reply that only this conversation got.
        return chat.text_steps.latest is not None or chat.recorder.is_named(chat.owner)

    def _remember(self, chat: Chat, reply: TrackedReply) -> None:
        keys = [(chat.owner, key) for key in _keys_of_text(chat, reply)]
        self._ended.add(chat, keys, chat.bytes_held)
        self._ended.trim(self._max_ended, _MAX_ENDED_BYTES)

    def after_refusal(self, chat: Chat, sent: Sent) -> None:
        """Keep a chat that a limit has ended, or its next try would get a new budget."""
        if not chat.own_breach:  # any other limit stops the next try in any case
            self.end(chat, time.time_ns())
            return
        results = waiting_chats.keys_of_results(sent.results)
        # A bare question may be somebody else's, so asking it again and again must not keep it shut out for ever.
        if results or chat.refused_at is None:
            chat.refused_at = time.monotonic()
            if not self._is_told_by_text(
                chat
            ):  # a server's one thread may bring it for the next stranger
                chat.refused_at -= max(0, self._idle_seconds - _BARE_QUESTION_SECONDS)
        self._wait(chat, sent, [*self._retry_keys(chat, sent), *results], "ok", time.time_ns(), [])

    def _wait(
        self,
        chat: Chat,
        sent: Sent,
        keys: list[Hashable],
        status: str,
        end_ns: int,
        tools: list[ToolRequest],
    ) -> None:
        if chat.text_steps.latest:
            keys = [*keys, *_keys_of_text(chat, chat.text_steps.latest)]
        length = len(sent.request.messages)
        waiting = Waiting(
            status=status,
            end_ns=end_ns,
            since=chat.refused_at or time.monotonic(),
            tools=tools,
            length=length,
            last_message=retries.fingerprint(sent.request, length),
            sender=self._calling.pop(chat),
        )
        with self._lock:
            self._waiting.add(chat, waiting, keys)
            self._has_sweeper = self._has_sweeper or native.start_thread(self._sweep)
        while oldest := self._waiting.oldest_beyond(MAX_WAITING, _MAX_WAITING_BYTES):
            dropped = self._expire(oldest)
            self._dropped_tools += len(dropped.tools) if dropped else 0

    def _note_unknown_results(self, sent: Sent) -> None:
        for _ in sent.results[: self._dropped_tools]:
            self._dropped_tools -= 1
            self._on_lost()

    def awaiting(self, owner: Owner, tool: str, arguments: Any, call_id: str | None) -> Chat | None:
        """Return the chat for which this tool is about to run."""
        own = latest_implicit_chat.get()
        with self._lock:
            if chat := self._waiting.asking_for(owner, tool, arguments, call_id, own):
                return chat
        # Under another name than the model used, or before its stream has ended: only the worker tells.
        sender = self._calling.get(own) if own else None
        if own and sender and own.owner == owner and sender.worker is scope.worker_token():
            return own
        return self.in_a_tool(owner)

    def in_a_tool(self, owner: Owner) -> Chat | None:
        """Return the chat whose tools this worker is presumably running."""
        chat = latest_implicit_chat.get()
        if chat is None or not self.awaited_tools(chat, owner):
            return None
        waiting = self._waiting.get(chat)
        return chat if waiting and waiting.sender.worker is scope.worker_token() else None

    def awaited_tools(self, chat: Chat, owner: Owner) -> list[ToolRequest]:
        """Return the tools whose results a chat waits for, if it is this owner's."""
        waiting = self._waiting.get(chat)
        return waiting.tools if waiting and chat.owner == owner else []

    def touch(self, chat: Chat) -> None:
        """Note that one of its tools has just ended."""
        if waiting := self._waiting.get(chat):
            waiting.since, waiting.end_ns = time.monotonic(), time.time_ns()

    def end(self, chat: Chat, end_ns: int, status: str = "ok") -> None:
        self._calling.pop(chat, None)
        chat.end(status, end_ns)

    def end_trace(self, trace_id: int) -> None:
        """End the waiting chats of a trace whose work is known to be over."""
        for chat in self._waiting.all():
            if chat.span.context.trace_id == trace_id:
                self._expire(chat)

    def close(self) -> None:
        self._closed = True
        self._closing.put(True)
        for chat in self._waiting.all():
            self._expire(chat)

    def _expire(self, chat: Chat) -> Waiting | None:
        """End a waiting chat as of the last thing that it did, however long we waited."""
        with self._lock:
            waiting = self._waiting.remove(chat)
        if waiting:
            chat.end(waiting.status, waiting.end_ns)
        return waiting

    def _sweep(self) -> None:
        while not native.wait(self._closing, min(self._idle_seconds / 4, 5)):
            with guard:
                for chat in self._waiting.all():
                    waiting = self._waiting.get(chat)
                    is_idle = waiting and time.monotonic() - waiting.since > self._idle_seconds
                    if is_idle and not chat.tools.running:
                        self._expire(chat)


def _keys_of_text(chat: Chat, reply: TrackedReply) -> list[Hashable]:
    return [
        *text_steps.keys_of_reply(reply),
        waiting_chats.key_of_question(chat.seen.user),
        _ANY_REPLY,
    ]
