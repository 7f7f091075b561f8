"""Drafting a file of scenarios from recorded chats."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Struct

from otel_agent.analysis.findings.about_loops import loops_in
from otel_agent.analysis.reports.violations import measure
from otel_agent.analysis.session.tree import ChatNode, NotFound, Session, find
from otel_agent.analysis.words import count, excerpt
from otel_agent.evals.dataset import SESSION_PLACEHOLDER
from otel_agent.protocols import lenient_json
from otel_agent.settings import is_generated_session_id
from otel_agent.spans import Invocation
from otel_agent.store import scores
from otel_agent.store.db.snapshots import Snapshot
from otel_agent.store.read import loading, lookup
from otel_agent.store.read.filters import SCORE, Condition
from otel_agent.store.read.periods import Period
from otel_agent.store.read.ra_h import NO_SESSION

MAX_REQUESTS = 1000
_HEADROOM = 1.5  # over what a chat used, since a model does not do the same each time
_MAX_QUOTED_CHARACTERS = 200
_MAX_ID_SOURCE_CHARACTERS = 200
_MAX_ID_WORDS = 6
_MAX_ID_CHARACTERS = 60
_TO_DO = "TODO: replace this with what a good answer says"  # which fails until somebody does

_INVOCATION_DECODER = msgspec.json.Decoder(Invocation)
_REDACTION = re.compile(r"\[REDACTED:[^]]*]")  # "[REDACTED:openai]"
_RECEIVER_SUFFIX = re.compile("@[0-9a-f]{8}$")  # the receiver names sessions like "shop@1f2e3d4c"
_WORD = re.compile(r"[^\W_]+")


class Draft(Struct):
    """A file of scenarios that has yet to be saved."""

    yaml: str
    scenario_count: int
    notes: list[str]  # what the user still has to do


class _Request(Struct):
    """A recorded request, and what a scenario should expect of it."""

    chat: ChatNode
    invocation: Invocation
    expectations: dict[str, Any]
    is_bad: bool
    complaint: str | None  # the comment on a bad request's score


def of_chat(session: Session, chat: ChatNode) -> Draft:
    """Draft one scenario from one chat."""
    return _draft([_read_request(session, chat, is_bad=None)], conversation=None)


def of_matching(
    store: Snapshot, session_or_trace: str | None, period: Period, *, is_bad: bool | None = None
) -> Draft:
    """Draft scenarios from the requests of a session, a trace or a period.

    With none of these, it takes the latest session. A whole session that the program named becomes
    one conversation.
    """
    is_filtered = bool(period.since or period.until or period.where)
    session_id = None
    if session_or_trace or not is_filtered:
        session_id = find(store, session_or_trace)
    if session_id:
        where = (*period.where, Condition("session", session_id))
        period = msgspec.structs.replace(period, where=where)
    period = period.without_scenarios()
    trace_ids = lookup.matching_requests(store, period)  # by the row id of the chat

    chat_ids = list(trace_ids)
    conversation = None
    if session_or_trace and session_id and not session_id.startswith(session_or_trace):
        trace_prefix = session_or_trace
        chat_ids = [
            chat_id for chat_id in chat_ids if (trace_ids[chat_id] or "").startswith(trace_prefix)
        ]
    elif session_id and _was_named_by_the_program(session_id) and not is_filtered:
        conversation = session_id

    if is_bad is None and asks_for_low_scores(period.where):
        is_bad = True
    return of_chats(store, chat_ids, conversation=conversation, is_bad=is_bad)


def _was_named_by_the_program(session_id: str) -> bool:
    return (
        session_id != NO_SESSION
        and not is_generated_session_id(session_id)
        and not _RECEIVER_SUFFIX.search(session_id)
    )


def asks_for_low_scores(where: Sequence[Condition]) -> bool:
    """Return whether a filter picks bad chats, as `score:thumbs=0` and `score:helpful<0.5` do."""
    for condition in where:
        if not condition.name.startswith(SCORE):
            continue
        if condition.comparison.startswith("<") or condition.value.lower() in ("0", "false"):
            return True
    return False


def of_chats(
    store: Snapshot,
    chat_ids: Sequence[int],
    *,
    conversation: str | None = None,
    is_bad: bool | None = None,
) -> Draft:
    """Draft scenarios from the requests that some chats belong to.

    `conversation` is the id of a session whose requests should become the turns of one scenario.
    If `is_bad` is None, each request's scores decide whether it is bad.
    """
    if len(chat_ids) > MAX_REQUESTS:
        raise NotFound(
            f"More than {MAX_REQUESTS:,} chats match, which is the limit. Narrow the filter."
        )
    requests = {}
    for chat_id in chat_ids:
        session = Session(store, "", loading.read_request(store, chat_id))
        chat = next(chat for chat in session.chats if chat.record.id == chat_id)
        *_, root = chat.ancestors()
        requests[root.record.id] = _read_request(session, root, is_bad)
    return _draft(list(requests.values()), conversation)


def _read_request(session: Session, chat: ChatNode, is_bad: bool | None) -> _Request:
    """Work out how a request was made, whether it was bad, and what to expect of it."""
    record = chat.record
    ratings = _deciding_scores(session, chat)
    if is_bad is None:
        is_bad = any(score.value == 0 for score in ratings)

    complaint = None
    if is_bad:
        expectations = _expect_another_answer(record.assistant_message or "")
        complaint = _first_comment(ratings)
    else:
        expectations = _expect_the_same_work(session, chat)
    expectations["no_findings"] = True

    invocation = lenient_json.decode_as(_INVOCATION_DECODER, record.invocation_json or "null")
    return _Request(
        chat=chat,
        invocation=invocation or Invocation(message=""),
        expectations=expectations,
        is_bad=is_bad,
        complaint=complaint,
    )


def _deciding_scores(session: Session, chat: ChatNode) -> list[scores.Score]:
    """Return the scores that decide whether a chat was bad: its thumbs, or else all of them."""
    chat_id = chat.record.id
    all_scores = scores.of_chats(session.store, [chat_id]).get(chat_id, [])
    thumbs = [score for score in all_scores if score.name == "thumbs"]
    return thumbs or all_scores


def _first_comment(ratings: list[scores.Score]) -> str | None:
    for score in ratings:
        if score.comment:
            return f"{score.name}: {excerpt(score.comment, _MAX_QUOTED_CHARACTERS)}"
    return None


def _expect_the_same_work(session: Session, chat: ChatNode) -> dict[str, Any]:
    """Expect a good chat's tools, and about its number of tool calls and its cost.

    A chat with a loop sets no bounds, since they would allow the loop.
    """
    family = chat.family()
    expectations: dict[str, Any] = {}
    tool_names = []
    for member in family:
        tool_names += [tool.tool_name for tool in member.tools]
    if tool_names:
        expectations["tools_called"] = list(dict.fromkeys(tool_names))
    if any(loops_in(session, [member]) for member in family):
        return expectations

    measured = measure(session, family)
    tool_calls = measured["max_tool_calls"].value or 0
    expectations["max_tool_calls"] = math.ceil(tool_calls * _HEADROOM)
    cost = measured["max_cost_usd"]
    if cost.value and not cost.gap:
        expectations["max_cost_usd"] = float(f"{cost.value * _HEADROOM:.2g}")
    return expectations


def _expect_another_answer(bad_answer: str) -> dict[str, Any]:
    """Expect only that a bad answer is not repeated. What its chat did is no model to follow.

    A live answer is never redacted, so we quote the longest part that has no redaction in it.
    """
    longest_part = max(_REDACTION.split(bad_answer), key=len)
    quote = longest_part.strip()[:_MAX_QUOTED_CHARACTERS]
    if quote:
        return {"answer_not_contains": [quote]}
    return {"answer_contains": [_TO_DO]}


def _scenario_input(request: _Request, conversation: str | None = None) -> Any:
    """Return the input that repeats a request, or None if its text was not recorded.

    An argument that held the id of the `conversation` becomes `$session`.
    """
    invocation = request.invocation
    message = request.chat.record.user_message
    if invocation.message == "":  # the message was the only argument
        return message
    arguments: dict[str, Any] = {}
    if invocation.message:
        arguments[invocation.message] = message
    for name, value in invocation.arguments.items():
        if conversation and value == conversation:
            arguments[name] = SESSION_PLACEHOLDER
        else:
            arguments[name] = value
    return arguments


def _draft(requests: list[_Request], conversation: str | None) -> Draft:
    """Write the file for some requests. Raises NotFound if none of them can be repeated."""
    from otel_agent.evals import draft_yaml  # so that the server starts without PyYAML

    if not requests:
        raise NotFound("No chat matches.")
    requests = [request for request in requests if not _only_prepares(request.chat)]
    if not requests:
        raise NotFound("These chats only made embeddings or the like, so they are no scenarios.")
    usable = [request for request in requests if _scenario_input(request) is not None]
    if not usable:
        raise NotFound("The text of these chats was not recorded.")

    header = {"dataset_id": _as_id(usable[0].chat.record.helper_name or "")}
    main_target = _most_common_target(usable)
    if main_target:
        header["target"] = main_target
    notes = _notes(usable, left_out=len(requests) - len(usable))
    parts = [draft_yaml.comment(note) for note in notes]
    parts += [draft_yaml.dump(header), "scenarios:\n"]

    targets = {request.invocation.target for request in usable}
    if conversation and len(usable) > 1 and len(targets) == 1:
        parts.append(draft_yaml.dump([_conversation_scenario(usable, conversation)]))
        return Draft("".join(parts), scenario_count=1, notes=notes)

    for request, scenario in zip(usable, _separate_scenarios(usable, main_target), strict=True):
        # A user's words go in a comment, or a run would store them where `forget` does not look.
        if request.complaint:
            parts.append(draft_yaml.comment(request.complaint))
        parts.append(draft_yaml.dump([scenario]))
    return Draft("".join(parts), scenario_count=len(usable), notes=notes)


def _only_prepares(chat: ChatNode) -> bool:
    """Whether a request asked no model anything, as when a program indexes its documents."""
    calls = [call for member in chat.family() for call in member.calls]
    is_declared = chat.record.invocation_json is not None
    if is_declared and chat.record.assistant_message:
        return False
    return bool(calls) and not any(call.is_chat for call in calls)


def _most_common_target(requests: list[_Request]) -> str | None:
    targets = Counter(request.invocation.target for request in requests)
    for target, _count in targets.most_common():
        if target:
            return target
    return None


def _conversation_scenario(requests: list[_Request], conversation: str) -> dict[str, Any]:
    """Return one scenario that has a turn for each request."""
    turns = [
        {"input": _scenario_input(request, conversation), "expectations": request.expectations}
        for request in requests
    ]
    return {"id": _as_id(conversation), "turns": turns}


def _separate_scenarios(requests: list[_Request], main_target: str | None) -> list[dict[str, Any]]:
    """Return a scenario for each request, named after its message. Repeated names get a number."""
    scenarios = []
    times_used: Counter[str] = Counter()
    for request in requests:
        scenario_id = _as_id(request.chat.record.user_message or "")
        times_used[scenario_id] += 1
        if times_used[scenario_id] > 1:
            scenario_id += f"_{times_used[scenario_id]}"

        scenario: dict[str, Any] = {"id": scenario_id}
        if request.invocation.target not in (None, main_target):
            scenario["target"] = request.invocation.target
        scenario["input"] = _scenario_input(request)
        scenario["expectations"] = request.expectations
        scenarios.append(scenario)
    return scenarios


def _notes(requests: list[_Request], left_out: int) -> list[str]:
    """Return what the user should know or do before running the draft."""
    notes = []
    bad = [request for request in requests if request.is_bad]
    if bad:
        notes.append(
            f"{len(bad):,} of {count(len(requests), 'chat')} counted as bad, "
            "so a scenario fails on the same answer."
        )
    if left_out:
        notes.append(f"Left out: {count(left_out, 'chat')} whose text was not recorded.")
    if any(request.invocation.target is None for request in requests):
        notes.append(
            "The function behind some chats is not known. "
            "Set a target, or give evals --target or --url."
        )
    missing_arguments = []
    for request in requests:
        missing_arguments += [name for name in request.invocation.left_out if name.isidentifier()]
    if missing_arguments:
        names = ", ".join(dict.fromkeys(missing_arguments))
        notes.append(f"These arguments were not recorded, so add them to the inputs: {names}.")
    return notes


def _as_id(text: str) -> str:
    """Make an id such as `where-is-order-1042` from the first words of a text."""
    words = _WORD.findall(text[:_MAX_ID_SOURCE_CHARACTERS].lower())
    return "-".join(words[:_MAX_ID_WORDS])[:_MAX_ID_CHARACTERS] or "chat"
