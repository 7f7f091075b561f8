"""Keep what the exporter logs about our batches out of the program's log, and read it ourselves.

The exporter logs every retry, and its log is the only place that says why a batch failed. The
program may have an exporter of its own, whose records pass as usual.
"""

import contextlib
import enum
import http.client
import logging
from collections.abc import Iterator
from contextvars import ContextVar

_ENCODER_LOGGER = "opentelemetry.exporter.otlp.proto.common._internal"
_HEADER_PARSER_LOGGER = "opentelemetry.util.re"
_LOGGERS = (
    _ENCODER_LOGGER,
    _HEADER_PARSER_LOGGER,
    "opentelemetry.exporter.otlp.proto.grpc.exporter",
    "opentelemetry.exporter.otlp.proto.http._common",
    "opentelemetry.exporter.otlp.proto.http.trace_exporter",
    "urllib3.connectionpool",
)


class ExporterLog:
    """The records that were logged during one export."""

    def __init__(self) -> None:
        self.records: list[logging.LogRecord] = []

    @property
    def dropped_an_attribute(self) -> bool:
        return any(record.name == _ENCODER_LOGGER for record in self.records)

    @property
    def dropped_a_header(self) -> bool:
        return any(record.name == _HEADER_PARSER_LOGGER for record in self.records)

    def cause_of_failure(self) -> str:
        """Return the last status or type of error that the exporter logged, such as "HTTP 401".

        A message's own text is never used, since it can quote the headers or the URL.
        """
        problems = [record for record in self.records if record.levelno >= logging.WARNING]
        for record in reversed(problems):
            for argument in record.args or ():
                cause = _as_cause(argument)
                if cause:
                    return cause
        if problems:
            return "it timed out, or asked for a longer wait than the timeout allows"
        return "the exporter's log is switched off, so the cause is unknown"


def _as_cause(argument: object) -> str | None:
    """Name the error or the status that a log record's argument holds, if it holds one."""
    if isinstance(argument, BaseException):
        return type(argument).__name__
    if isinstance(argument, int):
        return f"HTTP {argument}"
    if isinstance(argument, enum.Enum):  # gRPC's status code
        return argument.name
    if argument in http.client.responses.values():  # such as "Service Unavailable"
        return str(argument)
    return None


_current: ContextVar[ExporterLog | None] = ContextVar("otel_agent.exporter_log", default=None)


@contextlib.contextmanager
def captured() -> Iterator[ExporterLog]:
    """Collect what the exporter logs inside the block, in place of logging it."""
    for name in _LOGGERS:
        filters = logging.getLogger(name).filters
        if _capture not in filters:
            filters.insert(0, _capture)  # before the exporter's own, which drops repeated records
    log = ExporterLog()
    token = _current.set(log)
    try:
        yield log
    finally:
        _current.reset(token)


def _capture(record: logging.LogRecord) -> bool:
    """Take the record if it comes from an export of ours. Return whether to log it as usual."""
    log = _current.get()
    if log is None:
        return True
    log.records.append(record)
    return False
