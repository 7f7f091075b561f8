"""A sub-agent has its parent's user and attributes, unless it has its own.

In one process it gets them when it starts. This is for a parent that learns them later, or whose span comes later.
"""

from collections.abc import Collection

import sqlalchemy as sa

from otel_agent.protocols import lenient_json
from otel_agent.spans import MAX_INHERITED_CHARACTERS
from otel_agent.store.db.rows import Key, Row
from otel_agent.store.db.schema import llm_chats
from otel_agent.store.db.statements import execute_for_values, update

Labels = tuple[str | None, str | None]  # the user, and the attributes as JSON

_chats = llm_chats.c
_LABELS = sa.select(
    *_chats["id", "trace_id", "span_id", "parent_chat_span_id", "user_id", "attributes_json"]
)


def labels_of(connection: sa.Connection, chats: Collection[Key]) -> dict[Key, Labels]:
    """Of those that have any."""
    found = (
        execute_for_values(connection, _LABELS, _chats.span_id, [span_id for _, span_id in chats])
        if chats
        else ()
    )
    return {
        (row[1], row[2]): (row[4], row[5])
        for row in found
        if (row[1], row[2]) in chats and any(row[4:])
    }


def givers(written: dict[Key, Row]) -> set[Key]:
    return {key for key, row in written.items() if row.get("user_id") or row.get("attributes_json")}


def hand_down(
    connection: sa.Connection, written: dict[Key, Row], before: dict[Key, Labels]
) -> None:
    """`before` is what the givers had until now. A sub-agent that has the same is taken to have inherited it."""
    giving, taking = (
        givers(written),
        {key for key, row in written.items() if row.get("parent_chat_span_id")},
    )
    parents = labels_of(
        connection, giving | {(key[0], written[key]["parent_chat_span_id"]) for key in taking}
    )
    while parents:
        children = execute_for_values(
            connection,
            _LABELS,
            _chats.parent_chat_span_id,
            [key[1] for key in parents.keys() & giving],
        )
        children += execute_for_values(
            connection, _LABELS, _chats.span_id, [span_id for _, span_id in taking]
        )
        changed, had, changes = {}, {}, {}
        for row_id, trace_id, span_id, parent_id, *own in children:
            new, old = (some.get((trace_id, parent_id), (None, None)) for some in (parents, before))
            user = new[0] or own[0] if own[0] in (None, old[0]) else own[0]
            if (labels := (user, _merged(own[1], new[1], old[1]))) != (own[0], own[1]):
                changed[trace_id, span_id], had[trace_id, span_id] = labels, (own[0], own[1])
                changes[row_id] = {"user_id": labels[0], "attributes_json": labels[1]}
        update(connection, llm_chats, changes)
        parents, before, giving, taking = changed, had, set(changed), set()


def _merged(own_json: str | None, *parents_json: str | None) -> str | None:
    own, new, old = (
        lenient_json.obj(lenient_json.decode(one or "{}")) for one in (own_json, *parents_json)
    )
    taken = {
        name: one
        for name, one in new.items()
        if name not in own or (name in old and old[name] == own[name] != one)
    }
    more = {name: one for name, one in taken.items() if len(str(one)) <= MAX_INHERITED_CHARACTERS}
    return lenient_json.encode(own | more) if more else own_json
