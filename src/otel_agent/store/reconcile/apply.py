"""Carrying out a plan of changes to some traces."""

from collections import defaultdict

import sqlalchemy as sa

from otel_agent.base import attributes as attr
from otel_agent.protocols import lenient_json
from otel_agent.store.db.deletion import delete_chats
from otel_agent.store.db.rows import Key, Row, Rows, as_text
from otel_agent.store.db.schema import llm_chats, spans
from otel_agent.store.db.statements import among, in_batches, insert_new, update
from otel_agent.store.read.exchanges import Exchanges
from otel_agent.store.reconcile.changes import AnswerSource, Borrowing, Demotion, Placement, Plan
from otel_agent.store.reconcile.trace_tree import CALL, CHAT, LAYOUTS, TOOL, Kind

# What the copy that counts takes over from a repeat. A group goes as a whole, if the copy lacks its
# first column.
_INHERITED_GROUPS = {
    CALL: [
        [
            *("protocol", "history_id", "system_id", "tools_id", "request_frame_id"),
            *("response_body_id", "tool_requests_json", "cut"),
        ],
        [
            *("output_tokens", "input_tokens", "cache_read_tokens", "cache_write_tokens"),
            *("reasoning_tokens", "estimated_cost_usd", "cache_saved_usd"),
            *("input_price", "cache_read_price", "unpriced"),
        ],
        ["asks_key"],
        ["answers_key"],
        ["asks_text_key"],
        ["answers_text_key"],
        ["finish_reason"],
    ],
    TOOL: [["args_json"], ["result_json"], ["tool_call_id"]],
}
_KEPT_BY_A_REPEAT = (
    *("trace_id", "span_id", "ts", "ts_extra_us", "latency_ms", "latency_extra_us"),
    *("session_id", "user_id", "scope", "error"),
)


def apply_plan(
    connection: sa.Connection, plan: Plan, rows: Rows, unwritten_chats: dict[Key, Row]
) -> dict[Key, Row]:
    """Change the stored steps, and return the columns to set in each chat.

    Chats are left to the writer, which writes each row once, together with its totals.
    """
    chats = plan.chats
    for key, source in plan.answers.items():
        chats[key]["assistant_message"] = _answer_of(connection, source, unwritten_chats)

    for demotion in plan.demotions:
        unwritten_chats.pop(demotion.span.key, None)
        _demote(connection, demotion, plan.placements.get(demotion.span))
    _move_steps(connection, plan)

    renamed = {row_id: {"span_id": heir} for row_id, heir in plan.renamed_stand_ins.items()}
    update(connection, llm_chats, renamed)
    delete_chats(connection, plan.emptied_stand_ins)

    exchanges = Exchanges(connection, rows)
    for borrowing in plan.borrowings:
        for role, message in _borrowed_messages(exchanges, borrowing).items():
            if message and role in borrowing.roles:
                chats[borrowing.chat][f"{role}_message"] = as_text(rows.redact(message))
    return chats


def _answer_of(
    connection: sa.Connection, source: AnswerSource, unwritten_chats: dict[Key, Row]
) -> str | None:
    if source.key in unwritten_chats:
        return unwritten_chats[source.key].get("assistant_message")
    query = sa.select(llm_chats.c.assistant_message).where(llm_chats.c.id == source.row_id)
    answer: str | None = connection.scalar(query)
    return answer


def _demote(connection: sa.Connection, demotion: Demotion, placement: Placement | None) -> None:
    """Move a repeat from its own table to that of plain spans."""
    span, kind, row_id, heir_id = demotion
    table = LAYOUTS[kind].table
    if row_id and heir_id:
        _inherit(connection, kind, repeat_id=row_id, heir_id=heir_id)
    if row_id and kind is CHAT:
        delete_chats(connection, [row_id])
    elif row_id:
        connection.execute(table.delete().where(table.c.id == row_id))

    marks = {attr.REPEATS_CALL: True}
    if span.has_no_span:
        marks[attr.INFERRED] = True
    row = {name: getattr(span, name) for name in _KEPT_BY_A_REPEAT} | {
        "name": span.name or "agent",
        "kind": "other",
        "parent_span_id": span.parent,
        "attributes_json": lenient_json.encode(marks),
    }
    if placement:
        row |= placement._asdict()
    insert_new(connection, spans, [row])


def _inherit(connection: sa.Connection, kind: Kind, *, repeat_id: int, heir_id: int) -> None:
    table = LAYOUTS[kind].table
    both = in_batches(connection, sa.select(table).where(among(table.c.id)), (repeat_id, heir_id))
    by_id = {row.id: row._mapping for row in both}
    repeat = by_id[repeat_id]
    heir = by_id[heir_id]
    has_lost_its_usage = heir.get("cut") and heir["output_tokens"] is None
    values: Row = {}
    for group in _INHERITED_GROUPS.get(kind, ()):
        if repeat[group[0]] is not None and (heir[group[0]] is None or has_lost_its_usage):
            values |= {name: repeat[name] for name in group}
    if values:
        update(connection, table, {heir_id: values})


def _move_steps(connection: sa.Connection, plan: Plan) -> None:
    moves: dict[Kind, dict[int, Row]] = defaultdict(dict)
    for step, placement in plan.placements.items():
        if step.id is not None:  # otherwise it was demoted, and has been stored in its place
            chat_column = LAYOUTS[step.kind].chat
            columns = {chat_column: placement.chat_span_id, "session_id": placement.session_id}
            moves[step.kind][step.id] = columns
    for kind, by_id in moves.items():
        update(connection, LAYOUTS[kind].table, by_id)


def _borrowed_messages(exchanges: Exchanges, borrowing: Borrowing) -> dict[str, str | None]:
    """Return the first call's prompts, and the answer of the last call that has one, by role."""
    messages: dict[str, str | None] = {}
    request = exchanges.request(borrowing.first_call.key, borrowing.first_call.id)
    if request:
        messages["system"] = request.system_text()
        messages["user"] = request.newest_user_text()
    for call in borrowing.last_calls:
        messages["assistant"] = exchanges.response(call.key, call.id).text
        if messages["assistant"]:
            break
    return messages
