"""Recorded chats as a file of scenarios."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Struct

from otel_agent.analysis.findings.about_loops import loops_in
from otel_agent.analysis.reports.offences import measure
from otel_agent.analysis.session.tree import ChatNode, NotFound, Session, find
from otel_agent.analysis.words import count, excerpt
from otel_agent.protocols import lenient_json
from otel_agent.settings import is_made_up
from otel_agent.spans import Invocation
from otel_agent.store import scores
from otel_agent.store.db.snapshots import Snapshot
from otel_agent.store.read import sessions
from otel_agent.store.read.filters import Condition, Period
from otel_agent.store.read.records import NO_SESSION

SESSION, HISTORY = "$session", "$history"  # in a turn's input
MOST_REQUESTS = 1000
_ROOM = 1.5  # for a model's moods
_INVOCATION = msgspec.json.Decoder(Invocation)


class Draft(Struct):
    yaml: str
    scenarios: int
    notes: list[str]  # what the user still has to do


class _Request(Struct):
    chat: ChatNode
    called: Invocation
    expectations: dict[str, Any]
    complaint: str | None


def of_chat(session: Session, chat: ChatNode) -> Draft:
    return _draft([_request(session, chat)], None)


def of_matching(store: Snapshot, given: str | None, period: Period) -> Draft:
    """`given` is a session or a trace. A whole session that the program named is one conversation."""
    is_filtered = bool(period.since or period.until or period.where)
    name = find(store, given) if given or not is_filtered else None
    only = (Condition("session", name),) if name else ()
    found = sessions.matching_requests(store, msgspec.structs.replace(period, where=period.where + only))
    is_trace = bool(given and name and not name.startswith(given))
    ids = [row_id for row_id, trace in found if not is_trace or (trace or "").startswith(given or "")]
    is_named = name and name != NO_SESSION and not is_made_up(name) and not re.search("@[0-9a-f]{8}$", name)
    return of_chats(store, ids, name if is_named and not is_trace and not is_filtered else None)


def of_chats(store: Snapshot, ids: Sequence[int], conversation: str | None = None) -> Draft:
    """Of the requests that they belong to."""
    if len(ids) > MOST_REQUESTS:
        raise NotFound(f"More than {MOST_REQUESTS:,} chats match, which is the limit. Narrow the filter.")
    requests = {}
    for row_id in ids:
        session = Session(store, "", sessions.read_request(store, row_id))
        *_, root = next(chat for chat in session.chats if chat.record.id == row_id).ancestors()
        requests[root.record.id] = _request(session, root)
    return _draft(list(requests.values()), conversation)


def _request(session: Session, chat: ChatNode) -> _Request:
    """Its bounds are what it used, with some room. For a chat with a loop those would be no use."""
    family, record = chat.family(), chat.record
    expectations: dict[str, Any] = {}
    if tools := list(dict.fromkeys(tool.tool_name for member in family for tool in member.tools)):
        expectations["tools_called"] = tools
    if not any(loops_in(session, [member]) for member in family):
        measured = measure(session, family)
        expectations["max_tool_calls"] = math.ceil((measured["max_tool_calls"].value or 0) * _ROOM)
        if (cost := measured["max_cost_usd"]).value and not cost.gap:
            expectations["max_cost_usd"] = float(f"{cost.value * _ROOM:.2g}")
    bad = [one for one in scores.read(session.store, [record.trace_id]).get(record.trace_id, ()) if one.value == 0]
    if bad:  # what it did was wrong, so it is no model for the next try
        answer = (record.assistant_message or "").strip()[:200]
        expectations = {"answer_not_contains": [answer]} if answer else {}
    called = lenient_json.decode_as(_INVOCATION, record.invocation_json or "null") or Invocation(message="")
    complaint = next((f"{one.name}: {excerpt(one.comment, 200)}" for one in bad if one.comment), None)
    return _Request(chat, called, expectations | {"no_findings": True}, complaint)


def _input(request: _Request, session: str | None = None) -> Any:
    """None if it was not recorded."""
    called, message = request.called, request.chat.record.user_message
    if called.message == "":
        return message
    given = {called.message: message} if called.message else {}
    return given | {name: SESSION if session and one == session else one for name, one in called.arguments.items()}


def _draft(requests: list[_Request], conversation: str | None) -> Draft:
    import yaml

    usable = [one for one in requests if _input(one) is not None]
    if not usable:
        raise NotFound("No chat matches." if not requests else "The text of these chats was not recorded.")
    targets = Counter(one.called.target for one in usable)
    target, scenarios = next((name for name, _ in targets.most_common() if name), None), []
    if conversation and usable[1:] and len(targets) == 1:
        turns = [{"input": _input(one, conversation), "expectations": one.expectations} for one in usable]
        scenarios.append({"id": _id(conversation), "turns": turns})
    else:
        taken: Counter[str] = Counter()
        for one in usable:
            taken[name := _id(one.chat.record.user_message or "")] += 1
            own = {"name": one.complaint, "target": one.called.target if one.called.target != target else None}
            named = {"id": name + f"_{taken[name]}" * (taken[name] > 1)} | {k: v for k, v in own.items() if v}
            scenarios.append(named | {"input": _input(one), "expectations": one.expectations})
    notes = []
    if left_out := len(requests) - len(usable):
        notes.append(f"Left out: {count(left_out, 'chat')} whose text was not recorded.")
    if None in targets:
        notes.append("The function behind some chats is not known. Set a target, or give evals --target or --url.")
    if missing := dict.fromkeys(name for one in usable for name in one.called.left_out if name.isidentifier()):
        notes.append(f"These arguments were not recorded, so add them to the inputs: {', '.join(missing)}.")
    document = {"dataset_id": _id(usable[0].chat.record.helper_name or "")} | ({"target": target} if target else {})
    dumper = type("Dumper", (yaml.SafeDumper,), {})
    dumper.add_representer(str, _as_text)  # type: ignore[attr-defined]
    text = yaml.dump(
        document | {"scenarios": scenarios}, Dumper=dumper, allow_unicode=True, sort_keys=False, width=1 << 20
    )
    return Draft("".join(f"# {note}\n" for note in notes) + text, len(scenarios), notes)


def _as_text(dumper: Any, text: str) -> Any:
    """In quotes unless it is simple, so that it is never taken for a slip, and holds nothing that a terminal obeys."""
    is_simple = re.fullmatch(r"[\w$][\w .:?'-]*", text) and not re.fullmatch(r"[\d.eE+-]+", text)
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, None if is_simple else '"')


def _id(text: str) -> str:
    return "-".join(re.findall(r"[^\W_]+", text[:200].lower())[:6])[:60] or "chat"
