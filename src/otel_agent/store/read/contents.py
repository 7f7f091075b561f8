"""Request and response bodies, stored so that each message stands once and each body comes back byte for byte.

`messages` holds JSON under its hash. `histories` chains messages, each link pointing at the one before, so a
request that extends an earlier one adds only its new links. The rest of a request is its frame: the body with a
control character, which JSON cannot hold, in place of its system prompt, its tools and its messages.
"""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from otel_agent.base.compression import zstd
from otel_agent.store.db.schema import bodies, histories, messages
from otel_agent.store.db.statements import among, in_batches

SYSTEM, TOOLS, HISTORY = (
    b"\x01",
    b"\x02",
    b"\x03",
)  # two of the last stand around the messages' separator
WITHHELD = (
    b"[REDACTED:streamed-secret]"  # in place of a body that a secret could not be taken out of
)

_BODY = sa.select(bodies.c.zstd).where(bodies.c.id == sa.bindparam("id"))


class Link(NamedTuple):
    parent_id: str | None
    message_id: str


def content_id(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def link_id(parent_id: str | None, message_id: str) -> str:
    return content_id(f"{parent_id or ''}{message_id}".encode())


def read_links(connection: sa.Connection, history_ids: Iterable[str | None]) -> dict[str, Link]:
    """Every link of these histories."""
    columns = (histories.c.id, histories.c.parent_id, histories.c.message_id)
    chain = sa.select(*columns).where(among(histories.c.id)).cte(recursive=True)
    chain = chain.union(sa.select(*columns).join(chain, histories.c.id == chain.c.parent_id))
    return {
        row[0]: Link(row[1], row[2])
        for row in in_batches(connection, sa.select(chain), history_ids)
    }


def read_pieces(
    connection: sa.Connection, calls: Sequence[Any]
) -> tuple[dict[str, Link], dict[str, str]]:
    """The links of these calls' histories, and the JSON of their messages, system prompts and tools, by id."""
    links = read_links(connection, (call.history_id for call in calls))
    ids = [part for call in calls for part in (call.system_id, call.tools_id)]
    ids += [one.message_id for one in links.values()]
    query = sa.select(messages.c.id, messages.c.json).where(among(messages.c.id))
    return links, {row[0]: row[1] for row in in_batches(connection, query, ids)}


def read_history(connection: sa.Connection, history_id: str | None) -> list[bytes]:
    chain = sa.select(histories).where(histories.c.id == history_id).cte(recursive=True)
    chain = chain.union_all(sa.select(histories).join(chain, histories.c.id == chain.c.parent_id))
    query = (
        sa.select(messages.c.json)
        .join(chain, messages.c.id == chain.c.message_id)
        .order_by(chain.c.length)
    )
    return [text.encode() for text in connection.scalars(query)]


class Requests:
    """The pieces of these calls' requests. A call is a row of `llm_calls`."""

    def __init__(self, connection: sa.Connection, calls: Sequence[Any]) -> None:
        self._links, self._json = read_pieces(connection, calls)
        self._frames = {
            frame: read_body(connection, frame)
            for frame in {call.request_frame_id for call in calls}
        }

    def body(self, call: Any) -> bytes:
        """Empty if its content was not stored."""
        body = self._frames[call.request_frame_id] or b""
        for mark, part_id in ((SYSTEM, call.system_id), (TOOLS, call.tools_id)):
            if part_id:
                body = body.replace(mark, self._json[part_id].encode())
        if call.history_id and body.count(HISTORY) == 2:
            link, history = call.history_id, []
            while link:
                link, message_id = self._links[link]
                history.append(self._json[message_id].encode())
            before, separator, after = body.split(HISTORY)
            body = before + separator.join(reversed(history)) + after
        return body


def read_request_body(connection: sa.Connection, call: Any) -> bytes | None:
    return Requests(connection, [call]).body(call) or None


def read_body(connection: sa.Connection, body_id: str | None) -> bytes | None:
    compressed = connection.scalar(_BODY, {"id": body_id}) if body_id else None
    return None if compressed is None else zstd.decompress(compressed)
