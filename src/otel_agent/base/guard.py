"""Our own log, and the one guard that keeps our failures from the host program."""

import logging
import signal
import sys
import traceback
from collections.abc import Hashable, Mapping
from pathlib import Path
from types import TracebackType

from otel_agent.base.controls import escape_controls
from otel_agent.base.redaction import Redactor

_MAX_WARNINGS = 1000
_MAX_MESSAGE_CHARACTERS = 2000
_LOG_FORMAT = "%(asctime)s %(levelname)s %(name)s: %(message)s"

_root = logging.getLogger("otel_agent")
# An application that logs at DEBUG did not ask for our log as well.
_root.setLevel(logging.WARNING)
_handler: logging.Handler | None = None
_loggers_with_levels: list[logging.Logger] = []
_warned: set[Hashable] = set()


def logger(name: str) -> logging.Logger:
    """Return the logger for one part of otel-agent.

    A message can quote recorded text, so each becomes one line without control characters.
    """
    child = _root.getChild(name)
    child.addFilter(_sanitize_record)
    return child


def _sanitize_record(record: logging.LogRecord) -> bool:
    record.msg = _one_safe_line(record.getMessage())
    record.args = ()
    return True


def _one_safe_line(message: str) -> str:
    return escape_controls(message[:_MAX_MESSAGE_CHARACTERS]).replace("\n", "\\n")


def configure_log(levels: Mapping[str, int], file: Path | None) -> None:
    """Send our log to the file, or else to stderr, and set the level of each named logger.

    With no levels and no file, our warnings go to the application's own log handlers.
    """
    global _handler
    _reset_log()
    if not levels and not file:
        return
    _handler = _open_handler(file)
    _handler.setFormatter(logging.Formatter(_LOG_FORMAT))
    _root.addHandler(_handler)
    _root.propagate = False
    for name, level in levels.items():
        named_logger = logging.getLogger(name)
        _loggers_with_levels.append(named_logger)
        named_logger.setLevel(level)


def _reset_log() -> None:
    """Undo `configure_log`, and forget which warnings were given."""
    global _handler
    if _handler:
        _root.removeHandler(_handler)
        _handler.close()
    _handler = None
    while _loggers_with_levels:
        _loggers_with_levels.pop().setLevel(logging.NOTSET)
    _root.propagate = True
    _root.setLevel(logging.WARNING)
    _warned.clear()


def _open_handler(file: Path | None) -> logging.Handler:
    """Return a handler for the file, or for stderr if there is no file that can be written."""
    if file:
        try:
            return logging.FileHandler(file, encoding="utf-8")
        except OSError as error:
            warn_once(f"cannot write the log file {file}: {error.strerror}")
    return logging.StreamHandler(sys.stderr)


def warn_once(message: str, *, key: Hashable = None) -> None:
    """Log a warning, unless one with the same key was logged. The default key is the message."""
    key = key or message
    if key not in _warned and len(_warned) < _MAX_WARNINGS:
        _warned.add(key)
        _root.warning("otel-agent: %s", _one_safe_line(message))


def report_fault(error: BaseException) -> None:
    """Report a failure of ours, once for each place in the code."""
    frames = traceback.extract_tb(error.__traceback__)
    place = "an unknown place"
    if frames:
        place = f"{Path(frames[-1].filename).name}:{frames[-1].lineno}"
    # The error's message can quote recorded text, so only its type is logged.
    warn_once(
        f"internal {type(error).__name__} at {place}; "
        "the program is unaffected, but the trace may have a gap"
    )
    _root.debug("%s", Redactor().text("".join(frames.format())))


class Refusal(Exception):
    """An error that the program asked for, as by setting a limit. The guard lets it through."""


def _is_from_a_signal_handler(error: Exception) -> bool:
    """Return whether one of the program's signal handlers raised the error.

    A handler, such as one for a time limit, raises into whatever code happens to be running.
    """
    handler_code = set()
    for number in signal.valid_signals():
        handler = signal.getsignal(number)
        function = getattr(handler, "func", handler)  # unwraps a functools.partial
        handler_code.add(getattr(function, "__code__", None))
    return any(frame.f_code in handler_code for frame, _ in traceback.walk_tb(error.__traceback__))


class _Guard:
    """A context manager that turns an exception in our code into one warning."""

    __slots__ = ()

    def __enter__(self) -> None:
        return None

    def __exit__(
        self, kind: type | None, error: BaseException | None, _: TracebackType | None
    ) -> bool:
        if not isinstance(error, Exception):  # no error, or one such as KeyboardInterrupt
            return False
        if isinstance(error, Refusal):
            return False
        if isinstance(error, RecursionError):
            # Near the recursion limit even logging fails. The program is about to get its own
            # RecursionError, which says what is wrong.
            return True
        if _is_from_a_signal_handler(error):
            return False
        report_fault(error)
        return True


# Put `with guard:` around our code wherever the host program calls it, and never around the host's.
guard = _Guard()
