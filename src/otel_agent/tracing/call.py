"""A call: one attempt at a model."""

import time
from contextvars import ContextVar
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace
from opentelemetry import trace
from opentelemetry.trace import SpanContext, SpanKind

from otel_agent.base import attributes as attr
from otel_agent.base.guard import Refusal, guard, warn_once
from otel_agent.protocols import lenient_json, request_options
from otel_agent.protocols.openai_responses import UNFINISHED
from otel_agent.protocols.types import Request, Response
from otel_agent.rules.replay import RecordedAnswer
from otel_agent.rules.sent import Sent
from otel_agent.rules.text_steps import TrackedReply
from otel_agent.spans import CallContent
from otel_agent.tracing import admission, placement, retries, scope
from otel_agent.tracing.budgets.budget import Reservation
from otel_agent.tracing.call_budgets import CallBudgets
from otel_agent.tracing.chat import Chat, usage_counts
from otel_agent.tracing.span import Span
from otel_agent.tracing.state import Recorder
from otel_agent.tracing.tool import record_provider_tool

Outcome = Literal["completed", "error", "closed", "cancelled", "abandoned"]

_RETRIED_CLIENT_ERRORS = (408, 409, 429)
# The revisions of a call's row
_STARTED, _IN_THE_BACKGROUND, _ENDED = range(3)


class Ending(Struct):
    """How a call went, apart from what the model said."""

    outcome: Outcome = "completed"
    http_status: int | None = None
    exception: BaseException | None = None
    rejected: bool = False  # the model never ran, so nothing was billed
    first_chunk_ns: int | None = None
    first_token_ns: int | None = None
    end_ns: int | None = None
    replayed: RecordedAnswer | None = None
    proxy_call: str | None = None  # if it went through our proxy, which has recorded it too


class Proxied(Struct):
    """What the proxy knows of the call that it is about to make, and then that call."""

    labels: dict[str, str | None]
    credential: int = 0  # a hash of the client's own key, if that passes through
    call: "Call | None" = None


proxied: ContextVar[Proxied | None] = ContextVar("otel_agent.proxied", default=None)


def response_attributes(response: Response, ending: Ending) -> dict[str, Any]:
    tools, choices = response.function_requests, (response, *response.other_choices)
    attributes: dict[str, Any] = {
        attr.OUTCOME: ending.outcome,
        attr.HTTP_STATUS: ending.http_status,
        attr.RESPONSE_ID: response.id,
        attr.RESPONSE_MODEL: response.model,
        attr.FINISH_REASONS: response.finish_reason
        and tuple([one.finish_reason or "error" for one in choices]),
        attr.TOOL_REQUESTS: lenient_json.encode(tools) if tools else None,
        attr.PROXY_CALL: ending.proxy_call,
    }
    for name, count in usage_counts(response.usage).items() if response.usage else ():
        attributes[attr.USAGE + name] = count
    return {key: value for key, value in attributes.items() if value is not None}


def _will_be_retried(status: int, *, failed: bool) -> bool:
    """Whether an SDK sends the request again after this response."""
    if 300 <= status < 400:  # it follows the redirect
        return True
    if not failed:
        return False
    is_client_error = 400 <= status < 500
    return status in _RETRIED_CLIENT_ERRORS or not is_client_error


class Call:
    """Finds its chat when it is made. Its span begins when its limits let it start."""

    span: Span

    def __init__(
        self,
        recorder: Recorder,
        request: Request,
        provider: str,
        *,
        server: tuple[str, int] | None = None,
        attempt: int = 1,
        parent: SpanContext | None = None,
        start_ns: int | None = None,
        has_metrics: bool = False,
    ) -> None:
        """`has_metrics` says that another library records this call's tokens and duration."""
        self.request, self.provider = request, provider
        self.sent = Sent(request)
        self.tracked_reply: TrackedReply | None = None
        self._server, self._parent, self._has_metrics = server, parent, has_metrics
        self._start_ns: int | None = start_ns or time.time_ns()

        around = trace.get_current_span().get_span_context() if parent is None else parent
        in_proxy = proxied.get()
        sender = retries.Sender(
            scope.worker_token(), around.trace_id, attempt, in_proxy.credential if in_proxy else 0
        )
        chat, self._implicit, self._aside = placement.place(
            recorder, self.sent, sender, parent, self._start_ns
        )
        if chat.failed_request and chat.failed_request[0] == hash(request.body):
            attempt = max(attempt, chat.failed_request[1] + 1)
        self._chat, self._attempt = chat, attempt
        is_limited = recorder.ledger.periods or admission.budgets_here(recorder, chat)
        self._budgets = CallBudgets(chat, request, provider) if is_limited else None

    @property
    def reservation(self) -> Reservation | None:
        return self._budgets.reservation if self._budgets else None

    def try_start(self, *, blocks_thread: bool) -> bool:
        """Start the call, or return False if it must wait for others. Raises LimitExceeded or CannotEnforce."""
        try:
            with guard:
                if self._budgets and not self._budgets.try_to_reserve(blocks_thread=blocks_thread):
                    self._start_ns = None  # the wait is not the model's time
                    return False
        except Refusal:
            if self._implicit:
                self._chat.recorder.implicit.after_refusal(self._chat, self.sent)
            raise
        self._begin_span()
        # It has a row from now on, so that a run that hangs or is killed shows what it was waiting for.
        self.span.publish(CallContent(self.request, Response(), b""), _STARTED)
        return True

    def start_in_the_past(self) -> None:
        """Start a call that is over already, and so cannot be refused."""
        if self._budgets:
            self._budgets.count_finished_call()
        self._begin_span()

    def give_up_waiting(self) -> None:
        """The program was interrupted before the call could start."""
        if self._implicit:
            self._chat.show()
            self._chat.recorder.implicit.end(self._chat, time.time_ns(), "interrupted")

    def _begin_span(self) -> None:
        chat, request, operation = self._chat, self.request, self.request.protocol.operation
        attributes = chat.shared | {attr.OPERATION: operation, attr.PROVIDER: self.provider}
        attributes[attr.ATTEMPT] = self._attempt
        if user := chat.user_here():
            attributes[attr.USER] = user
        if request.model:
            attributes[attr.REQUEST_MODEL] = request.model
        if request.stream:
            attributes[attr.REQUEST_STREAM] = True
        if self._server:
            attributes[attr.SERVER_ADDRESS], attributes[attr.SERVER_PORT] = self._server
        if request.conversation:
            attributes.setdefault(attr.CONVERSATION, request.conversation)
        name = f"{operation} {request.model}" if request.model else operation
        parent = chat.span.context if self._implicit else scope.parent_in(chat, self._parent)
        self.span = Span(chat.recorder, name, attributes, parent, SpanKind.CLIENT, self._start_ns)
        if self.span.twin:  # the store has the whole request
            attributes |= request_options.attributes(request.body)
        if self._budgets:
            attributes |= self._budgets.attributes
        if in_proxy := proxied.get():
            self._label(in_proxy)
        chat.note_call_started()

    @property
    def chat(self) -> Chat:
        return self._chat

    def _label(self, in_proxy: Proxied) -> None:
        in_proxy.call, span, chat = self, self.span, self._chat
        chat.shared[attr.IN_PROXY] = chat.span.recorded[attr.IN_PROXY] = span.recorded[
            attr.IN_PROXY
        ] = True
        span.recorded[attr.PROXY_CALL] = f"{span.context.trace_id:032x}-{chat.span.id}-{span.id}"
        span.recorded[attr.INPUT_MODEL] = self.request.model or ""
        span.recorded |= {key: value for key, value in in_proxy.labels.items() if value}

    def _settle(self, response: Response | None, cost: float | None, ending: Ending) -> None:
        """Count the call against its limits. They cannot wait for usage that never comes, so they take an estimate."""
        if self._budgets is None:
            return
        counted = self._budgets.settle(response, cost, is_replayed=ending.replayed is not None)
        attributes = self.span.recorded
        attributes.pop(attr.BUDGET_ESTIMATE, None)
        if attr.RECORDER in attributes and attr.COST not in attributes and counted is not None:
            attributes[attr.BUDGET_ESTIMATE] = counted

    def finish(self, content: CallContent, ending: Ending) -> None:
        """The exchange is over. So is the call, unless the provider goes on with it in the background."""
        span, response = self.span, content.response
        if attr.PROXY_CALL in span.recorded:
            ending.proxy_call = None  # one proxy behind another
        if not (
            response.is_background and response.id and response.finish_reason in (None, *UNFINISHED)
        ):
            return self.end(content, ending)
        response.usage, response.charges = None, []  # a gateway may say zero meanwhile
        span.recorded |= response_attributes(response, ending)
        span.end_ns = ending.end_ns
        span.publish(content, _IN_THE_BACKGROUND)
        if self.reservation:
            self.reservation.unread_since = time.monotonic()
        return span.recorder.background.add(response.id, self, content, replace(ending))

    def end(self, content: CallContent, ending: Ending, *, has_answer: bool = True) -> None:
        """Record how the call ended. Without its answer, a background call keeps the row that it has."""
        span, chat, response = self.span, self._chat, content.response
        recorder, attributes = span.recorder, span.recorded
        end_ns = ending.end_ns or time.time_ns()
        if ending.replayed:
            cost: float | None = 0.0
            spent = ending.replayed.cost_usd
            attributes |= {attr.REPLAYED: True, attr.COST: 0.0, attr.CACHE_SAVED: 0.0}
            attributes |= {} if spent is None else {attr.REPLAYED_COST: spent}
        else:
            quote = recorder.prices.quote(
                self.provider, self.request.model, response, span.start_ns
            )
            attributes |= quote.attributes
            cost = spent = quote.cost
        counts = usage_counts(response.usage) if response.usage else {}
        attributes |= response_attributes(response, ending)
        if rejected := ending.rejected and not counts:
            attributes[attr.REJECTED] = True
        self._settle(None if rejected else response, spent, ending)
        firsts = {}
        for key, chat_key, at_ns in (
            (attr.FIRST_CHUNK, attr.CHAT_FIRST_CHUNK_MS, ending.first_chunk_ns),
            (attr.FIRST_TOKEN, attr.CHAT_FIRST_TOKEN_MS, ending.first_token_ns),
        ):
            if at_ns:
                attributes[key], firsts[chat_key] = (at_ns - span.start_ns) / 1e9, at_ns
        failed, status = ending.outcome == "error", ending.http_status or 0
        if failed and ending.exception is not None and status < 400:
            span.fail_with(ending.exception)
        elif failed:
            span.fail(str(status) if status >= 400 else "provider_error", response.error)
        elif (
            cost is None
            and response.charges
            and ending.outcome == "completed"
            and attr.OUTPUT_TOKENS in counts
        ):
            model = response.model or self.request.model or "an unnamed model"
            warn_once(
                f"no price for {model!r} at {self.provider}, so its cost is unknown; see [prices] in the docs"
            )
        span.finish(content, end_ns, _ENDED if has_answer else _IN_THE_BACKGROUND)

        for tool in response.provider_tools:
            record_provider_tool(chat, tool, self.provider, span)
        chat.note_answer(response.text or response.refusal, self._aside)
        chat.note_response(counts, cost, cost is None and not rejected, firsts)
        again = _will_be_retried(status, failed=failed)
        chat.failed_request = (hash(self.request.body), self._attempt) if failed or again else None
        if response.tool_requests and not failed:
            chat.tools.add(response.tool_requests, end_ns)
        if (response.text or response.tool_requests) and ending.outcome in ("completed", "closed"):
            self.tracked_reply = chat.text_steps.keep(self.sent, response, end_ns)
            if not response.tool_requests:
                chat.tools.take_unasked()  # they ran before this reply, so not for it
        if self._implicit:
            recorder.implicit.after_call(chat, self, response, ending.outcome, again)
        if not (ending.replayed or recorder.metrics.are_off):
            recorder.metrics.record(
                attributes, max(0, end_ns - span.start_ns) / 1e9, cost_only=self._has_metrics
            )
