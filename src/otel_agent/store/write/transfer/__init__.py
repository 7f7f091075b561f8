"""Taking a session's rows out of one store, and putting them into another.

`bundle` defines the form in which rows travel. `packing` reads them for an export, and `unpacking`
writes them for an import.
"""

from otel_agent.store.write.transfer.bundle import COLUMNS, REST, TABLES, Bundle
from otel_agent.store.write.transfer.packing import read_rest, read_rows
from otel_agent.store.write.transfer.unpacking import in_memory, unpack, unpack_rest

__all__ = [
    "COLUMNS",
    "REST",
    "TABLES",
    "Bundle",
    "in_memory",
    "read_rest",
    "read_rows",
    "unpack",
    "unpack_rest",
]
