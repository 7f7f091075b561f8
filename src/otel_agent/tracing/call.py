"""A call: one attempt at a model, from finding its chat to recording how it ended."""

import functools
import time
from contextvars import ContextVar
from typing import Any

from msgspec import Struct
from msgspec.structs import replace
from opentelemetry import trace
from opentelemetry.trace import SpanContext, SpanKind

from otel_agent.base import attributes as attr
from otel_agent.base.guard import Refusal, guard, warn_once
from otel_agent.protocols import request_options, tool_choice
from otel_agent.protocols.types import REGIONAL, Request, Response
from otel_agent.rules.sent import RequestView
from otel_agent.rules.text_steps import TrackedReply
from otel_agent.spans import CallContent
from otel_agent.tracing import inferred_tools, placement, scope
from otel_agent.tracing.background import PendingCall
from otel_agent.tracing.budgets.reservations import Reservation
from otel_agent.tracing.call_budgets import CallBudgets
from otel_agent.tracing.chat import FailedCall
from otel_agent.tracing.endings import Ending, Outcome, is_unfinished, response_attributes
from otel_agent.tracing.implicit.chats import EndedCall
from otel_agent.tracing.implicit.retries import Sender
from otel_agent.tracing.span import Span
from otel_agent.tracing.state import Recorder

# The revisions of a call's row
_STARTED = 0
_IN_THE_BACKGROUND = 1
_ENDED = 2

# After these, the program has a reply that it may act on.
_DELIVERED: tuple[Outcome, ...] = ("completed", "closed")


class Proxied(Struct):
    """What the proxy knows of the call that it is about to make, and then that call."""

    labels: dict[str, str | None]
    credential: int = 0  # a hash of the client's own key, if that passes through
    new_chat: placement.NewChat = placement.NewChat()
    call: "Call | None" = None


proxied: ContextVar[Proxied | None] = ContextVar("otel_agent.proxied", default=None)


class Call:
    """Records one model call.

    It finds its chat when it is made. Its span begins in `try_start`, when its limits let it, and
    ends in `finish`.
    """

    span: Span

    def __init__(
        self,
        recorder: Recorder,
        request: Request,
        provider: str,
        *,
        server: tuple[str, int] | None = None,
        is_regional: bool = False,
        attempt: int = 1,
        parent: SpanContext | None = None,
        start_ns: int | None = None,
        has_metrics: bool = False,
    ) -> None:
        """`has_metrics` says that another library records this call's tokens and duration."""
        self.request = request
        self.provider = provider
        self.tracked_reply: TrackedReply | None = None
        self._recorder = recorder
        self._server = server
        self._is_regional = is_regional
        self._parent = parent
        self._has_metrics = has_metrics
        self._start_ns: int | None = start_ns or time.time_ns()
        self._sent = RequestView(request)

        sender = _current_sender(attempt, parent)
        new_chat = _new_chat_under(parent)
        self._placement = placement.place(recorder, self._sent, sender, new_chat, self._start_ns)
        self.chat = self._placement.chat
        self._attempt = attempt
        failed = self.chat.failed_call
        if failed and failed.body_hash == hash(request.body):  # a retry that no header counts
            self._attempt = max(attempt, failed.attempt + 1)
        self._budgets: CallBudgets | None = None
        if CallBudgets.are_needed(recorder, self.chat):
            self._budgets = CallBudgets(recorder, self.chat, request, provider)

    @property
    def reservation(self) -> Reservation | None:
        """The room that the call holds in its budgets, if they limit cost or tokens."""
        if self._budgets is None:
            return None
        return self._budgets.reservation

    # Starting

    def try_start(self, *, blocks_thread: bool) -> bool:
        """Start the call, or return False if it must wait for others.

        It raises LimitExceeded or CannotEnforce.
        """
        if self._budgets and not self._try_to_reserve(self._budgets, blocks_thread=blocks_thread):
            self._start_ns = None  # the wait is not the model's time
            return False
        self._begin_span()
        # It has a row from now on, so a run that hangs or is killed shows what it was waiting for.
        self.span.publish(CallContent(self.request, Response(), b""), _STARTED)
        return True

    def _try_to_reserve(self, budgets: CallBudgets, *, blocks_thread: bool) -> bool:
        try:
            with guard:
                return budgets.try_to_reserve(blocks_thread=blocks_thread)
        except Refusal:
            if self._placement.is_implicit:
                self._recorder.implicit.after_refusal(self.chat, self._sent)
            raise
        return True  # a fault of ours must not hold the call up

    def start_in_the_past(self) -> None:
        """Start a call that is over already, and so cannot be refused."""
        if self._budgets:
            self._budgets.count_finished_call()
        self._begin_span()

    def give_up_waiting(self) -> None:
        """Note that the program was interrupted before the call could start."""
        if self._placement.is_implicit:
            self.chat.ensure_row()
            self._recorder.implicit.end(self.chat, time.time_ns(), "interrupted")

    def _begin_span(self) -> None:
        chat = self.chat
        name = self.request.protocol.operation
        if self.request.model:
            name = f"{name} {self.request.model}"
        parent = chat.span.context
        if not self._placement.is_implicit:
            parent = scope.parent_in(chat, self._parent)
        attributes = self._request_attributes()
        self.span = Span(chat.sink, name, attributes, parent, SpanKind.CLIENT, self._start_ns)
        if self.span.twin:  # the store needs no options, as it has the whole request body
            self.span.recorded |= request_options.attributes(self.request.body)
        if self._budgets:
            self.span.recorded |= self._budgets.attributes
        in_proxy = proxied.get()
        if in_proxy:
            self._mark_as_proxied(in_proxy)
        chat.note_call_started()

    def _request_attributes(self) -> dict[str, Any]:
        """Return the attributes that the call has from its start."""
        request = self.request
        attributes = self.chat.shared.copy()
        attributes[attr.OPERATION] = request.protocol.operation
        attributes[attr.PROVIDER] = self.provider
        attributes[attr.ATTEMPT] = self._attempt
        user = self.chat.current_user()
        if user:
            attributes[attr.USER] = user
        if request.model:
            attributes[attr.REQUEST_MODEL] = request.model
        if request.stream:
            attributes[attr.REQUEST_STREAM] = True
        if self._server:
            attributes[attr.SERVER_ADDRESS], attributes[attr.SERVER_PORT] = self._server
        if request.conversation:
            attributes.setdefault(attr.CONVERSATION, request.conversation)
        return attributes

    def _mark_as_proxied(self, in_proxy: Proxied) -> None:
        """Hand the call to the proxy, and mark it and its chat as recorded there."""
        in_proxy.call = self
        chat = self.chat
        chat.shared[attr.IN_PROXY] = True
        chat.span.recorded[attr.IN_PROXY] = True
        span = self.span
        span.recorded[attr.IN_PROXY] = True
        span.recorded[attr.PROXY_CALL] = f"{span.context.trace_id:032x}-{chat.span.id}-{span.id}"
        span.recorded[attr.INPUT_MODEL] = self.request.model or ""
        span.recorded |= {key: value for key, value in in_proxy.labels.items() if value}

    # Ending

    def finish(self, content: CallContent, ending: Ending) -> None:
        """End the call after its HTTP exchange, unless the provider goes on in the background."""
        response = content.response
        if attr.PROXY_CALL in self.span.recorded:
            ending.proxy_call = None  # one proxy is behind another, and this one keeps its own id
        if response.is_background and response.id and is_unfinished(response):
            self._wait_for_answer(response.id, content, ending)
        else:
            self._end(content, ending)

    def _wait_for_answer(self, response_id: str, content: CallContent, ending: Ending) -> None:
        """Store a background call as it stands, and keep it until its answer is fetched."""
        response = content.response
        # A gateway may report zero tokens meanwhile.
        response.usage = None
        response.charges = []
        self.span.recorded |= response_attributes(response, ending)
        self.span.end_ns = ending.end_ns
        self.span.publish(content, _IN_THE_BACKGROUND)
        if self.reservation:
            self.reservation.unread_since = time.monotonic()
        # A call that never gets its answer keeps the row that it has now.
        give_up = functools.partial(self._end, content, replace(ending), _IN_THE_BACKGROUND)
        self._recorder.background.add(response_id, PendingCall(self._end_with_answer, give_up))

    def _end_with_answer(self, fetched: CallContent, ending: Ending) -> None:
        self._end(replace(fetched, request=self.request), ending)

    def _end(self, content: CallContent, ending: Ending, revision: int = _ENDED) -> None:
        """Record how the call ended, and pass that on to its limits, its chat and the metrics."""
        span = self.span
        response = content.response
        end_ns = ending.end_ns or time.time_ns()
        is_rejected = ending.rejected and response.usage is None

        cost = self._price(response, ending)
        span.recorded |= response_attributes(response, ending)
        if is_rejected:
            span.recorded[attr.REJECTED] = True
        if self._budgets:
            self._settle(self._budgets, response, cost, ending, is_rejected=is_rejected)
        if ending.first_chunk_ns:
            span.recorded[attr.FIRST_CHUNK] = self._seconds_until(ending.first_chunk_ns)
        if ending.first_token_ns:
            span.recorded[attr.FIRST_TOKEN] = self._seconds_until(ending.first_token_ns)
        if ending.outcome == "error":
            self._mark_as_failed(response, ending)
        elif cost is None and ending.outcome == "completed":
            self._warn_if_unpriced(response)
        span.finish(content, end_ns, revision)

        self._add_to_chat(response, cost, ending, is_rejected=is_rejected)
        self._prepare_for_next_call(response, ending, end_ns)
        metrics = self._recorder.metrics
        if not ending.replayed and not metrics.are_off:
            seconds = max(0.0, self._seconds_until(end_ns))
            metrics.record(span.recorded, seconds, cost_only=self._has_metrics)

    def _seconds_until(self, at_ns: int) -> float:
        return (at_ns - self.span.start_ns) / 1e9

    def _price(self, response: Response, ending: Ending) -> float | None:
        """Put the call's cost on its span, and return it. A call that no model saw is free."""
        span = self.span
        if ending.replayed:
            span.recorded |= {attr.REPLAYED: True, attr.COST: 0.0, attr.CACHE_SAVED: 0.0}
            if ending.replayed.cost_usd is not None:
                span.recorded[attr.REPLAYED_COST] = ending.replayed.cost_usd
            return 0.0
        if ending.is_gateway_cache_hit:
            span.recorded |= {attr.GATEWAY_CACHE_HIT: True, attr.COST: 0.0, attr.CACHE_SAVED: 0.0}
            return 0.0
        if self._is_regional:
            response.price_context += (REGIONAL,)
        prices = self._recorder.prices
        quote = prices.quote(self.provider, self.request.model, response, span.start_ns)
        span.recorded |= quote.attributes
        return quote.cost

    def _settle(
        self,
        budgets: CallBudgets,
        response: Response,
        cost: float | None,
        ending: Ending,
        *,
        is_rejected: bool,
    ) -> None:
        """Count the call against its limits. A replayed one counts what it cost when recorded."""
        if ending.replayed:
            cost = ending.replayed.cost_usd
        billed = None if is_rejected else response
        counted = budgets.settle(billed, cost, is_replayed=ending.replayed is not None)
        # For want of a real cost, other processes count the same estimate against the [[budgets]].
        attributes = self.span.recorded
        attributes.pop(attr.BUDGET_ESTIMATE, None)
        if attr.RECORDER in attributes and attr.COST not in attributes and counted is not None:
            attributes[attr.BUDGET_ESTIMATE] = counted

    def _mark_as_failed(self, response: Response, ending: Ending) -> None:
        """Fail the span with the HTTP status, the exception or the provider's error."""
        status = ending.http_status or 0
        if status >= 400:
            self.span.fail(str(status), response.error)
        elif ending.exception is not None:
            self.span.fail_with(ending.exception)
        else:
            self.span.fail("provider_error", response.error)

    def _warn_if_unpriced(self, response: Response) -> None:
        """Warn if the cost is unknown though the usage is whole, since a price is then missing."""
        if not response.charges or response.charges[0].usage.output is None:
            return
        model = response.model or self.request.model or "an unnamed model"
        warn_once(
            f"no price for {model!r} at {self.provider}, so its cost is unknown; "
            "see [prices] in the docs"
        )

    def _add_to_chat(
        self, response: Response, cost: float | None, ending: Ending, *, is_rejected: bool
    ) -> None:
        """Give the chat the provider's tools, the answer and the totals."""
        chat = self.chat
        for tool in response.provider_tools:
            inferred_tools.record_provider_tool(chat, tool, self.provider, self.span)
        answer = response.text or response.refusal
        forced_output = None
        if ending.outcome == "completed":
            forced_output = tool_choice.forced_output(self.request, response)
        chat.texts.note_answer(answer, forced_output, is_auxiliary=self._placement.is_auxiliary)
        is_unpriced = cost is None and not is_rejected
        chat.note_call_ended(response.usage, cost, ending, is_unpriced=is_unpriced)

    def _prepare_for_next_call(self, response: Response, ending: Ending, end_ns: int) -> None:
        """Have the chat expect what may follow: a retry, tool results, or a step in text."""
        chat = self.chat
        has_failed = ending.outcome == "error"
        if has_failed or ending.may_be_retried:
            chat.failed_call = FailedCall(hash(self.request.body), self._attempt)
        else:
            chat.failed_call = None
        if response.tool_requests and not has_failed:
            chat.tools.add(response.tool_requests, end_ns)
        has_reply = bool(response.text or response.tool_requests)
        if has_reply and ending.outcome in _DELIVERED:
            self.tracked_reply = chat.text_steps.keep(self._sent, response, end_ns)
            if not response.tool_requests:
                chat.forget_unrequested_tools()  # they ran before this reply, so not for it
        implicit = self._recorder.implicit
        ended = EndedCall(self.span, self._sent, response, ending, self.tracked_reply)
        if self._placement.is_implicit:
            implicit.after_call(chat, ended)
        elif chat.is_chain and not self._placement.is_auxiliary:
            chat.go_on_in_traffic = functools.partial(implicit.adopt, chat, ended)


def _new_chat_under(parent: SpanContext | None) -> placement.NewChat:
    in_proxy = proxied.get()
    if in_proxy:
        return in_proxy.new_chat._replace(parent=parent)
    return placement.NewChat(parent)


def _current_sender(attempt: int, parent: SpanContext | None) -> Sender:
    """Return what shows who is making a call now."""
    if parent is None:
        parent = trace.get_current_span().get_span_context()
    in_proxy = proxied.get()
    credential = in_proxy.credential if in_proxy else 0
    return Sender(scope.worker_token(), parent.trace_id, attempt, credential)
