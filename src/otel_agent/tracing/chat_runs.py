"""Starting a chat where the code runs, and running a function or a block inside one."""

from collections.abc import Mapping
from typing import Any

from opentelemetry import trace
from opentelemetry.trace import SpanContext

from otel_agent.base import attributes as attr
from otel_agent.base.guard import guard
from otel_agent.rules.limits import LimitExceeded, Limits
from otel_agent.rules.sent import RequestView
from otel_agent.spans import Invocation
from otel_agent.tracing import propagation, scope, state
from otel_agent.tracing.answers import answer_in, is_from_a_library
from otel_agent.tracing.chat import Chat
from otel_agent.tracing.failures import is_failure
from otel_agent.tracing.implicit import tool_callers
from otel_agent.tracing.owners import Owner
from otel_agent.tracing.scope import Ambient, Scope
from otel_agent.tracing.state import Recorder
from otel_agent.tracing.values import MAX_CHARACTERS, clean, label

_MAX_YIELDED_CHARACTERS = 16 * MAX_CHARACTERS


def start_chat(
    recorder: Recorder,
    owner: Owner,
    fields: Mapping[str, object],
    *,
    declared: bool,
    limits: Limits | None = None,
    invocation: Invocation | None = None,
    first_call: RequestView | None = None,
    parent: SpanContext | None = None,
    start_ns: int | None = None,
    outer: Chat | None = None,
) -> Chat:
    """Start a chat. If there is an `outer` chat or a current one, the new one is its sub-agent.

    The new chat also spends the budgets of the chat that it works for.
    """
    here = scope.current()
    outer = outer or here.chat
    caller = None
    if outer is None:
        caller = tool_callers.find_caller(recorder.implicit, owner, first_call)
    works_for = outer or caller
    chat_limits = recorder.ledger.limits_of_chat(
        owner.session,
        given=limits,
        of_blocks=here.budgets,
        of_caller=works_for.budgets if works_for else (),
        is_top_level=outer is None,
    )
    chat = Chat(
        recorder.sink,
        fields,
        owner=owner,
        outer=outer,
        parent=scope.parent_in(outer, parent),
        limits=chat_limits,
        declared=declared,
        start_ns=start_ns,
        invocation=invocation,
    )
    chat.caller = caller
    if state.replay and not state.replay.mode.resumes:
        chat.span.recorded[attr.TRIAL] = "replay"
    return chat


class ChatRun:
    """The `Operation` of a chat that lasts as long as a function, a block or a framework's run."""

    def __init__(self, chat: Chat) -> None:
        self.chat = chat
        self._yielded: list[str] = []
        self._yielded_characters = 0

    @classmethod
    def begin(
        cls,
        recorder: Recorder,
        fields: Mapping[str, object],
        *,
        declared: bool = True,
        limits: Limits | None = None,
        invocation: Invocation | None = None,
    ) -> "ChatRun":
        """Start a chat with these fields. A `session_id` among them overrides the current one."""
        here = scope.current()
        session = fields.get("session_id")
        if session is not None:
            here = here._replace(session=label(session))
        owner = recorder.owner_in(here)
        chat = start_chat(
            recorder, owner, fields, declared=declared, limits=limits, invocation=invocation
        )
        return cls(chat)

    @classmethod
    def resume(cls, recorder: Recorder, chat: Chat) -> "ChatRun":
        """Go on with a chat that paused for a person.

        What it spent still counts against its limits, but the wait does not.
        """
        before_pause = chat.limits
        chat.limits = recorder.ledger.limits_of_chat(
            chat.owner.session,
            given=None,
            of_blocks=scope.current().budgets,
            of_caller=chat.caller.budgets if chat.caller else (),
            is_top_level=True,
        )
        chat.limits.take_over(before_pause)
        chat.paused_at_ns = chat.span.end_ns
        chat.texts.given.answer = None
        chat.reopen()
        return cls(chat)

    def open(self) -> Ambient:
        chat = self.chat
        inside = Scope(chat.owner.session, chat, budgets=scope.current().budgets)
        chat.open()
        context = trace.set_span_in_context(chat.span)
        return Ambient(inside, propagation.with_session(chat.owner.session, context))

    def yielded(self, item: object) -> None:
        """Collect the text that a declared chat or a chain yields, as its answer."""
        # What an agent or a graph yields is progress, not the answer.
        if not (self.chat.declared or self.chat.is_chain) or not isinstance(item, str):
            return
        if self._yielded_characters < _MAX_YIELDED_CHARACTERS:
            self._yielded.append(item)
            self._yielded_characters += len(item)

    def finish(self, result: Any = None, error: BaseException | None = None) -> None:
        chat = self.chat
        if error is None and self._hand_over():
            return
        self._keep_answer(result)
        if error is None or not is_failure(error):
            chat.end("ok")
        elif not chat.ended:
            chat.span.fail_with(error)
            chat.end(_status_after(error))

    def _hand_over(self) -> bool:
        """Leave a chain's chat to the traffic, if the program has yet to run its tools."""
        chat = self.chat
        go_on_in_traffic = chat.go_on_in_traffic
        chat.go_on_in_traffic = None
        if go_on_in_traffic is None or chat.ended or not go_on_in_traffic():
            return False
        chat.is_chain = False
        chat.sink.unfinished.pop(chat, None)
        return True

    def _keep_answer(self, result: Any) -> None:
        """Take what was yielded or returned as the answer, unless one was annotated."""
        given = self.chat.texts.given
        if given.answer is None:
            with guard:  # the chat must end, whatever the program has returned
                given.answer = clean("".join(self._yielded)) or answer_in(result) or None
                if given.invocation and given.answer is None and result is not None:
                    given.invocation.returned_another_value = not is_from_a_library(result)


def _status_after(error: BaseException) -> str:
    """Return the status of a chat that has failed with this exception."""
    if scope.is_interruption(error):
        return "interrupted"
    if isinstance(error, LimitExceeded):
        return "limited"
    return "error"
