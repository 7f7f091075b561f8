"""The `loop` finding: a session's steps, put through the same rules that `max_repeats` uses."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from otel_agent.analysis.findings.finding import (
    MAX_EXAMPLES,
    Finding,
    about,
    agent_of,
    cost_of,
    see_tools,
    time_of,
)
from otel_agent.analysis.session.figures import grouped
from otel_agent.analysis.session.histories import as_text
from otel_agent.analysis.session.tree import ChatNode, Session
from otel_agent.analysis.words import excerpt, times
from otel_agent.protocols.types import Message
from otel_agent.rules import frames, steps
from otel_agent.rules.loops import REJECTED, REPEATED, LoopDetector, Series, Step
from otel_agent.store.read.records import CallRecord, ToolRecord


class Taken(NamedTuple):
    """A step that a chat took."""

    step: Step
    chat: ChatNode
    record: ToolRecord | CallRecord  # where no tool ran, the call that gave the reply
    words: tuple[str, str] = ("", "")  # that reply, and what came back


Loop = list[Taken]


def step_of(tool: ToolRecord, turn: int | None) -> Step:
    if tool.result_json is None and (tool.args_json is None or not tool.failed):
        return Step(tool.tool_name, turn, no_result="failed" if tool.failed else None)
    result = tool.error if tool.result_json is None else tool.result
    step = Step.of_tool(tool.tool_name, tool.arguments, result, tool.failed, turn)
    return (
        step
        if tool.args_json is not None
        else Step(step.name, turn, no_result=step.no_result, purpose=step.purpose)
    )


def steps_of(session: Session, chat: ChatNode) -> list[Taken]:
    starts, taken = [call.start_us for call in chat.calls], []
    for index, tool in enumerate(tool for tool in chat.tools if tool.ended):
        taken.append(
            Taken(
                step_of(tool, bisect.bisect(starts, tool.start_us) if starts else index), chat, tool
            )
        )
    with_tools = {one.step.turn for one in taken}
    for turn, (before, call) in enumerate(itertools.pairwise(chat.calls), 1):
        if turn not in with_tools and (words := _words_between(session, before, call)):
            taken.append(
                Taken(
                    Step.of_reply(*words, steps.is_complaint(words[1]), turn), chat, before, words
                )
            )
    return sorted(taken, key=lambda one: one.record.start_us)


def _words_between(
    session: Session, before: CallRecord, call: CallRecord
) -> tuple[str, str] | None:
    """One call's reply and what the next call sent back, if it goes on from there in the user's name."""
    histories = session.histories
    if before not in histories.of or call not in histories.of or before.outcome == "error":
        return None
    old, new = histories.of[before].tip, histories.of[call].tip
    if new is old or new.parent is None or new.said.role != "user":
        return None
    if new.parent is not old.parent:
        reply = new.parent.said.content if new.parent.said.role == "assistant" else ""
        return (reply, frames.without_frame(new.said.text)) if reply or new.parent is old else None
    if not new.said.text.startswith(old.said.text[: len(old.said.text) // 2 + 1]):
        return None
    grown = steps.Reply(histories.answer(before).text, asked=old.said.text)
    follow = steps.follow_up(grown, steps.RequestEnd("", "", [Message("user", new.said.text)], 0))
    result = frames.without_frame(frames.without_cue(follow.texts[0])) if follow else ""
    return (grown.text, result) if result else None


def most_repeats(session: Session, chat: ChatNode) -> int:
    """What `max_repeats` counts."""
    watch = LoopDetector(session.ignored_in_loops)
    return max(
        (series.repeats for one in steps_of(session, chat) for series in watch.add(one.step)),
        default=0,
    )


def loops_in(session: Session, chats: Sequence[ChatNode]) -> list[Loop]:
    """`chats` are of one conversation, in order."""
    watch, taken = LoopDetector(session.ignored_in_loops), []
    found: dict[Series, None] = {}
    for chat in chats:
        watch.new_request()
        for one in steps_of(session, chat):
            taken.append(one)
            found |= dict.fromkeys(watch.add(one.step))
    return _joined(taken, list(found))


def _loops_of_words(session: Session, chats: Sequence[ChatNode]) -> list[Loop]:
    """An agent that we could not tell from a person has a chat for each step, and repeats itself all the same."""
    taken = []
    for chat, following in itertools.pairwise(chats):
        words = _words_between(session, chat.calls[-1], following.calls[0]) or ("", "")
        is_step = any(words) and not steps.is_nudge(words[1])
        step = Step.of_reply(*words, False, None) if is_step else Step(REPEATED, None)
        taken.append(Taken(step, chat, chat.calls[-1], words))
    watch = LoopDetector()
    return _joined(taken, list({series: None for one in taken for series in watch.add(one.step)}))


def _joined(taken: list[Taken], found: list[Series]) -> list[Loop]:
    """Series that run through each other are one loop, and so is a loop that comes back."""
    stretches: list[set[int]] = []
    reached = -1
    for places in sorted(series.places for series in found if series.is_loop):
        if places[0] > reached:
            stretches.append(set())
        stretches[-1].update(places)
        reached = max(reached, places[-1])
    alike = grouped(
        stretches, lambda places: frozenset(taken[at].step.signature or at for at in places)
    )
    return [[taken[at] for places in group for at in sorted(places)] for group in alike.values()]


def _conversations(session: Session) -> Iterator[list[ChatNode]]:
    """Chats that each go on from the one before."""
    of_chat: dict[ChatNode, list[ChatNode]] = {}
    for previous, chat in zip([None, *session.chats], session.chats, strict=False):
        earlier = session.lineage.previous.get(chat.calls[0]) if chat.calls else None
        owner = session.chat_of.get(earlier) if earlier else None
        if (
            owner is None and previous and previous.calls and chat.calls
        ):  # a growing prompt has no history
            owner = previous if _words_between(session, previous.calls[-1], chat.calls[0]) else None
        goes_on = (
            owner in of_chat and owner and _may_go_on(owner, chat) and of_chat[owner][-1] is owner
        )
        of_chat[chat] = of_chat[owner] if owner and goes_on else []
        of_chat[chat].append(chat)
    return (chats for chat, chats in of_chat.items() if chats[0] is chat)


def _may_go_on(earlier: ChatNode, chat: ChatNode) -> bool:
    """Whether two chats can be one conversation. Strangers who ask the same question have the same history."""
    return earlier.parent is chat.parent and earlier.record.user_id == chat.record.user_id


def all_loops(session: Session) -> Iterator[Loop]:
    for chats in _conversations(session):
        yield from loops_in(session, chats)
        yield from _loops_of_words(session, chats)


def loops(session: Session) -> Iterator[Finding]:
    return (_finding(session, loop) for loop in all_loops(session))


def _finding(session: Session, loop: Loop) -> Finding:
    records, calls, chat = [one.record for one in loop], _calls_for(loop), loop[0].chat
    examples = list(dict.fromkeys(map(_quote, loop)))
    if len(examples) > MAX_EXAMPLES + 1:
        examples[MAX_EXAMPLES:] = [f"and {len(examples) - MAX_EXAMPLES:,} other forms"]
    command = see_tools(session, calls[-1] if calls else None, records[-1])
    taken = [one.step for one in loop if one.step.purpose != "thinks"] or [one.step for one in loop]
    names = sorted({step.name for step in taken} - {REJECTED, REPEATED})
    cause = (
        f"A loop of {' and '.join(names[:5])}"
        if names
        else f"The replies of {agent_of(session, records[0])} repeat"
    )
    finding = about(session, records, _describe(taken), examples, command, cause)
    spent = list(calls)
    for sub_agent in (sub for member in {one.chat for one in loop} for sub in member.sub_agents):
        if any(record.start_us <= sub_agent.record.start_us <= record.end_us for record in records):
            spent += [call for member in sub_agent.family() for call in member.calls]
    finding.cost_usd, finding.ms = cost_of(spent), time_of(session, [*calls, *records])
    if not chat.has_calls and chat.record.estimated_cost_usd:
        finding.cost_usd, finding.estimated = (
            chat.record.estimated_cost_usd * len(loop) / chat.tool_count,
            True,
        )
    return finding


def _calls_for(loop: Loop) -> list[CallRecord]:
    """The calls that asked for its steps, and the one that read the last result."""
    calls = []
    for one in loop:
        after = bisect.bisect(one.chat.calls, one.record.start_us, key=lambda call: call.start_us)
        calls += one.chat.calls[max(0, after - 1) : after + (one is loop[-1])]
    return list(dict.fromkeys(calls))


def _describe(loop: Sequence[Step]) -> str:
    if not (ran := [step for step in loop if step.name not in (REJECTED, REPEATED)]):
        if all(step.name == REJECTED for step in loop):
            return f"the program rejected the model's reply {times(len(loop))}, for its format"
        return f"the model repeated its replies {times(len(loop))}, and got the same answers"
    names = list(dict.fromkeys(step.name for step in ran))
    last = names[-1] if len(names) <= 5 else "others"
    who = names[0] if len(names) == 1 else f"{', '.join(names[:-1][:4])} and {last}"
    said, vain, forms = (
        f"{who} ran {times(len(ran))}",
        {step.no_result for step in ran},
        len({s.signature for s in ran}),
    )
    if None not in vain:
        outcome = (
            "failed"
            if vain == {"failed"}
            else "failed or found nothing"
            if "failed" in vain
            else "found nothing"
        )
        return f"{said} and {outcome} each time"
    if (
        forms > 1
        and all(step.words is not None for step in ran)
        and len({step.action for step in ran}) == len(ran)
    ):
        return f"{said} and each time took back the edit before"
    if forms == 1:
        return f"{said} with the same arguments and the same result"
    if any(vain) and 2 * forms > len(ran):
        return f"{said} and brought nothing new"
    return f"{said} in a cycle of {forms} calls with the same results"


def _quote(taken: Taken) -> str:
    if not isinstance(tool := taken.record, ToolRecord):
        return f"{excerpt(taken.words[0]) or '(a reply that was not resent)'} -> {excerpt(taken.words[1], 80)}"
    result = tool.error if tool.failed else as_text(tool.result)
    return f"{tool.tool_name}({excerpt(tool.args_json, 80)}) -> {excerpt(result, 80) or 'nothing'}"
