"""Our own log, and the one guard that keeps our failures from the host program."""

import logging
import signal
import sys
import traceback
from collections.abc import Hashable, Mapping
from pathlib import Path
from types import TracebackType

from otel_agent.base.controls import safe
from otel_agent.base.redaction import Redactor

_MAX_WARNINGS = 1000
_MAX_CHARACTERS = 2000

_root = logging.getLogger("otel_agent")
# An application that logs at DEBUG did not ask for our log as well.
_root.setLevel(logging.WARNING)
_handler: logging.Handler | None = None
_adjusted: list[logging.Logger] = []
_warned: set[Hashable] = set()


def logger(name: str) -> logging.Logger:
    """Its messages can quote recorded text, so each is made one line that no terminal obeys."""
    made = _root.getChild(name)
    made.addFilter(_make_plain)
    return made


def _make_plain(record: logging.LogRecord) -> bool:
    record.msg, record.args = _plain(record.getMessage()), ()
    return True


def _plain(message: str) -> str:
    return safe(message[:_MAX_CHARACTERS]).replace("\n", "\\n")


def configure_log(levels: Mapping[str, int], file: Path | None) -> None:
    """Send the log to stderr or a file. With neither argument, warnings go the way of the application's."""
    global _handler
    if _handler:
        _root.removeHandler(_handler)
        _handler.close()
    while _adjusted:
        _adjusted.pop().setLevel(logging.NOTSET)
    _handler, _root.propagate = None, True
    _root.setLevel(logging.WARNING)
    _warned.clear()
    if not levels and not file:
        return
    try:
        _handler = (
            logging.FileHandler(file, encoding="utf-8")
            if file
            else logging.StreamHandler(sys.stderr)
        )
    except OSError as error:
        warn_once(f"cannot write the log file {file}: {error.strerror}")
        _handler = logging.StreamHandler(sys.stderr)
    _handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    _root.addHandler(_handler)
    _root.propagate = False
    for name, level in levels.items():
        _adjusted.append(logging.getLogger(name))
        _adjusted[-1].setLevel(level)


def warn_once(message: str, *, key: Hashable = None) -> None:
    key = key or message
    if key not in _warned and len(_warned) < _MAX_WARNINGS:
        _warned.add(key)
        _root.warning("otel-agent: %s", _plain(message))


def fault(error: BaseException) -> None:
    """Report a failure of ours, once for each place."""
    frames = traceback.extract_tb(error.__traceback__)
    place = (
        f"{Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else "an unknown place"
    )
    # The message can quote recorded text, so only its type is logged.
    warn_once(
        f"internal {type(error).__name__} at {place}; the program is unaffected, but the trace may have a gap"
    )
    _root.debug("%s", Redactor().text("".join(frames.format())))


class Refusal(Exception):
    """What we raise into the program, at its own wish."""


def _is_from_a_signal(error: Exception) -> bool:
    """A handler of the program's, as for a time limit, raises into whatever code happens to run."""
    if isinstance(error, RecursionError):
        return False
    handlers = (signal.getsignal(number) for number in signal.valid_signals())
    codes = {getattr(getattr(handler, "func", handler), "__code__", None) for handler in handlers}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))


class _Guard:
    __slots__ = ()

    def __enter__(self) -> None:
        return None

    def __exit__(
        self, kind: type | None, error: BaseException | None, _: TracebackType | None
    ) -> bool:
        if (
            not isinstance(error, Exception)
            or isinstance(error, Refusal)
            or _is_from_a_signal(error)
        ):
            return False
        # Near the recursion limit even logging fails, and the program's own error is about to say so.
        if not isinstance(error, RecursionError):
            fault(error)
        return True


guard = _Guard()
"""`with guard:` goes around our code wherever the host program calls it, and never around the host's."""
