"""A sub-agent has its parent's user and attributes, unless it has its own.

In one process it gets them when it starts. This is for a parent that learns them later, or whose span comes later.
"""

import sqlalchemy as sa

from otel_agent.protocols import lenient_json
from otel_agent.spans import MOST_INHERITED_CHARACTERS
from otel_agent.store.db.rows import Key, Row
from otel_agent.store.db.schema import llm_chats
from otel_agent.store.db.statements import run_for, update

_chats = llm_chats.c
_LABELS = sa.select(*_chats["id", "trace_id", "span_id", "parent_chat_span_id", "user_id", "attributes_json"])


def hand_down(connection: sa.Connection, written: dict[Key, Row]) -> None:
    givers = {key for key, row in written.items() if row.get("user_id") or row.get("attributes_json")}
    takers = {key for key, row in written.items() if row.get("parent_chat_span_id")}
    if not givers and not takers:
        return
    wanted = givers | {(key[0], written[key]["parent_chat_span_id"]) for key in takers}
    found = run_for(connection, _LABELS, _chats.span_id, [span_id for _, span_id in wanted])
    parents = {(row[1], row[2]): tuple(row[4:]) for row in found if (row[1], row[2]) in wanted and any(row[4:])}
    while parents:
        children = run_for(connection, _LABELS, _chats.parent_chat_span_id, [key[1] for key in parents.keys() & givers])
        children += run_for(connection, _LABELS, _chats.span_id, [span_id for _, span_id in takers])
        changed, changes = {}, {}
        for row_id, trace_id, span_id, parent_id, user, attributes in children:
            parents_user, parents_attributes = parents.get((trace_id, parent_id), (None, None))
            if (labels := (user or parents_user, _merged(attributes, parents_attributes))) != (user, attributes):
                changed[trace_id, span_id] = labels
                changes[row_id] = {"user_id": labels[0], "attributes_json": labels[1]}
        update(connection, llm_chats, changes)
        parents, givers, takers = changed, set(changed), set()


def _merged(own_json: str | None, parents_json: str | None) -> str | None:
    own, parents = (lenient_json.obj(lenient_json.decode(one or "{}")) for one in (own_json, parents_json))
    more = {
        name: one for name, one in parents.items() if name not in own and len(str(one)) <= MOST_INHERITED_CHARACTERS
    }
    return lenient_json.encode(own | more) if more else own_json
