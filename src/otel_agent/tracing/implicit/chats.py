"""Following each implicit chat from one call to the next, and ending it."""

import time
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from msgspec import Struct

from otel_agent.base import attributes as attr
from otel_agent.base import native
from otel_agent.protocols.types import Response, ToolRequest
from otel_agent.rules import steps, text_steps
from otel_agent.rules.sent import RequestView
from otel_agent.rules.text_steps import Match, TrackedReply
from otel_agent.tracing import scope
from otel_agent.tracing.chat import Chat
from otel_agent.tracing.dropped_tools import DroppedTools
from otel_agent.tracing.endings import Ending
from otel_agent.tracing.implicit import retries, waiting_chats
from otel_agent.tracing.implicit.ended_chats import EndedChats
from otel_agent.tracing.implicit.retries import Sender
from otel_agent.tracing.implicit.waiting_chats import ANY_REPLY, Waiting, WaitingChats
from otel_agent.tracing.owners import Owner
from otel_agent.tracing.scope import latest_implicit_chat
from otel_agent.tracing.span import Span
from otel_agent.tracing.sweeper import Sweeper

MAX_WAITING = 100_000
_MAX_WAITING_BYTES = 256 << 20
# For this long, a limit goes on refusing the first question of a user without a name.
_ANONYMOUS_REFUSAL_SECONDS = 5

_MIN_QUERY_CHARACTERS = 8  # a shorter one could be in any prompt by chance

# A chat's status, by the outcome of its last call. After any other outcome it is "ok".
_FAILED_STATUSES = {"error": "error", "cancelled": "interrupted"}


class EndedCall(Struct):
    """A call that has just ended in an implicit chat."""

    span: Span
    sent: RequestView
    response: Response
    ending: Ending
    tracked_reply: TrackedReply | None


class Resumed(NamedTuple):
    """A waiting chat that a call goes on with."""

    chat: Chat
    is_retry: bool


class ResumedByText(NamedTuple):
    """A chat whose reply in text a call answers, with that reply and what the answer says."""

    chat: Chat
    match: Match
    reading: steps.StepReading | None  # None if a person may have answered, so the chat is over


class _Awaited(Struct):
    """What a chat waits for."""

    keys: list[Hashable]  # by which its next call will find it
    tools: list[ToolRequest] = []  # that are to run meanwhile


class ImplicitChats:
    """Holds the implicit chats. Each is making a call, is waiting, or has lately ended."""

    def __init__(
        self, *, idle_seconds: float, process_session: str, note_loss: Callable[[str], None]
    ) -> None:
        """A chat that has waited for `idle_seconds` ends."""
        self._idle_seconds = idle_seconds
        self._process_session = process_session
        self._calling: dict[Chat, Sender] = {}
        self._waiting = WaitingChats()
        self._ended = EndedChats()
        self._dropped_tools = DroppedTools(note_loss)
        self._sweeper = Sweeper(self._expire_idle_chats, idle_seconds)
        self._is_closed = False
        self._lock = native.RLock()

    # When a call starts

    def note_calling(self, chat: Chat, sender: Sender) -> None:
        """Note that a chat is making a call, in the running thread or task."""
        latest_implicit_chat.set(chat)
        self._calling[chat] = sender
        self._ended.make_room_for(len(self._calling))

    def note_joined(self, part: Chat, chat: Chat) -> None:
        """Note that the call of a chat is that of the one that it has become a part of."""
        self.note_calling(chat, self._calling.pop(part))

    def resume(self, owner: Owner, sent: RequestView, sender: Sender) -> Resumed | None:
        """Return the waiting chat that this call retries, or brings tool results to."""
        if not self._waiting and not self._dropped_tools.count:
            return None
        with self._lock:
            retried = self._waiting.retried_by(owner, sent, sender)
            chat = retried or self._waiting.continued_by(
                owner, sent, sender, latest_implicit_chat.get()
            )
            waiting = self._waiting.remove(chat) if chat else None
            if chat is None or waiting is None:
                for _ in sent.results:
                    self._dropped_tools.note_unmatched_result()
                return None
            self.note_calling(chat, sender)
        if chat.span.end_ns and not chat.ended:
            chat.reopen()  # its row says that it has ended
        return Resumed(chat, is_retry=chat is retried)

    def resume_after_retrieval(
        self, owner: Owner, sent: RequestView, sender: Sender
    ) -> Chat | None:
        """Return the chat in which this thread or task has just looked up this call's question."""
        chat = latest_implicit_chat.get()
        if chat is None or chat.texts.has_main_call or not chat.ended or chat.owner != owner:
            return None
        query = chat.texts.given.user or chat.seen.user or ""
        if len(query) < _MIN_QUERY_CHARACTERS or chat.span.error:
            return None
        if not any(query in message.text for message in sent.tail):
            return None
        with self._lock:
            if not chat.ended:  # another task was first
                return None
            self._ended.remove(chat)
            self.note_calling(chat, sender)
            chat.texts.given.user = query
            chat.texts.given.answer = None
            chat.reopen()
        return chat

    def resume_by_text(
        self, owner: Owner, sent: RequestView, sender: Sender
    ) -> ResumedByText | None:
        """Return the chat whose reply in text this call answers. It goes on if a program does."""
        if not sent.may_follow_a_reply:
            return None
        found = self._find_by_text(owner, sent)
        if found is None:
            return None
        chat, match = found
        reading = chat.text_steps.read(match, sent, is_declared=False)
        if reading is None:  # a person has answered, so the chat is over
            self._ended.remove(chat)
            if not chat.limits.own_breach:
                self._expire(chat)
            return ResumedByText(chat, match, reading=None)
        with self._lock:
            if self._waiting.remove(chat) is None and not self._ended.remove(chat):
                return None  # another thread was first
            self.note_calling(chat, sender)
        if chat.span.end_ns and not chat.limits.own_breach and not reading.earlier_steps:
            chat.reopen()
        return ResumedByText(chat, match, reading)

    def _find_by_text(self, owner: Owner, sent: RequestView) -> tuple[Chat, Match] | None:
        """Return the chat and the reply that a call most likely goes on from."""
        latest = latest_implicit_chat.get()
        best = None
        best_score = (False, False, False)
        for chat in self._chats_with_a_reply(owner, sent, latest):
            match = chat.text_steps.match(sent, has_ended=chat.ended)
            if match is None:
                continue
            is_in_place = match.follow.is_in_place
            has_same_question = chat.seen.user == sent.first_message
            score = (is_in_place, has_same_question, chat is latest)
            if score > best_score and (is_in_place or has_same_question):
                best = (chat, match)
                best_score = score
            if is_in_place and chat is latest:
                break
        return best

    def _chats_with_a_reply(
        self, owner: Owner, sent: RequestView, latest: Chat | None
    ) -> Iterator[Chat]:
        """Yield the chats that a call may go on from, the most likely first."""
        if latest and latest.owner == owner and (latest in self._waiting or latest in self._ended):
            yield latest
        keys = [
            *text_steps.keys_of_follow_up(sent),
            waiting_chats.key_of_question(sent.first_message),
            ANY_REPLY,
        ]
        chats = self._waiting.under(owner, keys) + self._ended.under(owner, keys)
        for chat in dict.fromkeys(chats):
            if chat is latest:
                continue
            # Another user whose conversation opens alike must not be refused for this limit.
            if not chat.limits.own_breach or owner.is_named(self._process_session):
                yield chat

    # When a call has ended

    def after_call(self, chat: Chat, call: EndedCall) -> None:
        """End the chat, or have it wait for the call that continues it."""
        end_ns = call.span.end_ns or time.time_ns()
        status = _FAILED_STATUSES.get(call.ending.outcome, "ok")
        has_failed = status != "ok" and not chat.ended
        if has_failed:
            chat.span.own_error = call.span.own_error
            error_type = call.span.recorded.get(attr.ERROR_TYPE, call.ending.outcome)
            chat.span.recorded[attr.ERROR_TYPE] = error_type

        awaited = self._awaited_after(chat, call, status)
        if awaited is None or self._is_closed:
            self.end(chat, end_ns, status)
            if call.tracked_reply:
                self._ended.add(chat)
            return
        if has_failed or _may_be_structured_output(chat):
            # No retry or result may ever come, and until one does the row says that it has ended.
            chat.span.end_ns = end_ns
            chat.span.recorded[attr.STATUS] = status
            chat.publish()
        self._wait(chat, call.sent, awaited, status=status, end_ns=end_ns)

    def adopt(self, chat: Chat, call: EndedCall) -> bool:
        """Have a chain's chat wait if its last call left tools to run. Return whether it does."""
        if call.ending.outcome != "completed" or chat.texts.forced_output or self._is_closed:
            return False
        awaited = self._awaited_after(chat, call, "ok")
        if awaited is None:
            return False
        self.note_calling(chat, Sender(scope.worker_token(), trace_id=0, attempt=1, credential=0))
        self._wait(chat, call.sent, awaited, status="ok", end_ns=time.time_ns())
        return True

    def _awaited_after(self, chat: Chat, call: EndedCall, status: str) -> _Awaited | None:
        """Return what the chat must wait for: a retry, tool results or a program's next step."""
        response = call.response
        if call.ending.may_be_retried:
            return _Awaited(self._retry_keys(chat, call.sent))
        if status == "ok" and (response.tool_requests or response.continues):
            keys = waiting_chats.keys_of_response(call.sent.request, response)
            return _Awaited(keys, response.tool_requests)
        if call.tracked_reply is None:
            return None
        reply = call.tracked_reply.reply
        if not chat.text_steps.awaits_program(reply, call.sent.prompt):
            return None
        if reply.action:
            return _Awaited([ANY_REPLY], [ToolRequest(None, reply.action.name)])
        return _Awaited([ANY_REPLY])

    def after_refusal(self, chat: Chat, sent: RequestView) -> None:
        """Keep a chat that a limit has ended, or its next try would get a new budget."""
        if not chat.limits.own_breach:  # any other limit stops the next try in any case
            self.end(chat, time.time_ns())
            return
        result_keys = waiting_chats.keys_of_results(sent.results)
        # A bare question may be somebody else's, so repeating it must not prolong the refusal.
        if result_keys or chat.refused_at is None:
            chat.refused_at = time.monotonic()
            if not self._is_identified_by_text(chat):
                # A server's one thread may bring the same question for its next user. So the
                # refusal is backdated, and the chat idles out in a few seconds.
                chat.refused_at -= max(0, self._idle_seconds - _ANONYMOUS_REFUSAL_SECONDS)
        awaited = _Awaited([*self._retry_keys(chat, sent), *result_keys])
        self._wait(chat, sent, awaited, status="ok", end_ns=time.time_ns())

    def _retry_keys(self, chat: Chat, sent: RequestView) -> list[Hashable]:
        return retries.keys_after_failure(
            sent.request, self._calling[chat], text_is_enough=self._is_identified_by_text(chat)
        )

    def _is_identified_by_text(self, chat: Chat) -> bool:
        """Whether a call of the same owner with the same text is surely this chat's."""
        # In the middle of a task, the text holds a reply that only this conversation got.
        is_mid_task = chat.text_steps.latest is not None
        return is_mid_task or chat.owner.is_named(self._process_session)

    def _wait(
        self, chat: Chat, sent: RequestView, awaited: _Awaited, *, status: str, end_ns: int
    ) -> None:
        """File a chat as waiting. If no call comes, it ends with this status, as of `end_ns`."""
        message_count = len(sent.request.messages)
        waiting = Waiting(
            status=status,
            end_ns=end_ns,
            idle_since=chat.refused_at or time.monotonic(),
            tools=awaited.tools,
            message_count=message_count,
            last_message=retries.fingerprint(sent.request, message_count),
            sender=self._calling.pop(chat),
        )
        keys = awaited.keys + waiting_chats.keys_of_latest_reply(chat)
        with self._lock:
            self._waiting.add(chat, waiting, keys)
            self._sweeper.start()
        while oldest := self._waiting.oldest_beyond(MAX_WAITING, _MAX_WAITING_BYTES):
            dropped = self._expire(oldest)
            if dropped:
                self._dropped_tools.add(len(dropped.tools))

    # While tools run

    def asking_for(
        self, owner: Owner, tool: str, arguments: Any, call_id: str | None
    ) -> Chat | None:
        """Return the chat for which this tool is about to run."""
        latest = latest_implicit_chat.get()
        with self._lock:
            chat = self._waiting.asking_for(owner, tool, arguments, call_id, latest)
        if chat:
            return chat
        # The tool may run before the stream that asks for it has ended, or under another name than
        # the model used. Then only the thread or the task tells.
        if latest and latest.owner == owner and self._is_calling_here(latest):
            return latest
        return self.running_tools_here(owner)

    def _is_calling_here(self, chat: Chat) -> bool:
        """Whether the running thread or task has a call of this chat in flight."""
        sender = self._calling.get(chat)
        return sender is not None and sender.worker is scope.worker_token()

    def running_tools_here(self, owner: Owner) -> Chat | None:
        """Return the chat whose tools the running thread or task is presumably executing."""
        chat = latest_implicit_chat.get()
        if chat is None or not self.awaited_tools(chat, owner):
            return None
        waiting = self._waiting.get(chat)
        if waiting and waiting.sender.worker is scope.worker_token():
            return chat
        return None

    def awaited_tools(self, chat: Chat, owner: Owner) -> list[ToolRequest]:
        """Return the tools whose results a chat waits for, if it is this owner's."""
        waiting = self._waiting.get(chat)
        if waiting and chat.owner == owner:
            return waiting.tools
        return []

    def note_tool_ended(self, chat: Chat) -> None:
        """Restart a waiting chat's idle time, and make it last at least until now."""
        waiting = self._waiting.get(chat)
        if waiting:
            waiting.idle_since = time.monotonic()
            waiting.end_ns = time.time_ns()

    # Ending chats

    def end(self, chat: Chat, end_ns: int, status: str = "ok") -> None:
        """End a chat that is making a call."""
        self._calling.pop(chat, None)
        chat.end(status, end_ns)

    def end_trace(self, trace_id: int) -> None:
        """End the waiting chats of a trace whose work is known to be over."""
        for chat in self._waiting.all():
            if chat.span.context.trace_id == trace_id:
                self._expire(chat)

    def close(self) -> None:
        """End every waiting chat, and let none wait from now on."""
        self._is_closed = True
        self._sweeper.stop()
        for chat in self._waiting.all():
            self._expire(chat)

    def _expire(self, chat: Chat) -> Waiting | None:
        """End a waiting chat as of the last thing that it did, however long we waited."""
        with self._lock:
            waiting = self._waiting.remove(chat)
        if waiting:
            chat.end(waiting.status, waiting.end_ns)
        return waiting

    def _expire_idle_chats(self) -> None:
        for chat in self._waiting.all():
            waiting = self._waiting.get(chat)
            if waiting is None or chat.tools.running:
                continue
            if time.monotonic() - waiting.idle_since > self._idle_seconds:
                self._expire(chat)


def _may_be_structured_output(chat: Chat) -> bool:
    """Whether a chat's model was forced to ask for a tool, and has not yet used any as a tool."""
    return chat.texts.forced_output is not None and not chat.has_run_tools
