"""Reading request and response bodies. Each message is stored once, yet a body comes back exactly.

- `messages` holds the JSON of each message, system prompt and list of tools, under its hash.
- `histories` chains messages. Each link points at the one before, so a call that extends an earlier
  one adds only its new links. The id of a history is that of its last link.
- `bodies` holds responses and frames. A frame is the rest of a request body. It has a control
  character, which JSON cannot hold, in place of the system prompt, the tools and the messages.
"""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from otel_agent.base.compression import zstd
from otel_agent.store.db.schema import bodies, histories, messages
from otel_agent.store.db.statements import among, in_batches

# The marks in a frame
SYSTEM = b"\x01"
TOOLS = b"\x02"
HISTORY = b"\x03"  # there are two, with the separator of the messages between them

# Stored in place of a body that a secret could not be taken out of
WITHHELD = b"[REDACTED:streamed-secret]"

_SELECT_BODY = sa.select(bodies.c.zstd).where(bodies.c.id == sa.bindparam("id"))


class Link(NamedTuple):
    """One message of a history, and the link before it."""

    parent_id: str | None
    message_id: str


def content_id(data: bytes) -> str:
    """Return the id under which a message or a body is stored."""
    return hashlib.sha256(data).hexdigest()[:32]


def link_id(parent_id: str | None, message_id: str) -> str:
    """Return the id of the link that adds a message to the history `parent_id`."""
    return content_id(f"{parent_id or ''}{message_id}".encode())


def read_links(connection: sa.Connection, history_ids: Iterable[str | None]) -> dict[str, Link]:
    """Return every link of these histories, by id."""
    columns = (histories.c.id, histories.c.parent_id, histories.c.message_id)
    chain = sa.select(*columns).where(among(histories.c.id)).cte(recursive=True)
    chain = chain.union(sa.select(*columns).join(chain, histories.c.id == chain.c.parent_id))
    rows = in_batches(connection, sa.select(chain), history_ids)
    return {link: Link(parent_id, message_id) for link, parent_id, message_id in rows}


def read_pieces(
    connection: sa.Connection, calls: Sequence[Any]
) -> tuple[dict[str, Link], dict[str, str]]:
    """Return the links of these calls' histories, and the JSON of all that they sent, both by id.

    The JSON is that of their messages, system prompts and tools.
    """
    links = read_links(connection, (call.history_id for call in calls))
    message_ids = []
    for call in calls:
        message_ids += [call.system_id, call.tools_id]
    message_ids += [link.message_id for link in links.values()]
    query = sa.select(messages.c.id, messages.c.json).where(among(messages.c.id))
    return links, dict(in_batches(connection, query, message_ids))


def read_history(connection: sa.Connection, history_id: str | None) -> list[bytes]:
    """Return the JSON of each message of a history, the oldest first."""
    chain = sa.select(histories).where(histories.c.id == history_id).cte(recursive=True)
    chain = chain.union_all(sa.select(histories).join(chain, histories.c.id == chain.c.parent_id))
    query = (
        sa.select(messages.c.json)
        .join(chain, messages.c.id == chain.c.message_id)
        .order_by(chain.c.length)
    )
    return [text.encode() for text in connection.scalars(query)]


class RequestBodies:
    """Rebuilds the request bodies of some calls, which are rows of `llm_calls`."""

    def __init__(self, connection: sa.Connection, calls: Sequence[Any]) -> None:
        self._links, self._json = read_pieces(connection, calls)
        frame_ids = {call.request_frame_id for call in calls}
        self._frames = {frame_id: read_body(connection, frame_id) for frame_id in frame_ids}

    def body(self, call: Any) -> bytes:
        """Return a call's request body. It is empty if the content was not stored."""
        body = self._frames[call.request_frame_id] or b""
        for mark, part_id in ((SYSTEM, call.system_id), (TOOLS, call.tools_id)):
            if part_id:
                body = body.replace(mark, self._json[part_id].encode())
        if call.history_id and body.count(HISTORY) == 2:
            before, separator, after = body.split(HISTORY)
            body = before + separator.join(self._messages(call.history_id)) + after
        return body

    def _messages(self, history_id: str | None) -> list[bytes]:
        """Return the JSON of each message of a history, the oldest first."""
        newest_first = []
        while history_id:
            link = self._links[history_id]
            newest_first.append(self._json[link.message_id].encode())
            history_id = link.parent_id
        return newest_first[::-1]


def read_request_body(connection: sa.Connection, call: Any) -> bytes | None:
    """Return one call's request body, or None if it was not stored."""
    return RequestBodies(connection, [call]).body(call) or None


def read_body(connection: sa.Connection, body_id: str | None) -> bytes | None:
    """Return a response body or a frame, or None if it was not stored."""
    if not body_id:
        return None
    compressed = connection.scalar(_SELECT_BODY, {"id": body_id})
    if compressed is None:
        return None
    return zstd.decompress(compressed)
