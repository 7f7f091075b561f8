"""The store as a user sees it: through plain sqlite3."""

import contextlib
import sqlite3
from pathlib import Path
from types import SimpleNamespace

from otel_agent.base.compression import zstd
from otel_agent.store.db.database import open_database
from otel_agent.store.read import contents
from support.flushing import flush


class Store:
    def __init__(self, path):
        self.path = Path(path)
        self.address = str(path)

    def connect(self):
        return contextlib.closing(sqlite3.connect(self.path, isolation_level=None))

    def query(self, sql, *parameters):
        """Run SQL once all spans are stored. The rows have their columns as attributes."""
        flush()
        assert self.path.exists()
        with self.connect() as connection:
            connection.row_factory = sqlite3.Row
            return [SimpleNamespace(**row) for row in connection.execute(sql, parameters)]

    def chats(self):
        return self.query("SELECT * FROM llm_chats ORDER BY id")

    def calls(self):
        return self.query("SELECT * FROM llm_calls ORDER BY id")

    def tools(self):
        return self.query("SELECT * FROM tool_calls ORDER BY id")

    def only_chat(self):
        (chat,) = self.chats()
        return chat

    def only_call(self):
        (call,) = self.calls()
        return call

    def only_tool(self):
        (tool,) = self.tools()
        return tool

    def bodies(self, call):
        """Return a call's request body and its response body."""

        def read(connection):
            request = contents.read_request_body(connection, call)
            response = contents.read_body(connection, call.response_body_id)
            return request, response

        with open_database(self.address) as database:
            return database.read(read)

    def dump(self):
        with self.connect() as connection:
            return list(connection.iterdump())

    def every_byte(self):
        """Return the bytes of the file and its log, and every body in them decompressed."""
        unpacked = [zstd.decompress(row.zstd) for row in self.query("SELECT zstd FROM bodies")]
        files = [
            path.read_bytes()
            for path in self.path.parent.glob(self.path.name + "*")
            if "-shm" not in path.name
        ]
        return b"\n".join([*files, *unpacked])


def tokens(row):
    """Return a row's input, output, cache read, cache write and reasoning tokens."""
    return (
        row.input_tokens,
        row.output_tokens,
        row.cache_read_tokens,
        row.cache_write_tokens,
        row.reasoning_tokens,
    )
