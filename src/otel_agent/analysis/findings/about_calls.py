"""Findings about calls as such."""

import re
from collections import Counter
from collections.abc import Iterator

from otel_agent.analysis.findings.finding import MAX_EXAMPLES, Finding, about, agent_of, cost_of
from otel_agent.analysis.session import figures
from otel_agent.analysis.session.figures import grouped
from otel_agent.analysis.session.tree import Session
from otel_agent.analysis.words import count, excerpt, number, times
from otel_agent.store.read.records import CallRecord

_MIN_RETRIES, _LONG_RETRY_MS = 2, 5000
_CUT = (
    "length",
    "max_tokens",
    "max_output_tokens",
    "model_length",
    "model_context_window_exceeded",
)
_ROUTER = re.compile(r"\b(auto|router|default|preset|free)$|^@|^arn:|^[a-z0-9]{12}$")
_NOT_THE_MODEL = re.compile(
    r"^ft:|^(?:.*/)|^(?:[a-z-]{2,6}\.)?(?:anthropic|amazon|meta|mistral|cohere|openai|deepseek|qwen)\."  # who sells it
    r"|[-@](?:\d{4}-\d\d-\d\d|\d{8}|\d{6}|\d\d-\d{4}|\d\d-\d\d|\d{4}|00\d)(?=$|[-:])"  # when it was made
    r"|-turbo(?=-preview)|-(?:latest|preview|exp|beta)\b|-v\d(?::\d)?$|:(?!\d+(?:\.\d+)?b).*$"
)


def model_mismatches(session: Session) -> Iterator[Finding]:
    for (provider, asked, served), calls in grouped(
        session.calls, lambda c: (c.provider, c.request_model, c.response_model)
    ).items():
        # At Azure the request names a deployment, which can be called anything.
        if (
            asked
            and served
            and not (provider or "").startswith("azure")
            and not is_same_model(asked, served)
        ):
            what = f"{asked} was asked for, but {served} answered {times(len(calls))}"
            evidence = [f"at {provider}, first in {_named(session, calls[0])}"]
            finding = about(
                session, calls, what, evidence, "calls", f"{served} answers in place of {asked}"
            )
            finding.cost_usd = cost_of(calls)
            yield finding


def is_same_model(asked: str, served: str) -> bool:
    """A dated snapshot, an alias and a router's choice are all what was asked for."""
    one, other = (
        re.findall(r"[a-z]+|\d+", _NOT_THE_MODEL.sub("", name.lower())) for name in (asked, served)
    )
    one, other = ([word for word in words if word != "0"] for words in (one, other))
    if sorted(one) == sorted(other) and [*filter(str.isdigit, one)] == [
        *filter(str.isdigit, other)
    ]:
        return True
    # A name without a version stands for whichever is current.
    is_alias = not any(map(str.isdigit, one)) and (set(one) - {"chat", "reasoner"}) <= set(other)
    return is_alias or _ROUTER.search(asked.lower()) is not None


def retries(session: Session) -> Iterator[Finding]:
    failed: list[CallRecord] = []
    waits = []
    for chat in session.chats:
        waiting: list[CallRecord] = []
        for call in chat.calls:
            earlier = [
                one
                for one in waiting
                if (one.attempt or 1) + 1 == call.attempt and one.end_us <= call.start_us
            ]
            if earlier:
                waiting.remove(earlier[-1])
                failed.append(earlier[-1])
                waits.append((earlier[-1].start_us, call.start_us))
            if call.outcome == "error":
                waiting.append(call)
    ms = figures.milliseconds(figures.covered(waits))
    if len(failed) >= _MIN_RETRIES or ms >= _LONG_RETRY_MS:
        errors = Counter(excerpt(call.error, 120) for call in failed)
        evidence = (f"{times(n)}: {error}" for error, n in errors.most_common(MAX_EXAMPLES))
        what = f"{count(len(failed), 'attempt')} failed and had to be repeated"
        causes = [
            f"Calls to {one.request_model} are repeated after {_failure(one)}" for one in failed
        ]
        finding = about(
            session, failed, what, evidence, f"calls {session.call_numbers[failed[0]]}", causes
        )
        finding.cost_usd, finding.ms = cost_of(failed), ms
        yield finding


def _failure(call: CallRecord) -> str:
    return f"HTTP {call.http_status}" if (call.http_status or 0) >= 400 else "a broken response"


def cut_outputs(session: Session) -> Iterator[Finding]:
    # A program that allows a single token wants just that one.
    calls = [
        call
        for call in session.calls
        if (call.finish_reason or "").lower() in _CUT and call.output_tokens != 1
    ]
    if calls:
        ends = (
            (_named(session, call), number(call.output_tokens), call.finish_reason)
            for call in calls[:MAX_EXAMPLES]
        )
        evidence = (
            f"{name} stopped after {tokens} tokens ({reason})" for name, tokens, reason in ends
        )
        what = f"the model's output was cut off at its limit {times(len(calls))}"
        causes = [f"The output of {agent_of(session, call)} is cut off" for call in calls]
        finding = about(
            session, calls, what, evidence, f"calls {session.call_numbers[calls[0]]} --raw", causes
        )
        finding.cost_usd = cost_of(calls)
        yield finding


def unknown_costs(session: Session) -> Iterator[Finding]:
    unpriced = (call for call in session.calls if call.unpriced and not call.is_running)
    for (reason, advice), calls in grouped(unpriced, _why_unpriced).items():
        what = f"the cost of {count(len(calls), 'call')} is unknown, since {reason}"
        yield about(session, calls, what, [advice], "calls", f"The cost is unknown, since {reason}")
    if with_gaps := [chat for chat in session.chats if chat.lost_calls]:
        lost = count(sum(chat.lost_calls for chat in with_gaps), "call")
        what = f"the cost of {lost} is unknown, since the store never got the rows"
        records = [chat.record for chat in with_gaps]
        yield about(
            session,
            records,
            what,
            ["`otel-agent doctor` says why"],
            "info",
            "Calls were not stored",
        )
    if chats := [
        chat.record for chat in session.chats if not chat.has_calls and chat.record.unpriced_calls
    ]:
        what = f"the cost of {count(len(chats), 'chat')} is unknown, since none was recorded"
        yield about(
            session,
            chats,
            what,
            ["the program that wrote them stored no cost"],
            "info",
            "No cost was recorded",
        )


def _why_unpriced(call: CallRecord) -> tuple[str, str]:
    if call.output_tokens is not None:
        return (
            f"there is no price for {call.model} at {call.provider}",
            "give one under [prices] in otel-agent.toml",
        )
    if call.cut and call.protocol == "genai":
        return (
            "the sender's span had no room for its usage",
            "raise OTEL_ATTRIBUTE_COUNT_LIMIT there, to 10000",
        )
    if not call.has_ending:
        return (
            "the program ended while it waited for the model",
            "the provider may have billed the call",
        )
    if call.outcome == "completed":
        return (
            "no usage came back",
            "for a stream, ask for it with stream_options, or set OTEL_AGENT_STREAM_USAGE=1",
        )
    return (
        "the response broke off before its usage",
        "the provider may have billed what it had produced",
    )


def _named(session: Session, call: CallRecord) -> str:
    return f"call {session.call_numbers[call]}"
