"""A chat: one user request, with the running totals of the calls made to answer it."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from opentelemetry import trace
from opentelemetry.trace import SpanContext

from otel_agent.base import attributes as attr
from otel_agent.base import native
from otel_agent.base.guard import warn_once
from otel_agent.protocols.types import Message, Request, Usage
from otel_agent.rules import loops
from otel_agent.rules.limits import LimitExceeded, Limits
from otel_agent.rules.nudges import Interjections
from otel_agent.rules.sent import Sent
from otel_agent.rules.text_steps import TextSteps
from otel_agent.rules.tool_results import PAUSES
from otel_agent.spans import (
    CHAT_FIELDS,
    MAX_INHERITED_CHARACTERS,
    ChatContent,
    Invocation,
    ToolContent,
)
from otel_agent.tracing import propagation, scope, tool_callers
from otel_agent.tracing.budgets import budget as budgets
from otel_agent.tracing.requested_tools import RequestedTools
from otel_agent.tracing.span import Span
from otel_agent.tracing.state import Recorder
from otel_agent.tracing.values import MAX_CHARACTERS, clean, cut, label

_GIVEN = {field.keyword: field for field in CHAT_FIELDS if field.keyword}
_TEXTS = {"system_message": "system", "user_message": "user", "assistant_message": "answer"}
FIELDS = frozenset({*_GIVEN, *_TEXTS})
# What the chat's calls and tool calls repeat, under these names
_HANDED_DOWN = {attr.AGENT_NAME: attr.HELPER} | {
    key: key for key in (attr.DATASET_ID, attr.SCENARIO_ID, attr.USER)
}

_BYTES_WITHOUT_TEXT = 6000
_MAX_MESSAGE_CHARACTERS = 10 * MAX_CHARACTERS


def usage_counts(usage: Usage) -> dict[str, int]:
    counts = {attr.INPUT_TOKENS: usage.input, attr.CACHE_READ_TOKENS: usage.cache_read}
    counts[attr.CACHE_WRITE_TOKENS] = usage.cache_write
    if usage.output is not None:
        counts[attr.OUTPUT_TOKENS], counts[attr.REASONING_TOKENS] = usage.output, usage.reasoning
    return counts


def is_pause(error: BaseException) -> bool:
    return any(kind.__name__ in PAUSES for kind in type(error).__mro__)


def is_failure(error: BaseException) -> bool:
    """A consumer that stops reading, an exit with status 0, a pause and LangGraph's jumps are no failures."""
    if isinstance(error, SystemExit):
        return bool(error.code)
    names = {kind.__name__ for kind in type(error).__mro__}
    return not is_pause(error) and names.isdisjoint(("GeneratorExit", "GraphBubbleUp"))


def _cut(text: str | None) -> str | None:
    return text and (
        text if len(text) <= _MAX_MESSAGE_CHARACTERS else cut(text, _MAX_MESSAGE_CHARACTERS)
    )


class Chat:
    is_busy = False  # its calls and tools say so for themselves
    thread: str | None = None  # by which a framework would resume it
    application_spans = 0
    agent: int | None = None  # see `tool_callers.agent_of`
    interjections = Interjections()
    _interrupted: "Chat | None" = None
    _has_new_texts = False

    def __init__(
        self,
        recorder: Recorder,
        fields: Mapping[str, object],
        parent: SpanContext | None = None,
        start_ns: int | None = None,
        *,
        declared: bool = True,
        limits: Limits | None = None,
        invocation: Invocation | None = None,
        first_request: Sent | None = None,
    ) -> None:
        """A sub-agent, if there is a current chat.

        One that the user has not `declared` reaches the store only when something happens in it: a graph may well
        call no model.
        """
        here = scope.current()
        outer = here.chat
        session = fields.get("session_id")
        self.session = recorder.session_in(here if session is None else scope.Scope(label(session)))
        self.owner = recorder.owner_in(here)._replace(session=self.session)
        self.recorder = recorder
        self.ended = False
        self._forks, self._root_chats = recorder.forks, recorder.root_chats
        self.tools = RequestedTools(recorder.note_lost_tool_call)
        self.text_steps = TextSteps()
        self.seen = ChatContent()  # in its calls
        self.failed_request: tuple[int, int] | None = None  # the body's hash and the attempt
        self.refused_at: float | None = None
        self._given = ChatContent(invocation=invocation)  # by the program, which wins
        self._yielded: list[str] = []
        self._yielded_size = 0
        self._revision = 0
        self.declared, self._outer = declared, outer
        self._has_main_call, self._calls = False, 0
        self._of_blocks, self._refusal = here.budgets, ""
        self.budgets: tuple[budgets.Budget, ...] = ()
        self._own_budgets: tuple[budgets.Budget, ...] = ()
        self._watch: loops.Watch | None = None
        # The implicit chat in whose undecorated tool this one runs
        self.asked_by = None if outer else tool_callers.find(recorder, self.owner, first_request)
        if (
            limits
            or here.budgets
            or recorder.ledger.has_defaults
            or (outer and outer.budgets)
            or self.asked_by
        ):
            self._take_budgets(limits, outer)
        self._lock = native.RLock()

        attributes = scope.shared_attributes(self.session, None)
        self.shared = attributes.copy()
        attributes[attr.OPERATION] = attr.INVOKE_AGENT
        if outer:
            attributes[attr.PARENT_CHAT] = outer.span.id
            attributes |= {
                key: outer.shared[key]
                for key in (attr.DATASET_ID, attr.SCENARIO_ID)
                if key in outer.shared
            }
        else:
            attributes |= propagation.scenario_labels(recorder.redactor)
        self.block_labels, self.labels = propagation.block_labels(), scope.labels(outer)
        attributes |= self.labels
        is_plain = not (
            fields or self.labels or attr.SCENARIO_ID in attributes or attr.DATASET_ID in attributes
        )
        name = attr.INVOKE_AGENT if is_plain else self._apply(fields, attributes)
        self.span: Span = Span(
            recorder, name, attributes, scope.parent_in(outer, parent), start_ns=start_ns
        )
        self.shared[attr.CHAT] = self.span.id
        self.owns_trace: bool = outer.owns_trace if outer else self.span.parent is None

    def _take_budgets(self, limits: Limits | None, outer: "Chat | None") -> None:
        ledger, payer = self.recorder.ledger, outer or self.asked_by
        above = payer.budgets if payer else ()
        around = [
            budget for budget in ledger.around(self.session, self._of_blocks) if budget not in above
        ]
        self._own_budgets = ledger.of_chat(limits, around, outer is None)
        self.budgets = (*self._own_budgets, *above, *around)
        if any("max_repeats" in budget.maxima for budget in self.budgets):
            self._watch = loops.Watch(self.recorder.settings.ignored_in_loops)

    def _take_over(self, earlier_budgets: Sequence[budgets.Budget]) -> None:
        """Go on counting from where the budgets of an earlier part of the same task stand."""
        for earlier in earlier_budgets:
            for budget in self._own_budgets:
                if budget.limits == earlier.limits:
                    budget.take_over(earlier)
                    break

    @property
    def bytes_held(self) -> int:
        """About how much memory it takes."""
        return (
            _BYTES_WITHOUT_TEXT
            + self.seen.size
            + self.text_steps.characters
            + self.tools.characters
        )

    def cuts_in_on(self, earlier: "Chat", text: str) -> None:
        """Note that this chat began with a message right after the earlier one's tool results."""
        self.interjections = earlier.interjections.after_message(text)
        self._interrupted, earlier._interrupted = earlier, None

    def was_nudged(self) -> None:
        """Note a program's message after tool results. The one that began this chat was then no person's either."""
        earlier, self._interrupted = self._interrupted, None
        if earlier:
            self._take_over(earlier._own_budgets)
            self.seen.user, self._has_new_texts = earlier.seen.user, True

    def open(self) -> scope.Ambient:
        """For a chat that the program begins and ends itself."""
        self.recorder.unfinished[self] = None
        if attr.PARENT_CHAT not in self.span.recorded:
            self.recorder.root_chats += 1
        self._root_chats = self.recorder.root_chats
        if self.declared:
            self.publish()
        inside = propagation.with_session(self.session, trace.set_span_in_context(self.span))
        return scope.Ambient(scope.Scope(self.session, self, budgets=self._of_blocks), inside)

    def has_lapsed(self, in_daemon: bool) -> bool:
        """Whether code that inherited this chat has stopped working for it.

        A task or a thread that outlives its chat may be finishing up, or it may be a worker that now serves other
        chats. A forked worker would never hear of the chat's end at all.
        """
        recorder = self.recorder
        return self._forks != recorder.forks or (
            self.ended and (in_daemon or self._root_chats != recorder.root_chats)
        )

    def annotate(self, fields: Mapping[str, object], attributes: Mapping[str, object]) -> None:
        with self._lock:
            self.span.annotate(attributes)
            self.span.name = self._apply(fields, self.span.recorded)
            user = {key: value for key, value in self.shared.items() if key == attr.USER}
            kept = {key: value for key, value in self.labels.items() if key not in attributes}
            self.labels = (
                kept
                | user
                | {k: v for k, v in attributes.items() if len(str(v)) <= MAX_INHERITED_CHARACTERS}
            )
            self.publish()

    def add_phase(self, name: str, ms: float) -> None:
        if key := attr.PHASE_MS.get(name):
            with self._lock:
                self.span.recorded[key] = self.span.recorded.get(key, 0) + ms

    def show(self) -> None:
        if not self._revision:
            self.publish()

    def note_request(
        self, request: Request, tail: list[Message], aside: bool, is_step: bool
    ) -> None:
        """An `aside` is a call that a tool makes, or an embedding. Its texts count only for want of others.

        `is_step` says that the request ends in what a program sent back, though it is in the user's name.
        """
        self._calls += 1
        block = self.declared and propagation.block_labels()
        if block and block is not self.block_labels and not block.items() <= self.labels.items():
            warn_once(
                "session(user=, attributes=) does not reach the chat around it; call annotate() in that chat"
            )
        if aside and self._has_main_call:
            return
        known = self.seen if self._has_main_call else ChatContent()
        self._has_main_call = not aside
        user = next(
            (message.text for message in reversed(tail) if message.role == "user" and message.text),
            None,
        )
        # What a framework adds in the user's name, such as a request to try again, is not the user's message.
        user = (user or known.user) if self.declared and not is_step else (known.user or user)
        user, system = user or request.newest_user_text(), known.system or request.system_text(tail)
        if (
            user != self.seen.user
            or system != self.seen.system
            or not self._revision
            or self.span.has_news
        ):
            self.seen.user, self.seen.system, self._has_new_texts = user, system, True

    def user_here(self) -> object:
        """Return the user of a call that starts now. A `session` block inside the chat may name another."""
        return scope.labels(self).get(attr.USER) or self.span.attribute(attr.USER)

    def note_call_started(self) -> None:
        """Count the call on the chat's span, so that the store can tell if its row is lost."""
        with self._lock:
            self.span.calls_made = (self.span.calls_made or 0) + 1
        if self._has_new_texts:
            self._has_new_texts = False
            self.publish()

    def shorten_texts(self, length: int) -> None:
        """Keep only the start of the texts that its calls showed, to free memory. The store has those calls whole."""
        for name in _TEXTS.values():
            text = getattr(self.seen, name)
            if text and len(text) > length:
                setattr(self.seen, name, cut(text, length))
        self.text_steps = TextSteps()

    def note_answer(self, text: str, aside: bool) -> None:
        if text and not (aside and self._has_main_call):
            self.seen.answer = text

    def note_response(
        self,
        counts: Mapping[str, int],
        cost: float | None,
        unpriced: bool,
        firsts: Mapping[str, int],
    ) -> None:
        with self._lock:
            totals = self.span.recorded
            if self.span.twin:  # the store derives its own
                for name, count in counts.items():
                    key = attr.AGGREGATED_USAGE + name
                    totals[key] = totals.get(key, 0) + count
                if cost is not None:
                    totals[attr.AGGREGATED_COST] = round(
                        totals.get(attr.AGGREGATED_COST, 0) + cost, 12
                    )
                if unpriced:
                    totals[attr.UNPRICED_CALLS] = totals.get(attr.UNPRICED_CALLS, 0) + 1
            for key, at_ns in firsts.items():
                totals.setdefault(key, (at_ns - self.span.start_ns) / 1e6)
            if self.ended:  # it returned a stream, which its caller has now read
                self.publish()

    def note_tool(self, name: str, content: ToolContent, error: str | None) -> None:
        if self._watch:
            result = content.result if content.has_result else error
            turn = self._calls or time.monotonic_ns()
            self._note_step(
                self._watch,
                loops.Step.of_tool(name, content.arguments, result, error is not None, turn),
            )

    def note_words(self, reply: str, follow_up: str, is_rejection: bool) -> None:
        """A step in which no tool ran."""
        if self._watch:
            self._note_step(
                self._watch, loops.Step.of_words(reply, follow_up, is_rejection, self._calls)
            )

    def _note_step(self, watch: loops.Watch, step: loops.Step) -> None:
        with self._lock:
            repeats = max((series.repeats for series in watch.add(step)), default=0)
        budgets.note_repeats(self.budgets, repeats)

    @property
    def own_breach(self) -> budgets.Breach | None:
        return next(
            (one.breach for one in self._own_budgets if self.recorder.ledger.has_stopped(one)), None
        )

    def was_refused(self, message: str) -> None:
        self._refusal = self._refusal or message
        self.show()
        if self not in self.recorder.unfinished:  # an implicit one, which nobody else will end
            self.end("limited")

    def yielded(self, item: object) -> None:
        # What a framework's run yields is progress, not the answer.
        if isinstance(item, str) and self.declared and self._yielded_size < 16 * MAX_CHARACTERS:
            self._yielded.append(item)
            self._yielded_size += len(item)

    def finish(self, result: Any = None, error: BaseException | None = None) -> None:
        answer = "".join(self._yielded) or (
            str.__str__(result) if issubclass(type(result), str) else None
        )
        if answer and self._given.answer is None:
            self._given.answer = clean(answer)
        if error is None or not is_failure(error):
            self.end("ok")
            if not self.declared and attr.PARENT_CHAT not in self.span.recorded:
                self.recorder.paused.add(self, {*self.tools.missing_ids(), self.thread} - {None})
        elif not self.ended:
            self.span.fail_with(error)
            status = "limited" if isinstance(error, LimitExceeded) else "error"
            self.end("interrupted" if scope.is_stop(error) else status)

    def interrupt(self) -> None:
        self.span.fail("interrupted", "recording stopped while it ran")
        self.end("interrupted")

    def end(self, status: str, end_ns: int | None = None) -> None:
        with self._lock:
            if self.ended:
                return
            self.ended = True
            status = "error" if status == "ok" and self.span.given_error else status
            # Also if the program caught the exception, or a sub-agent was the one to get it
            if reason := self._refusal or str(self.own_breach or ""):
                status = "limited"
                self.span.fail(LimitExceeded.__name__, reason)
            self.recorder.unfinished.pop(self, None)
            self.span.recorded[attr.STATUS], self.span.end_ns = status, end_ns or time.time_ns()
            shown, self._revision = self._revision > 0, self._revision + 1
            self.span.finish(self._content(), self.span.end_ns, self._revision, store=shown)

    def reopen(self) -> None:
        """An implicit chat goes on, though the store has heard of its end. A twin that has ended stays so."""
        with self._lock:
            self.ended, self.span.end_ns = False, None
            self.span.recover()
            self.span.recorded.pop(attr.STATUS, None)
            self.publish()

    def resume(self) -> "Chat":
        """Go on after a pause for a person. What was spent still counts against its limits, but the wait does not."""
        before_pause, paused_seconds = (
            self._own_budgets,
            (time.time_ns() - (self.span.end_ns or 0)) / 1e9,
        )
        for budget in before_pause:
            budget.started += paused_seconds
        self._of_blocks = scope.current().budgets
        self._take_budgets(None, None)
        self._take_over(before_pause)
        self.reopen()
        return self

    def publish(self) -> None:
        outer, self._outer = self._outer, None
        if outer:
            outer.show()
        with self._lock:
            self._revision += 1
            self.span.publish(self._content(), self._revision)

    def _content(self) -> ChatContent:
        given, seen = self._given, self.seen
        answer = given.answer or (seen.answer if self.span.end_ns else None)
        return ChatContent(
            _cut(given.system or seen.system),
            _cut(given.user or seen.user),
            _cut(answer),
            given.invocation,
        )

    def _apply(self, fields: Mapping[str, Any], attributes: dict[str, Any]) -> str:
        """Return the span's name."""
        for keyword, value in fields.items():
            if value is None:
                continue
            if keyword in _TEXTS:
                setattr(self._given, _TEXTS[keyword], label(value))
            elif keyword == "user":
                attributes[attr.USER] = self.recorder.stored_id(label(value))
            elif (field := _GIVEN.get(keyword)) and field.kind is str:
                attributes[field.attribute] = self.recorder.redactor.text(label(value))
            elif (
                field
                and (number := label(value)).removeprefix("-").isdecimal()
                and len(number) < 19
            ):
                attributes[field.attribute] = int(number)
            elif field:
                warn_once(f"{keyword} must be a whole number, so it was left out")
        for key, shared_key in _HANDED_DOWN.items():
            if key in attributes:
                self.shared[shared_key] = attributes[key]
        helper = attributes.get(attr.AGENT_NAME)
        return f"{attr.INVOKE_AGENT} {helper}" if helper else attr.INVOKE_AGENT
