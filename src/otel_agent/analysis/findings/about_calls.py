"""Findings about calls as such: the wrong model, retries, cut output and unknown cost."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from otel_agent.analysis.findings.finding import (
    MAX_EXAMPLES,
    Finding,
    about,
    agent_of,
    commonest,
    cost_of,
)
from otel_agent.analysis.session import figures
from otel_agent.analysis.session.figures import grouped
from otel_agent.analysis.session.tree import ChatNode, Session
from otel_agent.analysis.words import count, excerpt, number, times
from otel_agent.store.read.records import CallRecord

_MIN_RETRIES = 2
_LONG_RETRY_MS = 5000
_CUT_OFF_REASONS = (
    "length",
    "max_tokens",
    "max_output_tokens",
    "model_length",
    "model_context_window_exceeded",
)
# Matches names that leave the choice to a router, such as "openrouter/auto" or an ARN.
_ROUTER = re.compile(r"\b(auto|router|default|preset|free)$|^@|^arn:|^[a-z0-9]{12}$")
# Matches the parts of a name that do not say which model it is.
_NOT_THE_MODEL = re.compile(
    # Who sells it, as in "openai/" or "us.anthropic."
    r"^ft:|^(?:.*/)"
    r"|^(?:[a-z-]{2,6}\.)?(?:anthropic|amazon|meta|mistral|cohere|openai|deepseek|qwen)\."
    # When it was made, as in "-2024-08-06" or "@001"
    r"|[-@](?:\d{4}-\d\d-\d\d|\d{8}|\d{6}|\d\d-\d{4}|\d\d-\d\d|\d{4}|00\d)(?=$|[-:])"
    # Which release it is, as in "-latest", "-v1:0" or ":free", but not a size such as ":70b"
    r"|-turbo(?=-preview)|-(?:latest|preview|exp|beta)\b|-v\d(?::\d)?$|:(?!\d+(?:\.\d+)?b).*$"
)


class _Retry(NamedTuple):
    failed: CallRecord
    repeated_by: CallRecord


class _Unpriced(NamedTuple):
    reason: str
    advice: str


_NOT_IN_THE_TRANSCRIPT = _Unpriced(
    reason="the transcript lacks the usage or the model",
    advice="that is so for an interrupted call, and for old versions of the agent",
)


def model_mismatches(session: Session) -> Iterator[Finding]:
    """Yield a finding for each model that answered in place of another."""
    by_route = grouped(
        session.calls, lambda call: (call.provider, call.request_model, call.response_model)
    )
    for (provider, asked, served), calls in by_route.items():
        # At Azure a call names a deployment, which can be called anything.
        if (provider or "").startswith("azure"):
            continue
        if not asked or not served or is_same_model(asked, served):
            continue
        finding = about(
            session,
            calls,
            f"{asked} was asked for, but {served} answered {times(len(calls))}",
            evidence=[f"at {provider}, first in call {session.call_numbers[calls[0]]}"],
            command="calls",
            cause=f"{served} answers in place of {asked}",
        )
        finding.cost_usd = cost_of(calls)
        yield finding


def is_same_model(asked: str, served: str) -> bool:
    """Whether the model that answered is the one that was asked for.

    A dated snapshot, an alias and a router's choice all are.
    """
    asked_words = _model_words(asked)
    served_words = _model_words(served)
    asked_version = [word for word in asked_words if word.isdigit()]
    served_version = [word for word in served_words if word.isdigit()]
    if sorted(asked_words) == sorted(served_words) and asked_version == served_version:
        return True
    # A name without a version stands for whichever is current.
    family = set(asked_words) - {"chat", "reasoner"}
    if not asked_version and family.issubset(served_words):
        return True
    return _ROUTER.search(asked.lower()) is not None


def _model_words(name: str) -> list[str]:
    """Split a model's name into the words and numbers that identify it. 4.0 is the same as 4."""
    words = re.findall(r"[a-z]+|\d+", _NOT_THE_MODEL.sub("", name.lower()))
    return [word for word in words if word != "0"]


def retries(session: Session) -> Iterator[Finding]:
    """Yield a finding if several calls had to be repeated, or repeating one took long."""
    found = [retry for chat in session.chats for retry in _retries_in(chat)]
    waits = [(retry.failed.start_us, retry.repeated_by.start_us) for retry in found]
    ms = figures.milliseconds(figures.covered(waits))
    if len(found) < _MIN_RETRIES and ms < _LONG_RETRY_MS:
        return
    failed = [retry.failed for retry in found]
    finding = about(
        session,
        failed,
        f"{count(len(failed), 'attempt')} failed and had to be repeated",
        evidence=commonest(Counter(excerpt(call.error, 120) for call in failed)),
        command=f"calls {session.call_numbers[failed[0]]}",
        cause=[
            f"Calls to {call.request_model} are repeated after {_failure(call)}" for call in failed
        ],
    )
    finding.cost_usd = cost_of(failed)
    finding.ms = ms
    yield finding


def _retries_in(chat: ChatNode) -> Iterator[_Retry]:
    not_yet_repeated: list[CallRecord] = []
    for call in chat.calls:
        for failed in reversed(not_yet_repeated):
            if is_retry_of(call, failed):
                not_yet_repeated.remove(failed)
                yield _Retry(failed, repeated_by=call)
                break
        if call.outcome == "error":
            not_yet_repeated.append(call)


def is_retry_of(call: CallRecord, earlier: CallRecord) -> bool:
    """Whether a call can be the next attempt after an earlier one that failed."""
    if earlier.outcome != "error" or earlier.end_us > call.start_us:
        return False
    return call.attempt == (earlier.attempt or 1) + 1


def _failure(call: CallRecord) -> str:
    if (call.http_status or 0) >= 400:
        return f"HTTP {call.http_status}"
    return "a broken response"


def cut_outputs(session: Session) -> Iterator[Finding]:
    """Yield a finding if the model's output was cut off at its limit."""
    calls = [call for call in session.calls if _was_cut_off(call)]
    if not calls:
        return
    evidence = [
        f"call {session.call_numbers[call]} stopped after {number(call.output_tokens)} tokens "
        f"({call.finish_reason})"
        for call in calls[:MAX_EXAMPLES]
    ]
    finding = about(
        session,
        calls,
        f"the model's output was cut off at its limit {times(len(calls))}",
        evidence=evidence,
        command=f"calls {session.call_numbers[calls[0]]} --raw",
        cause=[f"The output of {agent_of(session, call)} is cut off" for call in calls],
    )
    finding.cost_usd = cost_of(calls)
    yield finding


def _was_cut_off(call: CallRecord) -> bool:
    if call.output_tokens == 1:  # a program that allows a single token wants just that one
        return False
    return (call.finish_reason or "").lower() in _CUT_OFF_REASONS


def unknown_costs(session: Session) -> Iterator[Finding]:
    """Yield a finding for each reason why a part of the cost is unknown."""
    unpriced = [call for call in session.calls if call.unpriced and not call.is_running]
    partly_known = [call for call in unpriced if call.estimated_cost_usd is not None]
    if partly_known:
        finding = about(
            session,
            partly_known,
            f"the cost of {count(len(partly_known), 'call')} is a lower bound, "
            "since the transcript lacks the final count of their output",
            evidence=["some versions of Claude Code do not write it"],
            command="calls",
            cause="The cost is a lower bound",
        )
        finding.minor = True  # nothing can bring the count back
        yield finding

    unknown = [call for call in unpriced if call.estimated_cost_usd is None]
    for why, calls in grouped(unknown, _why_unpriced).items():
        finding = about(
            session,
            calls,
            f"the cost of {count(len(calls), 'call')} is unknown, since {why.reason}",
            evidence=[why.advice],
            command="calls",
            cause=f"The cost is unknown, since {why.reason}",
        )
        finding.minor = why == _NOT_IN_THE_TRANSCRIPT
        yield finding

    with_lost_calls = [chat for chat in session.chats if chat.lost_calls]
    if with_lost_calls:
        lost = sum(chat.lost_calls for chat in with_lost_calls)
        yield about(
            session,
            [chat.record for chat in with_lost_calls],
            f"the cost of {count(lost, 'call')} is unknown, since the store never got the rows",
            evidence=["`otel-agent doctor` says why"],
            command="info",
            cause="Calls were not stored",
        )

    only_totals = [chat.record for chat in session.chats if not chat.has_calls]
    without_cost = [record for record in only_totals if record.unpriced_calls]
    if without_cost:
        yield about(
            session,
            without_cost,
            f"the cost of {count(len(without_cost), 'chat')} is unknown, since none was recorded",
            evidence=["the program that wrote them stored no cost"],
            command="info",
            cause="No cost was recorded",
        )


def _why_unpriced(call: CallRecord) -> _Unpriced:
    if call.is_from_a_transcript and (call.output_tokens is None or call.model is None):
        return _NOT_IN_THE_TRANSCRIPT
    if call.output_tokens is not None:
        return _Unpriced(
            reason=f"there is no price for {call.model} at {call.provider}",
            advice="give one under [prices] in otel-agent.toml",
        )
    if call.cut and call.protocol == "genai":
        return _Unpriced(
            reason="the sender's span had no room for its usage",
            advice="raise OTEL_ATTRIBUTE_COUNT_LIMIT there, to 10000",
        )
    if not call.has_ending:
        return _Unpriced(
            reason="the program ended while it waited for the model",
            advice="the provider may have billed the call",
        )
    if call.outcome == "completed":
        return _Unpriced(
            reason="no usage came back",
            advice="for a stream, ask for it with stream_options, or set OTEL_AGENT_STREAM_USAGE=1",
        )
    return _Unpriced(
        reason="the response broke off before its usage",
        advice="the provider may have billed what it had produced",
    )
