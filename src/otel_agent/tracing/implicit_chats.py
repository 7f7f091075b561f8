"""Chats that nobody declared, pieced together from the traffic.

A chat waits after a response that asks for tools, or after a failure that may be retried. The request that
carries the results, or repeats the failed one, continues it. Any other request starts a new chat.

A reply in text may be an action or an answer. Its chat waits if it is surely an action. Otherwise the chat ends, and
is opened again if the next request shows that a program acted on the reply after all.
"""

import time
from collections.abc import Hashable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from opentelemetry import trace

from otel_agent.base import attributes as attr
from otel_agent.base import native
from otel_agent.base.guard import guard
from otel_agent.protocols import lenient_json
from otel_agent.protocols.types import Message, Request, Response, ToolRequest
from otel_agent.rules import steps
from otel_agent.rules.sent import Sent
from otel_agent.tracing import scope
from otel_agent.tracing.backlog import Backlog
from otel_agent.tracing.chat import Chat
from otel_agent.tracing.text_steps import Match

if TYPE_CHECKING:
    from otel_agent.tracing.call import Call, Outcome

MOST_WAITING = 4096
_MOST_ENDED, _MOST_ENDED_BYTES = 64, 1 << 20

_latest: ContextVar[Chat | None] = ContextVar("otel_agent.latest_implicit_chat", default=None)


class _Waiting(Struct):
    """What tells this conversation from others when tool call ids are missing or reused. It holds no history."""

    keys: list[Hashable]
    status: str
    end_ns: int
    since: float
    tools: list[ToolRequest]
    length: int
    last_message: int
    worker: int
    trace_id: int


def _fingerprint(request: Request, length: int) -> int:
    return hash(bytes(request.messages[length - 1])) if 0 < length <= len(request.messages) else 0


def retry_key(request: Request) -> Hashable:
    """Without the model, since a program may fall back on another."""
    length = len(request.messages)
    last = _fingerprint(request, length) or hash(request.body)
    return "retry", length, last, hash(bytes(request.system)), request.continues


def _asks_anew(tail: list[Message]) -> bool:
    return any(message.role == "user" for message in tail) and not any(message.tool_results for message in tail)


def _same_arguments(asked: list[ToolRequest], echoed: list[ToolRequest]) -> bool:
    return [lenient_json.decode(r.arguments) for r in asked] == [lenient_json.decode(r.arguments) for r in echoed]


class ImplicitChats:
    def __init__(self, idle_seconds: float, backlog: Backlog) -> None:
        self._idle_seconds, self._backlog = idle_seconds, backlog
        self._calling: dict[Chat, tuple[int, int]] = {}  # the worker, and the application's trace
        self._waiting: dict[Chat, _Waiting] = {}  # the longest idle first
        self._ended: dict[Chat, None] = {}  # the latest that ended on a reply in text
        self._index: dict[Hashable, dict[Chat, None]] = {}
        self._lock = native.RLock()
        self._closed = self._has_sweeper = False
        self._closing: native.SimpleQueue[bool] = native.SimpleQueue()

    def add(self, chat: Chat) -> None:
        _latest.set(chat)
        self._calling[chat] = (scope.worker(), trace.get_current_span().get_span_context().trace_id)

    def resume(self, session: str, request: Request, tail: list[Message]) -> Chat | None:
        """The waiting chat that this request continues."""
        if self._backlog.keys and (not _asks_anew(tail) or retry_key(request) in self._backlog.keys):
            self._backlog.catch_up()
        if not self._waiting:
            return None
        with self._lock:
            chat = self._find(session, request, tail)
            if chat is None or (waiting := self._remove(chat)) is None:
                return None
            self.add(chat)
        if waiting.status != "ok" and not chat.ended:
            chat.reopen()
        return chat

    def resume_by_text(self, session: str, sent: Sent) -> tuple[Chat, Match, steps.Reading] | None:
        """The chat whose reply a program answers with this request."""
        if not sent.may_follow_a_reply:
            return None
        self._backlog.catch_up()
        if (found := self._find_by_text(session, sent)) is None:
            return None
        chat, match = found
        if (reading := chat.text_steps.read(match, sent, is_declared=False)) is None:
            self._ended.pop(chat, None)
            if not chat.own_breach:
                self._expire(chat)
            return None
        with self._lock:
            if self._remove(chat) is None and self._ended.pop(chat, False) is False:
                return None  # another thread was first
            self.add(chat)
        if chat.span.end_ns and not chat.own_breach:
            chat.reopen()
        return chat, match, reading

    def _find_by_text(self, session: str, sent: Sent) -> tuple[Chat, Match] | None:
        best, best_score, latest = None, (False, False, False), _latest.get()
        for chat in reversed([*self._ended, *self._waiting]):
            if chat.session == session and (match := chat.text_steps.match(sent, has_ended=chat.ended)):
                score = (match.follow.is_in_place, chat.seen.user == sent.first_message, chat is latest)
                if score > best_score and any(score[:2]):
                    best, best_score = (chat, match), score
                if score[0] and score[2]:
                    break
        return best

    def after_call(self, chat: Chat, call: "Call", response: Response, outcome: "Outcome", again: bool) -> None:
        request, end_ns = call.request, call.span.end_ns or time.time_ns()
        status = {"error": "error", "cancelled": "interrupted"}.get(outcome, "ok")
        keys: list[Hashable] = []
        if status != "ok" and not chat.ended:
            chat.span.own_error = call.span.own_error
            chat.span.recorded[attr.ERROR_TYPE] = call.span.recorded.get(attr.ERROR_TYPE, outcome)
        if again:
            keys = [retry_key(request)]
        elif status == "ok" and (response.tool_requests or response.continues):
            keys = [("response", response.id), *(("tool", r.id) for r in response.tool_requests if r.id)]
            keys += [("response", request.conversation)] if request.conversation else []
        tools, reply = [] if again else response.tool_requests, call.reply
        if not keys and reply and steps.awaits_program(reply, call.sent.prompt, chat.text_steps.habit):
            keys, tools = ["text"], [ToolRequest(None, reply.action.name)] if reply.action else []
        if not keys or self._closed:
            self.end(chat, end_ns, status)
            if reply and len(reply.text) + len(request.body) <= _MOST_ENDED_BYTES:
                self._remember(chat)
            return
        if status != "ok" and not chat.ended:
            # No retry may ever come, and until one does the chat has failed.
            chat.span.end_ns, chat.span.recorded[attr.STATUS] = end_ns, status
            chat.publish()
        self._wait(chat, request, keys, status, end_ns, tools)

    def _remember(self, chat: Chat) -> None:
        with self._lock:
            self._ended[chat] = None
            if len(self._ended) > _MOST_ENDED:
                del self._ended[next(iter(self._ended))]

    def after_refusal(self, chat: Chat, request: Request, tail: list[Message]) -> None:
        """A limit has ended the chat. It waits all the same, or the next try would get a new budget."""
        if not chat.own_breach:  # a session's limit stops the next try in any case
            return self.end(chat, time.time_ns())
        results = [("tool", result.id) for message in tail for result in message.tool_results if result.id]
        # A bare question may be somebody else's, so asking it again and again must not keep it shut out for ever.
        chat.refused_at = time.monotonic() if results else chat.refused_at or time.monotonic()
        return self._wait(chat, request, [retry_key(request), *results], "ok", time.time_ns(), [])

    def _wait(
        self, chat: Chat, request: Request, keys: list[Hashable], status: str, end_ns: int, tools: list[ToolRequest]
    ) -> None:
        length, (worker, trace_id) = len(request.messages), self._calling.pop(chat, (0, 0))
        since = chat.refused_at or time.monotonic()
        waiting = _Waiting(keys, status, end_ns, since, tools, length, _fingerprint(request, length), worker, trace_id)
        with self._lock:
            self._waiting[chat] = waiting
            for key in keys:
                self._index.setdefault(key, {})[chat] = None
            oldest = next(iter(self._waiting)) if len(self._waiting) > MOST_WAITING else None
            self._has_sweeper = self._has_sweeper or native.start_thread(self._sweep)
        if oldest:
            self._expire(oldest)

    def awaiting(self, session: str, tool: str, arguments: Any, call_id: str | None) -> Chat | None:
        """The chat for which this tool is about to run."""
        self._backlog.catch_up()
        worker = scope.worker()
        best, best_score = None, (False, False, False)
        with self._lock:
            for chat, waiting in reversed(list(self._waiting.items())):
                if chat.session == session and (requested := chat.tools.find(tool, arguments, call_id)):
                    same_id = not call_id or requested.request.id == call_id
                    score = (same_id, requested.fits(arguments), waiting.worker == worker)
                    if best is None or score > best_score:
                        best, best_score = chat, score
                    if all(score):
                        break
        # Under another name than the model used, or before its stream has ended: only the worker tells.
        calling = (chat for chat, (who, _) in reversed(list(self._calling.items())) if who == worker)
        return best or next((chat for chat in calling if chat.session == session), None) or self.in_a_tool(session)

    def in_a_tool(self, session: str) -> Chat | None:
        """The chat whose tools this worker is presumably running."""
        self._backlog.catch_up()
        if (chat := _latest.get()) is None or (waiting := self._waiting.get(chat)) is None:
            return None
        return chat if waiting.worker == scope.worker() and waiting.tools and chat.session == session else None

    def touch(self, chat: Chat) -> None:
        """One of its tools has just ended."""
        with self._lock:
            if waiting := self._waiting.pop(chat, None):
                waiting.since, waiting.end_ns = time.monotonic(), time.time_ns()
                self._waiting[chat] = waiting

    def end(self, chat: Chat, end_ns: int, status: str = "ok") -> None:
        self._calling.pop(chat, None)
        chat.end(status, end_ns)

    def end_trace(self, trace_id: int) -> None:
        """Its work is known to be over."""
        self._backlog.catch_up()
        for chat in list(self._waiting):
            if chat.span.context.trace_id == trace_id:
                self._expire(chat)

    def close(self) -> None:
        self._closed = True
        self._closing.put(True)
        self._backlog.catch_up()
        for chat in list(self._waiting):
            self._expire(chat)

    def _find(self, session: str, request: Request, tail: list[Message]) -> Chat | None:
        results = [result for message in tail for result in message.tool_results]
        new_question = _asks_anew(tail)
        keys: list[Hashable] = [("tool", r.id) for r in (results if tail else request.results_before(tail, 2))]
        if request.continues and not new_question:
            keys.insert(0, ("response", request.continues))
        # Tool requests' ids may repeat across conversations, where that of a response does not.
        candidates = self._lookup(session, keys[:1]) if request.continues else []
        candidates = candidates or self._lookup(session, keys) or self._lookup(session, [retry_key(request)])
        if len(candidates) == 1:
            return candidates[0]
        if new_question and not candidates:
            return None
        before = len(request.messages) - len(tail)
        user = Request(request.protocol, b"", messages=request.messages[:before]).newest_user_text()
        echoed = request.message(before - 1).tool_requests if before else []
        if not candidates:
            # No id tells, so the conversation must: the same question, and the same tools asked for.
            candidates = [
                chat
                for chat, waiting in list(self._waiting.items())
                if (chat.session, chat.seen.user, waiting.status) == (session, user, "ok")
                and bool(results) == bool(waiting.tools)
                and {r.name for r in echoed} <= {r.name for r in waiting.tools}
                and (
                    _fingerprint(request, waiting.length) == waiting.last_message
                    or not all(r.id for r in waiting.tools)
                )
            ]
        system, worker = request.system_text(), scope.worker()
        trace_id = trace.get_current_span().get_span_context().trace_id

        def likeness(chat: Chat) -> tuple[bool, ...]:
            waiting = self._waiting[chat]
            return (
                chat.seen.user == user,
                _fingerprint(request, waiting.length) == waiting.last_message,
                chat.seen.system == system,
                chat.seen.user == user and _same_arguments(waiting.tools, echoed),
                waiting.worker == worker,
                waiting.trace_id == trace_id,
            )

        return max(reversed(candidates), key=likeness, default=None)

    def _lookup(self, session: str, keys: list[Hashable]) -> list[Chat]:
        found = {chat: None for key in keys for chat in list(self._index.get(key, ())) if chat.session == session}
        return list(found)

    def _remove(self, chat: Chat) -> _Waiting | None:
        with self._lock:
            waiting = self._waiting.pop(chat, None)
            for key in set(waiting.keys) if waiting else ():
                del self._index[key][chat]
                if not self._index[key]:
                    del self._index[key]
            return waiting

    def _expire(self, chat: Chat) -> None:
        """The chat ends when it last did something, however long we waited."""
        if waiting := self._remove(chat):
            chat.end(waiting.status, waiting.end_ns)

    def _sweep(self) -> None:
        while not native.wait(self._closing, min(self._idle_seconds / 4, 5)):
            with guard:
                with self._lock:
                    chats = list(self._waiting.items())
                for chat, waiting in chats:
                    if time.monotonic() - waiting.since > self._idle_seconds and not chat.tools.running:
                        self._expire(chat)
