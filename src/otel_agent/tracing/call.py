"""A call: one attempt at a model."""

import re
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace
from opentelemetry.trace import SpanContext, SpanKind

from otel_agent.base import attributes as attr
from otel_agent.base.guard import warn_once
from otel_agent.protocols import lenient_json, request_options
from otel_agent.protocols.openai_responses import UNFINISHED
from otel_agent.protocols.types import Charge, Message, Request, Response, Usage
from otel_agent.rules import frames, steps
from otel_agent.rules.limits import LimitExceeded
from otel_agent.rules.replay import RecordedAnswer
from otel_agent.rules.sent import Sent
from otel_agent.spans import CallContent
from otel_agent.tracing import admission, budgets, scope
from otel_agent.tracing.chat import Chat, usage_counts
from otel_agent.tracing.implicit_chats import retry_key
from otel_agent.tracing.span import Span
from otel_agent.tracing.state import Recorder
from otel_agent.tracing.tool import record_inferred, record_provider_tool, record_step

Outcome = Literal["completed", "error", "closed", "cancelled", "abandoned"]


_WORTH_RETRYING = (408, 409, 429)
_CHARACTERS_A_TOKEN = 4
_ENCODED_FILE = re.compile(rb'[",][A-Za-z0-9+/=_-]{1000,}')  # which is not billed by its characters
_ATTACHMENT = re.compile(
    rb'"(?:image_url|images?|file|file_id|file_data|fileData|inline_data|inlineData|source)": ?[\[{"]'
)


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
    call: "Call | None" = None


proxied: ContextVar[Proxied | None] = ContextVar("otel_agent.proxied", default=None)


def response_attributes(response: Response, ending: Ending) -> dict[str, Any]:
    tools, choices = response.function_requests, (response, *response.other_choices)
    attributes: dict[str, Any] = {
        attr.OUTCOME: ending.outcome,
        attr.HTTP_STATUS: ending.http_status,
        attr.RESPONSE_ID: response.id,
        attr.RESPONSE_MODEL: response.model,
        attr.FINISH_REASONS: response.finish_reason and tuple([one.finish_reason or "error" for one in choices]),
        attr.TOOL_REQUESTS: lenient_json.encode(tools) if tools else None,
        attr.PROXY_CALL: ending.proxy_call,
    }
    for name, count in usage_counts(response.usage).items() if response.usage else ():
        attributes[attr.USAGE + name] = count
    return {key: value for key, value in attributes.items() if value is not None}


def _is_from_the_user(request: Request, last: Message) -> bool:
    """Few protocols let a tool's result hold an image or a file, so programs send it in the user's name."""
    is_plain = last.role == "user" and bool(last.text) and not frames.is_unmistakable(last.text)
    return is_plain and not _ATTACHMENT.search(bytes(request.messages[-1]))


def _estimate(request: Request, response: Response) -> Usage:
    said = len(response.text) + len(response.reasoning) + sum(len(one.arguments) for one in response.tool_requests)
    known = response.usage or Usage(len(_ENCODED_FILE.sub(b"", request.body)) // _CHARACTERS_A_TOKEN, None)
    return replace(known, output=said // _CHARACTERS_A_TOKEN)


class Call:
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
        is_over: bool = False,
    ) -> None:
        """`has_metrics` says that another library records this call's tokens and duration.

        Raises LimitExceeded, unless the call `is_over` already.
        """
        self.request, self.provider, self._has_metrics = request, provider, has_metrics
        start_ns = start_ns or time.time_ns()
        here, self.sent = scope.current(), Sent(request)
        self.reply: steps.Reply | None = None
        session, operation, tail = recorder.session_in(here), request.protocol.operation, self.sent.tail
        chat = here.chat or (recorder.implicit.in_a_tool(session) if operation == "embeddings" else None)
        self._implicit = chat is None
        self._aside = not self._implicit and (here.tool is not None or operation == "embeddings")
        chat, is_step = self._take_results(recorder, session, chat, start_ns)
        if chat is None:
            chat = Chat(recorder, {}, parent, start_ns, declared=False)
            recorder.implicit.add(chat)
        chat.note_request(request, tail, self._aside, is_step)
        self._budgets = admission.budgets_here(recorder, chat)
        if is_over:
            budgets.spend(self._budgets, budgets.CALL, 1)
        elif self._budgets:
            try:
                admission.admit(recorder, chat, budgets.CALL)
            except LimitExceeded:
                if self._implicit:
                    recorder.implicit.after_refusal(chat, request, tail)
                raise
        if chat.failed_request and chat.failed_request[0] == hash(request.body):
            attempt = max(attempt, chat.failed_request[1] + 1)
        self._chat, self._attempt = chat, attempt

        attributes = chat.shared | {attr.OPERATION: operation, attr.PROVIDER: provider, attr.ATTEMPT: attempt}
        if request.model:
            attributes[attr.REQUEST_MODEL] = request.model
        if request.stream:
            attributes[attr.REQUEST_STREAM] = True
        if server:
            attributes[attr.SERVER_ADDRESS], attributes[attr.SERVER_PORT] = server
        if request.conversation:
            attributes.setdefault(attr.CONVERSATION, request.conversation)
        name = f"{operation} {request.model}" if request.model else operation
        parent = chat.span.context if self._implicit else scope.parent_in(chat, parent)
        self.span = Span(recorder, name, attributes, parent, SpanKind.CLIENT, start_ns)
        if self.span.twin:  # the store has the whole request
            attributes |= request_options.attributes(request.body)
        if in_proxy := proxied.get():
            self._label(in_proxy)

    def _label(self, in_proxy: Proxied) -> None:
        in_proxy.call, span, chat = self, self.span, self._chat
        chat.shared[attr.IN_PROXY] = chat.span.recorded[attr.IN_PROXY] = span.recorded[attr.IN_PROXY] = True
        span.recorded[attr.PROXY_CALL] = f"{span.context.trace_id:032x}-{chat.span.id}-{span.id}"
        span.recorded[attr.INPUT_MODEL] = self.request.model or ""
        span.recorded |= {key: value for key, value in in_proxy.labels.items() if value}

    def _take_results(
        self, recorder: Recorder, session: str, chat: Chat | None, now_ns: int
    ) -> tuple[Chat | None, bool]:
        """Record the tools whose results the request brings. Return its chat, and whether they came as text."""
        request, sent, tail = self.request, self.sent, self.sent.tail
        if request.protocol.operation == "embeddings":
            return chat or recorder.implicit.resume(session, request, tail), False
        if (chat := chat or recorder.implicit.resume(session, request, tail)) is None:
            if found := recorder.implicit.resume_by_text(session, sent):
                record_step(*found, now_ns)
            return (found[0], True) if found else (None, False)
        answered = chat.tools.answer(sent.results)
        if (sent.results or not tail) and (missing := chat.tools.missing_ids()):
            earlier = request.results_before(tail, 3 * len(missing))
            answered[:0] = chat.tools.answer([result for result in earlier if result.id in missing])
        for requested, result in answered:
            record_inferred(chat, requested, result, now_ns)
        match = chat.text_steps.match(sent)
        if match and (reading := chat.text_steps.read(match, sent, is_declared=True)):
            record_step(chat, match, reading, now_ns)
            return chat, bool(reading.action or reading.is_rejection or not reading.result)
        # The user has cut in, and the results only close the books on the request before.
        if self._implicit and sent.results and _is_from_the_user(request, tail[-1]):
            recorder.implicit.end(chat, now_ns)
            return None, False
        return chat, False

    def leave(self, finish: Callable[[], None], response_bytes: int) -> bool:
        """Have it finished later, if no limit, tool, decorator or exporter of the program's is waiting for it."""
        recorder, request = self.span.recorder, self.request
        if not self._implicit or request.tools or self._budgets or self.span.twin or recorder.settle:
            return False
        size = len(request.body) + response_bytes
        return recorder.metrics.are_off and recorder.backlog.add(retry_key(request), finish, size)

    def _spend(self, response: Response, cost: float | None) -> None:
        """A limit cannot wait for usage that never comes. The estimate counts against it, and is never stored."""
        is_known = response.usage is not None and response.usage.output is not None
        usage = response.usage if is_known and response.usage else _estimate(self.request, response)
        budgets.spend(self._budgets, "max_tokens", usage.input + (usage.output or 0), estimated=not is_known)
        if is_estimate := cost is None and not is_known:
            guess = Response(model=response.model, charges=[Charge(usage)])
            cost = self.span.recorder.prices.quote(self.provider, self.request.model, guess, self.span.start_ns).cost
        budgets.spend(self._budgets, "max_cost_usd", cost, estimated=is_estimate)

    def finish(self, content: CallContent, ending: Ending) -> None:
        """The exchange is over. So is the call, unless the provider goes on with it in the background."""
        span, response = self.span, content.response
        if attr.PROXY_CALL in span.recorded:
            ending.proxy_call = None  # one proxy behind another
        if not (response.is_background and response.id and response.finish_reason in (None, *UNFINISHED)):
            return self.end(content, ending)
        response.usage, response.charges = None, []  # a gateway may say zero meanwhile
        span.recorded |= response_attributes(response, ending)
        span.end_ns = ending.end_ns
        span.publish(content)
        return span.recorder.background.add(response.id, self, content, replace(ending))

    def end(self, content: CallContent, ending: Ending, revision: int = 0) -> None:
        span, chat, response = self.span, self._chat, content.response
        recorder, attributes = span.recorder, span.recorded
        end_ns = ending.end_ns or time.time_ns()
        if ending.replayed:
            cost: float | None = 0.0
            spent = ending.replayed.cost_usd
            attributes |= {attr.REPLAYED: True, attr.COST: 0.0, attr.CACHE_SAVED: 0.0}
            attributes |= {} if spent is None else {attr.REPLAYED_COST: spent}
        else:
            quote = recorder.prices.quote(self.provider, self.request.model, response, span.start_ns)
            attributes |= quote.attributes
            cost = spent = quote.cost
        counts = usage_counts(response.usage) if response.usage else {}
        attributes |= response_attributes(response, ending)
        if rejected := ending.rejected and not counts:
            attributes[attr.REJECTED] = True
        if self._budgets and not rejected:
            self._spend(response, spent)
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
        elif cost is None and response.charges and ending.outcome == "completed" and attr.OUTPUT_TOKENS in counts:
            model = response.model or self.request.model or "an unnamed model"
            warn_once(f"no price for {model!r} at {self.provider}, so its cost is unknown; see [prices] in the docs")
        span.finish(content, end_ns, revision)

        for tool in response.provider_tools:
            record_provider_tool(chat, tool, self.provider, span)
        chat.note_answer(response.text or response.refusal, self._aside)
        chat.note_response(counts, cost, cost is None and not rejected, firsts)
        again = 300 <= status < 400 or (failed and (status in _WORTH_RETRYING or not 400 <= status < 500))
        chat.failed_request = (hash(self.request.body), self._attempt) if failed or again else None
        if response.tool_requests and not failed:
            chat.tools.add(response.tool_requests, end_ns)
        if (response.text or response.tool_requests) and ending.outcome in ("completed", "closed"):
            self.reply = chat.text_steps.keep(self.sent, response, end_ns)
            if not response.tool_requests:
                chat.tools.take_unasked()  # they ran before this reply, so not for it
        if self._implicit:
            recorder.implicit.after_call(chat, self, response, ending.outcome, again)
        if not (ending.replayed or recorder.metrics.are_off):
            recorder.metrics.record(attributes, max(0, end_ns - span.start_ns) / 1e9, cost_only=self._has_metrics)
