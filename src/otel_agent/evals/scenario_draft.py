"""Drafting a file of scenarios from recorded chats."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Struct

from otel_agent.analysis.session.tree import ChatNode, NotFound, Session, find
from otel_agent.analysis.words import count
from otel_agent.evals import draft_request
from otel_agent.evals.dataset import SESSION_PLACEHOLDER
from otel_agent.evals.draft_request import DraftRequest
from otel_agent.settings import is_generated_session_id
from otel_agent.store.db.snapshots import Snapshot
from otel_agent.store.read import loading, lookup
from otel_agent.store.read.filters import SCORE, Condition
from otel_agent.store.read.periods import Period
from otel_agent.store.read.ra_h import NO_SESSION

MAX_REQUESTS = 1000
_MAX_ID_SOURCE_CHARACTERS = 200
_MAX_ID_WORDS = 6
_MAX_ID_CHARACTERS = 60

_RECEIVER_SUFFIX = re.compile("@[0-9a-f]{8}$")  # the receiver names sessions like "shop@1f2e3d4c"
_WORD = re.compile(r"[^\W_]+")


class Draft(Struct):
    """A file of scenarios that has yet to be saved."""

    yaml: str
    scenario_count: int
    notes: list[str]  # what the user still has to do


def of_chat(session: Session, chat: ChatNode) -> Draft:
    """Draft one scenario from one chat."""
    return _draft([draft_request.read(session, chat, is_bad=None)], conversation=None)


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
    period = period.without_tests()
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

    return of_chats(store, chat_ids, where=period.where, conversation=conversation, is_bad=is_bad)


def _was_named_by_the_program(session_id: str) -> bool:
    return (
        session_id != NO_SESSION
        and not is_generated_session_id(session_id)
        and not _RECEIVER_SUFFIX.search(session_id)
    )


def _low_scores_asked_for(where: Sequence[Condition]) -> set[str]:
    """Name the scores by which a filter picks bad chats, as `score:thumbs=0` does."""
    names = set()
    for condition in where:
        is_low = condition.comparison.startswith("<") or condition.value.lower() in ("0", "false")
        if condition.name.startswith(SCORE) and is_low:
            names.add(condition.name.removeprefix(SCORE).strip())
    return names


def of_chats(
    store: Snapshot,
    chat_ids: Sequence[int],
    *,
    where: Sequence[Condition],
    conversation: str | None = None,
    is_bad: bool | None = None,
) -> Draft:
    """Draft scenarios from the requests that some chats belong to.

    `where` are the conditions that chose them. `conversation` is the id of a session whose requests
    should become the turns of one scenario. If `is_bad` is None, the conditions or each request's
    scores decide whether it is bad.
    """
    if len(chat_ids) > MAX_REQUESTS:
        raise NotFound(
            f"More than {MAX_REQUESTS:,} chats match, which is the limit. Narrow the filter."
        )
    low_scores = _low_scores_asked_for(where)
    if is_bad is None and low_scores:
        is_bad = True
    requests = {}
    for chat_id in chat_ids:
        session = Session(store, "", loading.read_request(store, chat_id))
        chat = next(chat for chat in session.chats if chat.record.id == chat_id)
        *_, root = chat.ancestors()
        if low_scores - {score.name for score in draft_request.own_scores(session, root)}:
            continue  # another turn of its trace got that score
        requests[root.record.id] = draft_request.read(session, root, is_bad)
    return _draft(list(requests.values()), conversation)


def _scenario_input(request: DraftRequest, conversation: str | None = None) -> Any:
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


def _draft(requests: list[DraftRequest], conversation: str | None) -> Draft:
    """Write the file for some requests. Raises NotFound if none of them can be repeated."""
    from otel_agent.evals import draft_yaml  # so that the server starts without PyYAML

    if not requests:
        raise NotFound("No chat matches.")
    requests = [request for request in requests if not request.chat.only_prepares]
    if not requests:
        raise NotFound("These chats only made embeddings or the like, so they are no scenarios.")
    usable = [request for request in requests if _scenario_input(request) is not None]
    if not usable:
        raise NotFound("The text of these chats was not recorded.")

    disabled = _without_a_target(usable)
    header = {"dataset_id": _as_id(usable[0].agent or "")}
    # A scenario without a target would fall back on the file's, which is another agent's.
    main_target = None if disabled else _most_common_target(usable)
    if main_target:
        header["target"] = main_target
    notes = _notes(usable, left_out=len(requests) - len(usable), disabled=len(disabled))
    parts = [draft_yaml.comment(note) for note in notes]
    parts += [draft_yaml.dump(header), "scenarios:\n"]

    # People's words go in comments, or a run would store them where `forget` does not look.
    has_one_target = len({request.invocation.target for request in usable}) == 1 and not disabled
    if conversation and len(usable) > 1 and has_one_target:
        parts += map(draft_yaml.comment, _remarks_on_turns(usable))
        parts.append(draft_yaml.dump([_conversation_scenario(usable, conversation)]))
        return Draft("".join(parts), scenario_count=1, notes=notes)

    for request, scenario in zip(usable, _separate_scenarios(usable, main_target), strict=True):
        parts += map(draft_yaml.comment, request.remarks)
        if request.chat in disabled:
            parts.append(draft_yaml.comment(f"The agent is {request.agent or 'unnamed'}."))
            scenario = {"id": scenario["id"], "enabled": False} | scenario
        parts.append(draft_yaml.dump([scenario]))
    return Draft("".join(parts), scenario_count=len(usable), notes=notes)


def _without_a_target(requests: list[DraftRequest]) -> set[ChatNode]:
    """Return the chats whose function is unknown, and that another agent's could be run for.

    If no function is known, the user names one. That is taken to be the commonest agent's.
    """
    unknown = [request for request in requests if request.invocation.target is None]
    if len(unknown) < len(requests):
        return {request.chat for request in unknown}
    main = max(requests, key=lambda request: sum(map(request.has_the_agent_of, requests)))
    return {request.chat for request in requests if not request.has_the_agent_of(main)}


def _remarks_on_turns(requests: list[DraftRequest]) -> list[str]:
    """Return what was said of each turn. Turns that share a trace share its comment."""
    first_turns: dict[str, int] = {}
    for number, request in enumerate(requests, 1):
        for remark in request.remarks:
            first_turns.setdefault(remark, number)
    return [f"turn {number}, {remark}" for remark, number in first_turns.items()]


def _most_common_target(requests: list[DraftRequest]) -> str | None:
    targets = Counter(request.invocation.target for request in requests)
    for target, _count in targets.most_common():
        if target:
            return target
    return None


def _conversation_scenario(requests: list[DraftRequest], conversation: str) -> dict[str, Any]:
    """Return one scenario that has a turn for each request."""
    turns = [
        {"input": _scenario_input(request, conversation), "expectations": request.expectations}
        for request in requests
    ]
    return {"id": _as_id(conversation), "turns": turns}


def _separate_scenarios(
    requests: list[DraftRequest], main_target: str | None
) -> list[dict[str, Any]]:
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


def _notes(requests: list[DraftRequest], *, left_out: int, disabled: int) -> list[str]:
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
    if all(request.invocation.target is None for request in requests):
        notes.append(
            "The function behind these chats is not known. "
            "Set a target, or give evals --target or --url."
        )
    if disabled:
        notes.append(
            f"Disabled: {count(disabled, 'scenario')} whose function is not known, and may be "
            "another. Give each its own target, and enable it."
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
