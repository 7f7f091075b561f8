"""Giving a sub-agent its parent's user and attributes, unless it has its own.

Within one process, a sub-agent gets them when it starts. This module is for a parent that learns
them later, or whose span is written later.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

import sqlalchemy as sa

from otel_agent.protocols import lenient_json
from otel_agent.spans import MAX_INHERITED_CHARACTERS
from otel_agent.store.db.rows import Key, Row
from otel_agent.store.db.schema import llm_chats
from otel_agent.store.db.statements import execute_for_values, update


class Labels(NamedTuple):
    """What a chat hands down to its sub-agents."""

    user_id: str | None
    attributes_json: str | None


_NO_LABELS = Labels(user_id=None, attributes_json=None)

_chats = llm_chats.c
_SELECT_LABELS = sa.select(
    _chats.id,
    _chats.trace_id,
    _chats.span_id,
    _chats.parent_chat_span_id,
    _chats.user_id,
    _chats.attributes_json,
)


def labels_of(connection: sa.Connection, chats: Collection[Key]) -> dict[Key, Labels]:
    """Return the stored labels of each of these chats that has any."""
    if not chats:
        return {}
    rows = _select_by(connection, _chats.span_id, chats)
    labels = {}
    for _, trace_id, span_id, _, user_id, attributes_json in rows:
        if (trace_id, span_id) in chats and (user_id or attributes_json):
            labels[trace_id, span_id] = Labels(user_id, attributes_json)
    return labels


def chats_with_labels(written: dict[Key, Row]) -> set[Key]:
    """Return the chats whose rows set a user or attributes."""
    return {key for key, row in written.items() if row.get("user_id") or row.get("attributes_json")}


def hand_down(
    connection: sa.Connection, written: dict[Key, Row], before: dict[Key, Labels]
) -> None:
    """Pass labels from the chats just written to their sub-agents, and to them from their parents.

    `before` has the labels that the written chats had until now. A sub-agent with the same value
    is taken to have inherited it, and so gets the new one.
    """
    labelled = chats_with_labels(written)
    sub_agents = {key for key, row in written.items() if row.get("parent_chat_span_id")}
    their_parents = {
        (trace_id, written[trace_id, span_id]["parent_chat_span_id"])
        for trace_id, span_id in sub_agents
    }
    parents = labels_of(connection, labelled | their_parents)

    # Each round goes one level down, to the sub-agents of the chats that the last round changed.
    while parents:
        children = _select_by(connection, _chats.parent_chat_span_id, parents.keys() & labelled)
        children += _select_by(connection, _chats.span_id, sub_agents)
        changes = _update_children(connection, children, parents, before)
        parents = changes.new
        before = changes.old
        labelled = set(changes.new)
        sub_agents = set()


class _Changes(NamedTuple):
    """The labels of the chats that have changed."""

    old: dict[Key, Labels]
    new: dict[Key, Labels]


def _select_by(
    connection: sa.Connection, column: sa.Column[Any], keys: Collection[Key]
) -> list[Any]:
    """Return the rows of `_SELECT_LABELS` that have the span id of one of `keys` in `column`."""
    return execute_for_values(connection, _SELECT_LABELS, column, [span_id for _, span_id in keys])


def _update_children(
    connection: sa.Connection,
    children: list[Any],
    parents_now: dict[Key, Labels],
    parents_before: dict[Key, Labels],
) -> _Changes:
    """Give each of these sub-agents what it inherits from its parent."""
    changes = _Changes(old={}, new={})
    updates = {}
    for row_id, trace_id, span_id, parent_span_id, user_id, attributes_json in children:
        own = Labels(user_id, attributes_json)
        now = parents_now.get((trace_id, parent_span_id), _NO_LABELS)
        before = parents_before.get((trace_id, parent_span_id), _NO_LABELS)
        labels = Labels(_inherit_user(own, now, before), _inherit_attributes(own, now, before))
        if labels != own:
            changes.old[trace_id, span_id] = own
            changes.new[trace_id, span_id] = labels
            updates[row_id] = labels._asdict()
    update(connection, llm_chats, updates)
    return changes


def _inherit_user(own: Labels, parent_now: Labels, parent_before: Labels) -> str | None:
    """Return a sub-agent's user: the one that it named itself, or else its parent's."""
    has_its_own = own.user_id not in (None, parent_before.user_id)
    if has_its_own:
        return own.user_id
    return parent_now.user_id or own.user_id


def _inherit_attributes(own: Labels, parent_now: Labels, parent_before: Labels) -> str | None:
    """Return a sub-agent's attributes as JSON, with its parent's where it set none itself."""
    attributes = _attributes(own)
    before = _attributes(parent_before)
    inherited = {}
    for name, value in _attributes(parent_now).items():
        if name in attributes:
            was_inherited = name in before and before[name] == attributes[name]
            if not was_inherited or attributes[name] == value:
                continue
        if len(str(value)) <= MAX_INHERITED_CHARACTERS:
            inherited[name] = value
    if not inherited:
        return own.attributes_json
    return lenient_json.encode(attributes | inherited)


def _attributes(labels: Labels) -> lenient_json.Object:
    return lenient_json.obj(lenient_json.decode(labels.attributes_json or "{}"))
