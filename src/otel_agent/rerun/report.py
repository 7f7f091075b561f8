"""The replies of a rerun beside the recorded one."""

import statistics
from collections import Counter

from msgspec import Struct

from otel_agent.analysis.session.figures import known_sum
from otel_agent.analysis.words import count, dollars, duration, mean, times
from otel_agent.cli.terminal import Printer, folded_row
from otel_agent.protocols import lenient_json
from otel_agent.rerun.recorded_call import RecordedCall
from otel_agent.rerun.replies import Reply, change_between

_MAX_OTHER_REPLIES = 5
_CHANGES = {
    "action": "took another action",
    "arguments": "had other arguments",
    "text": "had another text",
}


class Rerun(Struct):
    session_id: str
    call: int
    host: str
    recorded: Reply
    reruns: list[Reply]
    changed: int  # of those that did not fail
    failed: int
    cost_usd: float | None  # of all the reruns
    unpriced_calls: int


def sum_up(call: RecordedCall, host: str, replies: list[Reply]) -> Rerun:
    answered = [reply for reply in replies if not reply.error]
    for reply in answered:
        reply.change = change_between(call.reply, reply)
    return Rerun(
        session_id=call.session_id,
        call=call.number,
        host=host,
        recorded=call.reply,
        reruns=replies,
        changed=sum(reply.change is not None for reply in answered),
        failed=len(replies) - len(answered),
        cost_usd=known_sum(reply.cost_usd for reply in replies),
        unpriced_calls=sum(reply.cost_usd is None for reply in replies),
    )


def show(out: Printer, rerun: Rerun) -> None:
    """Print the commonest new reply beside the recorded one, then the others, then the count."""
    sent = f"sent {times(len(rerun.reruns))} to {rerun.host}"
    out.say(f"Call {rerun.call} of session {rerun.session_id}, {sent}", bold=True)
    answered = [reply for reply in rerun.reruns if not reply.error]
    if answered:
        _show_replies(out, rerun.recorded, answered)
        out.write()
        out.say(_verdict(rerun, answered))
    for error, how_often in Counter(reply.error for reply in rerun.reruns).items():
        if error:
            out.say(f"It failed {times(how_often)}: {error}", fg="red")
    if answered:
        out.say(f"This cost {_amount(rerun)}. No tool was run.", dim=True)


def _show_replies(out: Printer, recorded: Reply, answered: list[Reply]) -> None:
    changed_first = sorted(answered, key=lambda reply: reply.change is None)  # which breaks a tie
    (commonest, how_often), *others = Counter(map(_as_text, changed_first)).most_common()
    title = "rerun" if len(answered) == 1 else f"rerun, {how_often} of {len(answered)}"
    label = "" if len(answered) == 1 else " on average"
    cost = _mean([reply.cost_usd for reply in answered])
    tokens = _mean([reply.total_tokens for reply in answered])
    latency_ms = _mean([reply.latency_ms for reply in answered])
    rows = [
        ("model", recorded.model or "unknown", answered[0].model or "unknown"),
        ("cost", dollars(recorded.cost_usd), dollars(cost) + (label if cost else "")),
        ("tokens", mean(recorded.total_tokens), mean(tokens)),
        ("time", duration(recorded.latency_ms), duration(latency_ms)),
        folded_row("reply", _as_text(recorded), commonest),
    ]
    out.side_by_side(["recorded", title], rows)
    if others:
        out.write()
        listed = [[str(number), text] for text, number in others[:_MAX_OTHER_REPLIES]]
        out.table(["times", "~other replies"], listed)
    if len(others) > _MAX_OTHER_REPLIES:
        out.say(f"--json has the other {len(others) - _MAX_OTHER_REPLIES:,}.", dim=True)


def _verdict(rerun: Rerun, answered: list[Reply]) -> str:
    changes: Counter[str | None] = Counter(reply.change for reply in answered)
    if len(answered) == 1:
        change = answered[0].change
        outcome = _CHANGES[change] if change else "did the same"
        return f"The rerun {outcome}. One sample proves little, so try --repeat 10."
    verdict = f"The reply changed in {rerun.changed} of {count(len(answered), 'rerun')}"
    kinds = [f"{changes[kind]} {words}" for kind, words in _CHANGES.items() if changes[kind]]
    if kinds:
        verdict += f": {', '.join(kinds)}"
    return f"{verdict}."


def _amount(rerun: Rerun) -> str:
    if rerun.cost_usd is None:
        return "an unknown amount"
    return dollars(rerun.cost_usd, rerun.unpriced_calls)


def _as_text(reply: Reply) -> str:
    if reply.error:
        return f"[error] {reply.error}"
    lines = [reply.text] if reply.text else []
    lines += [f"{tool.name}({lenient_json.encode(tool.arguments)})" for tool in reply.tool_calls]
    return "\n".join(lines)


def _mean(values: list[float | None]) -> float | None:
    """Return the mean, or None unless all the values are known."""
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if len(known) == len(values) else None
