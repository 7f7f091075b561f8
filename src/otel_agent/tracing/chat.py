"""A chat: one run of an agent, with the running totals of the calls that it makes.

A chat is "declared" if the user marked it with `traced_chat` or `chat()`. Any other is a
framework's run, or an implicit chat that was pieced together from the traffic. An undeclared chat
reaches the store only when something happens in it, since a graph may well call no model.
"""

import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from opentelemetry.trace import SpanContext

from otel_agent.base import attributes as attr
from otel_agent.base import native
from otel_agent.base.guard import warn_once
from otel_agent.protocols.types import Usage
from otel_agent.rules import loops
from otel_agent.rules.limits import LimitExceeded
from otel_agent.rules.nudges import Interjections
from otel_agent.rules.sent import RequestView
from otel_agent.rules.text_steps import Match, TextStepTracker
from otel_agent.spans import MAX_INHERITED_CHARACTERS, ChatContent, Invocation, ToolContent
from otel_agent.tracing import chat_fields, propagation
from otel_agent.tracing.budgets.amounts import COST_DECIMALS
from otel_agent.tracing.budgets.budget import Budget
from otel_agent.tracing.budgets.chat_limits import ChatLimits
from otel_agent.tracing.chat_texts import ChatTexts
from otel_agent.tracing.endings import Ending, token_counts
from otel_agent.tracing.owners import Owner
from otel_agent.tracing.propagation import Labels
from otel_agent.tracing.requested_tools import RequestedTools
from otel_agent.tracing.sink import SpanSink
from otel_agent.tracing.span import Span

# The attributes of a chat that its calls and tool calls repeat, with the names that they use
_HANDED_DOWN = {
    attr.AGENT_NAME: attr.CHAT_AGENT_NAME,
    attr.DATASET_ID: attr.DATASET_ID,
    attr.SCENARIO_ID: attr.SCENARIO_ID,
    attr.USER: attr.USER,
}
# The attributes of a chat that a framework's sub-agent in it has too
_INHERITED_BY_FRAMEWORKS = ("otel_agent.prompt_version", "otel_agent.mode")
_BYTES_WITHOUT_TEXT = 6000
_MAX_STEPS_WITHOUT_ROW = 200


class FailedCall(NamedTuple):
    """What tells the retry of a chat's latest call, and which attempt that retry is."""

    body_hash: int
    attempt: int


class Beginning(NamedTuple):
    """The reply in an earlier chat that an implicit chat's first message answers."""

    earlier: "Chat"
    match: Match


class Chat:
    """Holds a chat's span, texts, limits and tools. `chat_runs.start_chat` makes one."""

    # The defaults are on the class, so that a chat costs less to make.
    ended = False
    is_busy = False  # its calls and tools answer that for themselves
    failed_call: FailedCall | None = None
    has_run_tools = False
    application_spans = 0  # how many have been stored
    # For a chat that starts in an undecorated tool: the implicit chat whose model asked for it
    caller: "Chat | None" = None
    # After a handoff: the chat that had the turn before, and awaits the handoff's result
    predecessor: "Chat | None" = None
    paused_at_ns: int | None = None  # since when a framework's run in it has waited for a person
    # For a chain, which may be one step of the program's own loop. If its latest call has left
    # tools to run, this makes the chat an implicit one, and returns True.
    go_on_in_traffic: Callable[[], bool] | None = None
    is_chain = False
    # These are only for implicit chats.
    agent_hash: int | None = None  # see `tool_callers.hash_of_agent`
    refused_at: float | None = None
    beginning: Beginning | None = None
    interjections = Interjections()
    _interrupted_chat: "Chat | None" = None

    _tools: RequestedTools | None = None
    _calls = 0
    _revision = 0  # it stays 0 until the chat has a row
    _is_row_outdated = False
    _refusal = ""
    _steps_without_row: tuple[Span, ...] = ()

    def __init__(
        self,
        sink: SpanSink,
        fields: Mapping[str, object],
        *,
        owner: Owner,
        outer: "Chat | None",
        parent: SpanContext,
        limits: ChatLimits,
        declared: bool,
        start_ns: int | None,
        invocation: Invocation | None,
    ) -> None:
        """With an `outer` chat, this one is a sub-agent."""
        self.sink = sink
        self.owner = owner
        self.limits = limits
        self.declared = declared
        self.is_top_level = outer is None
        self.texts = ChatTexts(invocation)
        self.text_steps = TextStepTracker()
        self.block_labels = propagation.block_labels()  # as they were when it started
        self.labels = inherited_labels(outer, self.block_labels)  # which its sub-agents inherit
        self.shared = owner.attributes()  # which every span in the chat has
        self._outer_without_row = outer
        self._forks = sink.forks
        self._top_level_chats = sink.top_level_chats
        self._lock = native.RLock()

        attributes = self._first_attributes(outer)
        name = self._apply_fields(fields, attributes)
        self.span: Span = Span(sink, name, attributes, parent, start_ns=start_ns)
        self.shared[attr.CHAT] = self.span.id
        self.owns_trace: bool = outer.owns_trace if outer else self.span.parent is None

    def _first_attributes(self, outer: "Chat | None") -> dict[str, Any]:
        """Return the attributes that the chat's span takes from its surroundings."""
        attributes = self.shared.copy()
        attributes[attr.OPERATION] = attr.INVOKE_AGENT
        if outer:
            attributes[attr.PARENT_CHAT] = outer.span.id
            for key in (attr.DATASET_ID, attr.SCENARIO_ID):
                if key in outer.shared:
                    attributes[key] = outer.shared[key]
            for key in _INHERITED_BY_FRAMEWORKS:
                if key in outer.span.recorded and not self.declared:
                    attributes[key] = outer.span.recorded[key]
        else:
            attributes |= propagation.carried_scenario(self.sink.redactor)
        attributes |= self.labels
        return attributes

    def _apply_fields(self, fields: Mapping[str, object], attributes: dict[str, Any]) -> str:
        """Put the program's fields into the texts and into `attributes`. Return the span's name."""
        if fields:
            chat_fields.set_texts(fields, self.texts.given)
            attributes |= chat_fields.to_attributes(fields, self.sink)
        for key, shared_key in _HANDED_DOWN.items():
            if key in attributes:
                self.shared[shared_key] = attributes[key]
        agent = attributes.get(attr.AGENT_NAME)
        if agent:
            return f"{attr.INVOKE_AGENT} {agent}"
        return attr.INVOKE_AGENT

    @property
    def seen(self) -> ChatContent:
        """The texts that its calls showed."""
        return self.texts.seen

    @property
    def budgets(self) -> tuple[Budget, ...]:
        return self.limits.budgets

    @property
    def tools(self) -> RequestedTools:
        """The tools that its model asked for. It is made on first use, as many chats have none."""
        if self._tools is not None:
            return self._tools
        # If two threads get here at once, `setdefault` gives both the same one.
        tools: RequestedTools = vars(self).setdefault("_tools", RequestedTools(self.sink.note_loss))
        return tools

    @property
    def bytes_held(self) -> int:
        """About how much memory it takes."""
        size = _BYTES_WITHOUT_TEXT + self.texts.seen.size + self.text_steps.characters
        if self._tools:
            size += self._tools.characters
        return size

    def shorten_texts(self, length: int) -> None:
        """Free memory by keeping only the start of its texts. The store has its calls whole."""
        self.texts.shorten(length)
        self.text_steps = TextStepTracker()

    def current_user(self) -> object:
        """Return the user of a call that starts now. A `session` block may name another one."""
        labels = inherited_labels(self, propagation.block_labels())
        return labels.get(attr.USER) or self.span.attribute(attr.USER)

    def has_lapsed(self, in_daemon: bool) -> bool:
        """Whether code that inherited this chat has stopped working for it.

        A task or a thread that outlives its chat may be finishing up, or it may be a worker that
        now serves other chats. A forked worker would never hear of the chat's end at all.
        """
        if self._forks != self.sink.forks:
            return True
        if not self.ended:
            return False
        has_another_begun = self._top_level_chats != self.sink.top_level_chats
        return in_daemon or has_another_begun

    # What happens in the chat

    def annotate(self, fields: Mapping[str, object], attributes: Mapping[str, object]) -> None:
        """Set fields, and attributes of the program's own. Sub-agents inherit the short ones."""
        with self._lock:
            self.span.annotate(attributes)
            self.span.name = self._apply_fields(fields, self.span.recorded)
            labels = {key: value for key, value in self.labels.items() if key not in attributes}
            if attr.USER in self.shared:
                labels[attr.USER] = self.shared[attr.USER]
            for key, value in attributes.items():
                if len(str(value)) <= MAX_INHERITED_CHARACTERS:
                    labels[key] = value
            self.labels = labels
            self.publish()

    def add_phase(self, name: str, ms: float) -> None:
        """Add to the total time of a phase, if chats have a column for it."""
        key = attr.PHASE_MS.get(name)
        if key:
            with self._lock:
                self.span.recorded[key] = self.span.recorded.get(key, 0) + ms

    def finish_step(self, span: Span) -> None:
        """End a step that is no reason for a row. It is stored if the chat ever gets one."""
        with self._lock:
            span.finish(store=self._revision > 0)
            if not self._revision:
                latest = self._steps_without_row[-_MAX_STEPS_WITHOUT_ROW:]
                self._steps_without_row = (*latest, span)

    def end_pause(self) -> None:
        """Record the wait for a person that is now over, and leave it out of the chat's time."""
        paused_at_ns = self.paused_at_ns
        self.paused_at_ns = None
        if paused_at_ns is None:
            return
        attributes = self.shared | {attr.WAIT: "waiting for a person"}
        wait = Span(self.sink, "wait", attributes, self.span.context, start_ns=paused_at_ns)
        self.finish_step(wait)
        waited_ms = ((wait.end_ns or 0) - wait.start_ns) // 1_000_000
        self.span.recorded[attr.WAITED_MS] = self.span.recorded.get(attr.WAITED_MS, 0) + waited_ms
        self.limits.leave_out_pause(waited_ms / 1000)

    def note_request(self, sent: RequestView, *, is_auxiliary: bool, is_step: bool) -> None:
        """Note what a call is about to send.

        `is_step` says that the last message is what a program sent back in the user's name, such
        as a tool's output or a plea to try again. That is not the user's message.
        """
        self._calls += 1
        if self.declared:
            self._warn_of_unreached_labels()
        if is_auxiliary and self.texts.has_main_call:
            return
        has_new_texts = self.texts.note_request(
            sent, is_auxiliary=is_auxiliary, may_have_new_message=self.declared and not is_step
        )
        if has_new_texts or not self._revision or self.span.has_unpublished_attributes:
            self._is_row_outdated = True

    def _warn_of_unreached_labels(self) -> None:
        """Warn if a `session` block inside the chat has labels that the chat lacks."""
        labels = propagation.block_labels()
        if not labels or labels is self.block_labels:
            return
        if not labels.items() <= self.labels.items():
            warn_once(
                "session(user=, attributes=) does not reach the chat around it; "
                "call annotate() in that chat"
            )

    def note_call_started(self) -> None:
        """Count the call on the chat's span, so that the store can tell if its row is lost."""
        with self._lock:
            self.span.calls_made = (self.span.calls_made or 0) + 1
        if self._is_row_outdated:
            self._is_row_outdated = False
            self.publish()

    def note_call_ended(
        self, usage: Usage | None, cost: float | None, ending: Ending, *, is_unpriced: bool
    ) -> None:
        """Add a call to the chat's totals, and keep the times of its first chunk and token."""
        with self._lock:
            if self.span.twin:  # the store derives its own totals
                self._add_to_totals(usage, cost, is_unpriced=is_unpriced)
            if ending.first_chunk_ns:
                self._keep_first_time(attr.CHAT_FIRST_CHUNK_MS, ending.first_chunk_ns)
            if ending.first_token_ns:
                self._keep_first_time(attr.CHAT_FIRST_TOKEN_MS, ending.first_token_ns)
            if self.ended:  # it returned a stream, which its caller has now read
                self.publish()

    def _add_to_totals(self, usage: Usage | None, cost: float | None, *, is_unpriced: bool) -> None:
        totals = self.span.recorded
        if usage:
            for name, count in token_counts(usage).items():
                key = attr.AGGREGATED_USAGE + name
                totals[key] = totals.get(key, 0) + count
        if cost is not None:
            total_cost = totals.get(attr.AGGREGATED_COST, 0) + cost
            totals[attr.AGGREGATED_COST] = round(total_cost, COST_DECIMALS)
        if is_unpriced:
            totals[attr.UNPRICED_CALLS] = totals.get(attr.UNPRICED_CALLS, 0) + 1

    def _keep_first_time(self, key: str, at_ns: int) -> None:
        self.span.recorded.setdefault(key, (at_ns - self.span.start_ns) / 1e6)

    def forget_unrequested_tools(self) -> None:
        """Forget the measured tools that no tool request names."""
        if self._tools:
            self._tools.take_unrequested()

    def note_tool_step(self, name: str, content: ToolContent, error: str | None) -> None:
        """Note a tool call that has ended, and watch it for loops."""
        self.has_run_tools = True
        if not self.limits.watches_loops:
            return
        result = content.result if content.has_result else error
        has_failed = error is not None
        # In a chat without model calls, each tool call is a turn of its own.
        turn = (self.span.id, self._calls or time.monotonic_ns())
        self.limits.note_step(loops.Step.of_tool(name, content.arguments, result, has_failed, turn))

    def note_text_step(self, reply: str, follow_up: str, *, is_rejection: bool) -> None:
        """Watch a step in which no tool ran for loops."""
        if self.limits.watches_loops:
            self.limits.note_step(loops.Step.of_reply(reply, follow_up, is_rejection, self._calls))

    def note_interjection(self, earlier: "Chat", message: str) -> None:
        """Note that this chat began with a message right after the earlier one's tool results."""
        self.interjections = earlier.interjections.after_message(message)
        self._interrupted_chat = earlier
        earlier._interrupted_chat = None

    def absorb(self, part: "Chat") -> None:
        """Count the work of a chat that was a step of this one. The store moves its rows here."""
        self.limits.take_over(part.limits)
        self._calls += part._calls
        self.span.calls_made = (self.span.calls_made or 0) + (part.span.calls_made or 0)
        key = f"{part.span.context.trace_id:032x}-{part.span.id}"
        self.span.recorded[attr.ABSORBED] = (*self.span.recorded.get(attr.ABSORBED, ()), key)

    def note_nudge(self) -> None:
        """Note a program's message after tool results, such as "Continue.".

        If this chat began with an interjection, that was no person's either. So the chat goes on
        with the budgets and the user's message of the one that it interrupted.
        """
        earlier = self._interrupted_chat
        self._interrupted_chat = None
        if earlier:
            self.limits.take_over(earlier.limits)
            self.seen.user = earlier.seen.user
            self._is_row_outdated = True

    def note_refusal(self, message: str) -> None:
        """Note that a limit has refused one of the chat's steps."""
        self._refusal = self._refusal or message
        self.ensure_row()
        if self not in self.sink.unfinished:  # an implicit one, which nobody else will end
            self.end("limited")

    # The chat's row, from its start to its end

    def open(self) -> None:
        """Mark the chat as running. This is for one that the program begins and ends itself."""
        self.sink.unfinished[self] = None
        if self.is_top_level:
            self.sink.top_level_chats += 1
        self._top_level_chats = self.sink.top_level_chats
        if self.declared:
            self.publish()
        else:
            self.span.before_event = self.ensure_row

    def ensure_row(self) -> None:
        """Publish the chat, unless the store already has it."""
        if not self._revision:
            self.publish()

    def publish(self) -> None:
        """Give the store the chat as it stands, after the chats that it is inside."""
        outer = self._outer_without_row
        if outer:
            self._outer_without_row = None
            outer.ensure_row()
        with self._lock:
            self._revision += 1
            content = self.texts.content(has_ended=self.span.end_ns is not None)
            self.span.publish(content, self._revision)
            for step in self._steps_without_row:
                step.publish()
            self._steps_without_row = ()

    def interrupt(self) -> None:
        self.span.fail("interrupted", "recording stopped while it ran")
        self.end("interrupted")

    def end(self, status: str, end_ns: int | None = None) -> None:
        """End the chat, unless it has ended. A limit or a given error overrides the `status`."""
        with self._lock:
            if self.ended:
                return
            self.ended = True
            if status == "ok" and self.span.given_error:
                status = "error"
            # It is limited even if the program caught the exception, or a sub-agent got it.
            refusal = self._refusal or self.limits.own_breach
            if refusal:
                status = "limited"
                self.span.fail(LimitExceeded.__name__, str(refusal))
            if status != "ok":
                self.texts.forced_output = None
            self.sink.unfinished.pop(self, None)
            self.go_on_in_traffic = None
            self.span.before_event = None  # so that the span does not keep the chat alive
            self.span.recorded[attr.STATUS] = status
            has_row = self._revision > 0
            if has_row:
                self._revision += 1
            content = self.texts.content(has_ended=True)
            self.span.finish(content, end_ns, self._revision, store=has_row)

    def reopen(self) -> None:
        """Go on, though the store has heard of the chat's end."""
        with self._lock:
            ended_at_ns = self.span.end_ns or time.time_ns()
            was_paused = self.paused_at_ns is not None
            self.end_pause()
            self.ended = False
            self.span.end_ns = None
            self.span.recover()
            self.span.recorded.pop(attr.STATUS, None)
            self.span.renew_twin(time.time_ns() if was_paused else ended_at_ns)
            if self._revision:
                self.publish()


def inherited_labels(chat: Chat | None, block_labels: Labels | None) -> Labels:
    """Return the user and the attributes that the running code passes on.

    They are its chat's, unless a `session` block inside that chat has set others.
    """
    if chat and (block_labels is None or block_labels is chat.block_labels):
        return chat.labels
    return block_labels or {}
