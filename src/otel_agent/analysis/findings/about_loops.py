"""The `loop` finding: a session's steps, put through the same rules that `max_repeats` uses."""

import bisect
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from msgspec import structs

from otel_agent.analysis.findings.finding import (
    MAX_EXAMPLES,
    Finding,
    about,
    agent_of,
    calls_until,
    command_to_show,
    cost_of,
    time_of,
)
from otel_agent.analysis.session.histories import as_text
from otel_agent.analysis.session.tree import ChatNode, Session
from otel_agent.analysis.words import excerpt, times
from otel_agent.protocols.types import Message
from otel_agent.rules import frames, steps
from otel_agent.rules.loops import REJECTED, REPEATED, LoopDetector, Series, Step, sent_along
from otel_agent.store.read.records import CallRecord, ToolRecord

_MAX_NAMES = 5


class Exchange(NamedTuple):
    """Holds a reply of the model, and the text that the program sent back."""

    reply: str = ""
    sent_back: str = ""


class TakenStep(NamedTuple):
    """Holds a step that a chat took."""

    step: Step
    chat: ChatNode
    record: ToolRecord | CallRecord  # where no tool ran, the call that gave the reply
    exchange: Exchange = Exchange()  # where no tool ran


Loop = list[TakenStep]


def loops(session: Session) -> Iterator[Finding]:
    """Yield a finding for each loop."""
    for loop in all_loops(session):
        yield _about_loop(session, loop)


def all_loops(session: Session) -> Iterator[Loop]:
    """Yield the loops of each conversation in a session."""
    for chats in _conversations(session):
        yield from loops_in(session, chats)
        # In a transcript, a person starts each chat, whatever the words.
        if not any(chat.record.is_from_a_transcript for chat in chats):
            yield from _loops_between(session, chats)


def loops_in(session: Session, chats: Sequence[ChatNode]) -> list[Loop]:
    """Return the loops in the steps of some chats, which are of one conversation and in order."""
    detector = LoopDetector(session.ignored_in_loops)
    all_taken = []
    all_series: list[Series] = []
    for chat in chats:
        detector.new_request()
        for taken in _steps_of(session, chat):
            all_taken.append(taken)
            all_series += detector.add(taken.step)
    return _join(all_taken, all_series)


def most_repeats(session: Session, chat: ChatNode) -> int:
    """Return the figure that `max_repeats` limits."""
    detector = LoopDetector(session.ignored_in_loops)
    most = 0
    for taken in _steps_of(session, chat):
        for series in detector.add(taken.step):
            most = max(most, series.repeats)
    return most


def step_of(tool: ToolRecord, turn: Hashable) -> Step:
    """Return the step for a tool call, as far as its text was stored."""
    result = tool.result
    if tool.result_json is None:
        if not tool.failed:
            return Step(tool.tool_name, turn)
        if tool.args_json is None:
            return Step(tool.tool_name, turn, no_result="failed")
        result = tool.error
    step = Step.of_tool(tool.tool_name, tool.arguments, result, tool.failed, turn)
    if tool.args_json is None:
        return Step(step.name, turn, no_result=step.no_result, purpose=step.purpose)
    return step


def _steps_of(session: Session, chat: ChatNode) -> list[TakenStep]:
    """Return the steps of a chat and its team, in order. A member of a team has none by itself."""
    if chat.parent and chat.record.called_by:
        return []
    found = [taken for member in chat.team() for taken in _own_steps(session, member)]
    return sorted(found, key=lambda taken: taken.record.start_us)


def _own_steps(session: Session, chat: ChatNode) -> list[TakenStep]:
    """Return a chat's tool calls, and the replies that led to none."""
    call_starts = [call.start_us for call in chat.calls]
    ended_tools = [tool for tool in chat.tools if tool.ended]
    found = []
    for index, tool in enumerate(ended_tools):
        turn = index  # without calls, each tool counts as a turn of its own
        if call_starts:
            turn = bisect.bisect(call_starts, tool.start_us)
        step = step_of(tool, (chat, turn))
        if 0 < turn < len(call_starts):
            step = structs.replace(step, sent_along=_sent_along(session, chat.calls[turn]))
        found.append(TakenStep(step, chat, tool))

    turns_with_tools = {taken.step.turn for taken in found}
    for turn, (before, call) in enumerate(itertools.pairwise(chat.calls), 1):
        if (chat, turn) in turns_with_tools:
            continue
        exchange = _exchange_between(session, before, call)
        if exchange is not None:
            is_complaint = steps.is_complaint(exchange.sent_back)
            step = Step.of_reply(exchange.reply, exchange.sent_back, is_complaint, (chat, turn))
            found.append(TakenStep(step, chat, before, exchange))
    return found


def _sent_along(session: Session, call: CallRecord) -> int | None:
    """Hash what a call sends beside the results of tools."""
    context = session.histories.of.get(call)
    if context is None:
        return None
    since_the_reply = itertools.takewhile(
        lambda node: node.message.role != "assistant", context.tip.upwards()
    )
    tail = [node.message for node in since_the_reply]
    texts = []
    if any(message.role == "tool" for message in tail):
        texts = [message.text for message in tail if message.role != "tool"]
    return sent_along(texts, [file for message in tail for file in message.attachments])


def _exchange_between(session: Session, before: CallRecord, call: CallRecord) -> Exchange | None:
    """Return one call's reply and what the next sent back, if that goes on in the user's name."""
    contexts = session.histories.of
    if before not in contexts or call not in contexts or before.outcome == "error":
        return None
    old = contexts[before].tip
    new = contexts[call].tip
    if new is old or new.parent is None or new.message.role != "user":
        return None
    if new.parent is old.parent:
        return _exchange_in_grown_prompt(session, before, old.message.text, new.message.text)
    reply = ""
    if new.parent.message.role == "assistant":
        reply = new.parent.message.content
    if not reply and new.parent is not old:
        return None
    return Exchange(reply, sent_back=frames.without_frame(new.message.text))


def _exchange_in_grown_prompt(
    session: Session, before: CallRecord, old_prompt: str, new_prompt: str
) -> Exchange | None:
    """Return the exchange that a program has appended to its last message, if it has."""
    if not new_prompt.startswith(old_prompt[: len(old_prompt) // 2 + 1]):
        return None
    reply = steps.Reply(session.histories.answer(before).text, asked=old_prompt)
    follow_up = steps.follow_up(reply, steps.RequestEnd("", "", [Message("user", new_prompt)], 0))
    if not follow_up:
        return None
    sent_back = frames.without_frame(frames.without_cue(follow_up.texts[0]))
    if not sent_back:
        return None
    return Exchange(reply.text, sent_back)


def _loops_between(session: Session, chats: Sequence[ChatNode]) -> list[Loop]:
    """Return the loops in which each step is a whole chat.

    An agent that we could not tell from a person has such chats, and repeats itself all the same.
    """
    detector = LoopDetector()
    all_taken = []
    all_series: list[Series] = []
    for chat, following in itertools.pairwise(chats):
        exchange = _exchange_between(session, chat.calls[-1], following.calls[0]) or Exchange()
        if any(exchange) and not steps.is_nudge(exchange.sent_back):
            step = Step.of_reply(exchange.reply, exchange.sent_back, False, None)
        else:
            step = Step(REPEATED, turn=None)
        all_taken.append(TakenStep(step, chat, chat.calls[-1], exchange))
        all_series += detector.add(step)
    return _join(all_taken, all_series)


def _join(all_taken: list[TakenStep], all_series: list[Series]) -> list[Loop]:
    """Make loops of series. Those that overlap are one loop, and so is a loop that comes back."""
    stretches: list[set[int]] = []
    reached = -1
    for places in sorted(series.places for series in set(all_series) if series.is_loop):
        if places[0] > reached:
            stretches.append(set())
        stretches[-1].update(places)
        reached = max(reached, places[-1])

    by_steps: dict[Hashable, Loop] = {}
    for stretch in stretches:
        signatures = frozenset(all_taken[place].step.signature or place for place in stretch)
        by_steps.setdefault(signatures, []).extend(all_taken[place] for place in sorted(stretch))
    return list(by_steps.values())


def _conversations(session: Session) -> list[list[ChatNode]]:
    """Group a session's chats into runs in which each goes on from the one before."""
    conversations: list[list[ChatNode]] = []
    by_last_chat: dict[ChatNode, list[ChatNode]] = {}
    previous = None
    for chat in session.chats:
        continued = _continued_chat(session, chat, previous)
        if continued and continued in by_last_chat and _may_go_on(continued, chat):
            conversation = by_last_chat.pop(continued)
        else:
            conversation = []
            conversations.append(conversation)
        conversation.append(chat)
        by_last_chat[chat] = conversation
        previous = chat
    return conversations


def _continued_chat(session: Session, chat: ChatNode, previous: ChatNode | None) -> ChatNode | None:
    """Return the chat that this one's first call goes on from."""
    if not chat.calls:
        return None
    first_call = chat.calls[0]
    earlier_call = session.lineage.previous.get(first_call)
    if earlier_call and earlier_call in session.chat_of:
        return session.chat_of[earlier_call]
    # A growing prompt has no history.
    if previous and previous.calls and _exchange_between(session, previous.calls[-1], first_call):
        return previous
    return None


def _may_go_on(earlier: ChatNode, chat: ChatNode) -> bool:
    """Whether two chats can be one conversation. Two users who ask the same have one history."""
    return earlier.parent is chat.parent and earlier.record.user_id == chat.record.user_id


def _about_loop(session: Session, loop: Loop) -> Finding:
    records = [taken.record for taken in loop]
    calls = _calls_for(loop)
    last_call = calls[-1] if calls else None

    examples = list(dict.fromkeys(_quote(taken) for taken in loop))
    if len(examples) > MAX_EXAMPLES + 1:
        examples[MAX_EXAMPLES:] = [f"and {len(examples) - MAX_EXAMPLES:,} other forms"]

    all_steps = [taken.step for taken in loop]
    main_steps = [step for step in all_steps if step.purpose != "thinks"] or all_steps
    tool_names = sorted({step.name for step in main_steps} - {REJECTED, REPEATED})
    if tool_names:
        cause = f"A loop of {' and '.join(tool_names[:_MAX_NAMES])}"
    else:
        cause = f"The replies of {agent_of(session, records[0])} repeat"

    finding = about(
        session,
        records,
        _describe(main_steps),
        evidence=examples,
        command=command_to_show(session, records[-1], sent_by=last_call),
        cause=cause,
    )
    finding.ms = time_of(session, [*calls, *records])
    chat = loop[0].chat
    if not chat.has_calls and chat.record.estimated_cost_usd:
        finding.cost_usd = chat.record.estimated_cost_usd * len(loop) / chat.tool_count
        finding.estimated = True
    else:
        finding.cost_usd = cost_of([*calls, *_calls_of_sub_agents(loop)])
    return finding


def _calls_for(loop: Loop) -> list[CallRecord]:
    """Return the calls that asked for a loop's steps, and the one that read the last result."""
    calls = []
    for taken in loop:
        following = calls_until(taken.chat, taken.record)
        if following:
            calls.append(taken.chat.calls[following - 1])
        if taken is loop[-1] and following < len(taken.chat.calls):
            calls.append(taken.chat.calls[following])
    return list(dict.fromkeys(calls))


def _calls_of_sub_agents(loop: Loop) -> Iterator[CallRecord]:
    """Yield the calls of the sub-agents that a loop's steps started."""
    for chat in dict.fromkeys(taken.chat for taken in loop):
        for sub_agent in chat.sub_agents:
            start_us = sub_agent.record.start_us
            if any(taken.record.start_us <= start_us <= taken.record.end_us for taken in loop):
                for member in sub_agent.family():
                    yield from member.calls


def _describe(loop: Sequence[Step]) -> str:
    tool_steps = [step for step in loop if step.name not in (REJECTED, REPEATED)]
    if tool_steps:
        return f"{_tool_names(tool_steps)} ran {times(len(tool_steps))} {_how(tool_steps)}"
    if all(step.name == REJECTED for step in loop):
        return f"the program rejected the model's reply {times(len(loop))}, for its format"
    return f"the model repeated its replies {times(len(loop))}, and got the same answers"


def _tool_names(tool_steps: list[Step]) -> str:
    names = list(dict.fromkeys(step.name for step in tool_steps))
    if len(names) == 1:
        return names[0]
    if len(names) > _MAX_NAMES:
        names[_MAX_NAMES - 1 :] = ["others"]
    return f"{', '.join(names[:-1])} and {names[-1]}"


def _how(tool_steps: list[Step]) -> str:
    """Say what makes these tool calls a loop."""
    outcomes = {step.no_result for step in tool_steps}  # None stands for a result
    if outcomes == {"failed"}:
        return "and failed each time"
    if None not in outcomes:
        if "failed" in outcomes:
            return "and failed or found nothing each time"
        return "and found nothing each time"

    forms = len({step.signature for step in tool_steps})
    if forms == 1:
        return "with the same arguments and the same result"
    are_all_edits = all(step.words is not None for step in tool_steps)
    if are_all_edits and len({step.action for step in tool_steps}) == len(tool_steps):
        return "and each time took back the edit before"
    if any(outcomes) and 2 * forms > len(tool_steps):
        return "and brought nothing new"
    return f"in a cycle of {forms} calls with the same results"


def _quote(taken: TakenStep) -> str:
    """Return a line of evidence: what a step did, and what came back."""
    record = taken.record
    if not isinstance(record, ToolRecord):
        reply = excerpt(taken.exchange.reply) or "(a reply that was not resent)"
        return f"{reply} -> {excerpt(taken.exchange.sent_back, 80)}"
    result = record.error if record.failed else as_text(record.result)
    invocation = f"{record.tool_name}({excerpt(record.args_json, 80)})"
    return f"{invocation} -> {excerpt(result, 80) or 'nothing'}"
