"""Recorded chats as a file of scenarios."""

import functools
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
from otel_agent.protocols import lenient_json
from otel_agent.settings import is_generated_session_id
from otel_agent.spans import Invocation
from otel_agent.store import scores
from otel_agent.store.db.snapshots import Snapshot
from otel_agent.store.read import loading, lookup
from otel_agent.store.read.filters import SCORE, Condition
from otel_agent.store.read.periods import Period
from otel_agent.store.read.ra_h import NO_SESSION

SESSION, HISTORY = "$session", "$history"  # in a turn's input
MAX_REQUESTS = 1000
_TO_DO = "TODO: replace this with what a good answer says"  # which fails until somebody does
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
    is_bad: bool
    complaint: str | None


def of_chat(session: Session, chat: ChatNode) -> Draft:
    return _draft([_request(session, chat, None)], None)


def of_matching(
    store: Snapshot, given: str | None, period: Period, is_bad: bool | None = None
) -> Draft:
    """`given` is a session or a trace. A whole session that the program named is one conversation."""
    is_filtered = bool(period.since or period.until or period.where)
    name = find(store, given) if given or not is_filtered else None
    only = (Condition("session", name),) if name else ()
    period = msgspec.structs.replace(period, where=period.where + only).without_scenarios()
    found = lookup.matching_requests(store, period)
    is_trace = bool(given and name and not name.startswith(given))
    ids = [
        row_id
        for row_id, trace in found.items()
        if not is_trace or (trace or "").startswith(given or "")
    ]
    is_named = (
        name
        and name != NO_SESSION
        and not is_generated_session_id(name)
        and not re.search("@[0-9a-f]{8}$", name)
    )
    conversation = name if is_named and not is_trace and not is_filtered else None
    return of_chats(
        store, ids, conversation, asks_for_low_scores(period.where) if is_bad is None else is_bad
    )


def asks_for_low_scores(where: Sequence[Condition]) -> bool | None:
    is_low = (
        one.comparison[0] == "<" or one.value.lower() in ("0", "false")
        for one in where
        if one.name.startswith(SCORE)
    )
    return any(is_low) or None


def of_chats(
    store: Snapshot, ids: Sequence[int], conversation: str | None, is_bad: bool | None
) -> Draft:
    """Of the requests that they belong to. Without `is_bad`, each one's scores tell."""
    if len(ids) > MAX_REQUESTS:
        raise NotFound(
            f"More than {MAX_REQUESTS:,} chats match, which is the limit. Narrow the filter."
        )
    requests = {}
    for row_id in ids:
        session = Session(store, "", loading.read_request(store, row_id))
        *_, root = next(chat for chat in session.chats if chat.record.id == row_id).ancestors()
        requests[root.record.id] = _request(session, root, is_bad)
    return _draft(list(requests.values()), conversation)


def _request(session: Session, chat: ChatNode, is_bad: bool | None) -> _Request:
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
    rated = scores.of_chats(session.store, [record.id]).get(record.id, [])
    telling = [one for one in rated if one.name == "thumbs"] or rated
    is_bad = any(one.value == 0 for one in telling) if is_bad is None else is_bad
    if is_bad:
        # What it did was wrong, so it is no model for the next try. A live answer is never redacted.
        said = max(re.split(r"\[REDACTED:[^]]*]", record.assistant_message or ""), key=len).strip()[
            :200
        ]
        expectations = {"answer_not_contains": [said]} if said else {"answer_contains": [_TO_DO]}
    called = lenient_json.decode_as(_INVOCATION, record.invocation_json or "null") or Invocation(
        message=""
    )
    complaint = next(
        (f"{one.name}: {excerpt(one.comment, 200)}" for one in telling if one.comment and is_bad),
        None,
    )
    return _Request(chat, called, expectations | {"no_findings": True}, is_bad, complaint)


def _input(request: _Request, session: str | None = None) -> Any:
    """None if it was not recorded."""
    called, message = request.called, request.chat.record.user_message
    if called.message == "":
        return message
    given = {called.message: message} if called.message else {}
    return given | {
        name: SESSION if session and one == session else one
        for name, one in called.arguments.items()
    }


def _draft(requests: list[_Request], conversation: str | None) -> Draft:
    import yaml

    usable = [one for one in requests if _input(one) is not None]
    if not usable:
        raise NotFound(
            "No chat matches." if not requests else "The text of these chats was not recorded."
        )
    targets = Counter(one.called.target for one in usable)
    target, scenarios = next((name for name, _ in targets.most_common() if name), None), []
    if conversation and usable[1:] and len(targets) == 1:
        turns = [
            {"input": _input(one, conversation), "expectations": one.expectations} for one in usable
        ]
        scenarios.append({"id": _id(conversation), "turns": turns})
    else:
        taken: Counter[str] = Counter()
        for one in usable:
            taken[name := _id(one.chat.record.user_message or "")] += 1
            own = {"target": one.called.target} if one.called.target not in (None, target) else {}
            named = {"id": name + f"_{taken[name]}" * (taken[name] > 1)} | own
            scenarios.append(named | {"input": _input(one), "expectations": one.expectations})
    notes = []
    if bad := sum(one.is_bad for one in usable):
        notes.append(
            f"{bad:,} of {count(len(usable), 'chat')} counted as bad, so a scenario fails on the same answer."
        )
    if left_out := len(requests) - len(usable):
        notes.append(f"Left out: {count(left_out, 'chat')} whose text was not recorded.")
    if None in targets:
        notes.append(
            "The function behind some chats is not known. Set a target, or give evals --target or --url."
        )
    if missing := dict.fromkeys(
        name for one in usable for name in one.called.left_out if name.isidentifier()
    ):
        notes.append(
            f"These arguments were not recorded, so add them to the inputs: {', '.join(missing)}."
        )
    document = {"dataset_id": _id(usable[0].chat.record.helper_name or "")} | (
        {"target": target} if target else {}
    )
    dumper = type("Dumper", (yaml.SafeDumper,), {})
    dumper.ignore_aliases = lambda *_: True  # type: ignore[attr-defined]
    dumper.add_representer(str, _as_text)  # type: ignore[attr-defined]
    dump: Any = functools.partial(
        yaml.dump, Dumper=dumper, allow_unicode=True, sort_keys=False, width=1 << 20
    )
    # A user's words go in a comment, so that a run does not store them where `forget` would not look.
    complaints = [one.complaint for one in usable] if len(scenarios) == len(usable) else [None]
    parts = [*map(_comment, notes), dump(document), "scenarios:\n"]
    parts += (_comment(said) + dump([one]) for said, one in zip(complaints, scenarios, strict=True))
    return Draft("".join(parts), len(scenarios), notes)


def _comment(text: str | None) -> str:
    return (
        f"# {''.join(letter if letter.isprintable() else ' ' for letter in text)}\n" if text else ""
    )


def _as_text(dumper: Any, text: str) -> Any:
    """In quotes unless it is simple, so that it is never taken for a slip, and holds nothing that a terminal obeys."""
    is_simple = re.fullmatch(r"[\w$][\w .:?'-]*", text) and not re.fullmatch(r"[\d.eE+-]+", text)
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, None if is_simple else '"')


def _id(text: str) -> str:
    return "-".join(re.findall(r"[^\W_]+", text[:200].lower())[:6])[:60] or "chat"
