"""The request and the response of a call, for code that runs while a batch is being written."""

from typing import Any

import sqlalchemy as sa

from otel_agent.protocols import BY_NAME
from otel_agent.protocols.reader import read_response
from otel_agent.protocols.types import Request, Response
from otel_agent.store.db.rows import Key, Rows
from otel_agent.store.db.schema import llm_calls
from otel_agent.store.read import contents

_CALL = sa.select(llm_calls).where(llm_calls.c.id == sa.bindparam("id"))


class Exchanges:
    """Takes a call's content from the batch if it is there, and otherwise from the store."""

    def __init__(self, connection: sa.Connection, batch: Rows) -> None:
        self._connection = connection
        self._batch = batch

    def request(self, key: Key, row_id: int | None) -> Request | None:
        """Return a call's request, or None if its content was not recorded."""
        if key in self._batch.contents:
            return self._batch.contents[key].whole_request()
        call = self._stored(row_id)
        if call.protocol not in BY_NAME:
            return None
        body = contents.read_request_body(self._connection, call)
        return BY_NAME[call.protocol].read_request("", body or b"")

    def response(self, key: Key, row_id: int | None) -> Response:
        """Return a call's response, which is empty if its content was not recorded."""
        if key in self._batch.contents:
            return self._batch.contents[key].response
        call = self._stored(row_id)
        if call.protocol not in BY_NAME:
            return Response()
        body = contents.read_body(self._connection, call.response_body_id)
        return read_response(BY_NAME[call.protocol], body or b"")

    def _stored(self, row_id: int | None) -> Any:
        return self._connection.execute(_CALL, {"id": row_id}).one()
