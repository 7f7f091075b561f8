"""Posts alerts from a thread, so that a slow or dead webhook holds nothing up."""

import email.utils
import html
import math
import queue
import re
import threading
import time
from typing import Any, NamedTuple

import httpx2
import msgspec

from otel_agent.analysis.reports.alerts import Alert, BudgetAlert
from otel_agent.analysis.words import count
from otel_agent.cli.terminal import Printer

_MAX_WAITING = 10_000
_TIMEOUT_SECONDS = 10
_FIRST_PAUSE_SECONDS = 0.5
_MAX_PAUSE_SECONDS = 30
_MAX_RETRY_AFTER_SECONDS = 3600
_PASSING_CLIENT_ERRORS = (408, 425, 429)
_DISCORD_MARKUP = re.compile(r"[\\*_~|`\[\]<>#@]")
_MAX_DISCORD_CHARACTERS = 1500  # it takes 2,000, with the link


class _Failure(NamedTuple):
    description: str
    is_permanent: bool = False
    retry_after_seconds: float = 0


class Webhook:
    """Posts each alert until it is accepted or refused. No message repeats the URL, a secret."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._refused = 0
        self._waiting = queue.Queue[Alert | BudgetAlert]()
        threading.Thread(target=self._send_all, name="otel-agent webhook", daemon=True).start()

    def post(self, alert: Alert | BudgetAlert) -> None:
        """Queue an alert, or warn that the queue is full."""
        if self._waiting.qsize() < _MAX_WAITING:
            self._waiting.put(alert)
        else:
            _warn(
                f"{_MAX_WAITING:,} alerts wait for the webhook already, so this one is only printed"
            )

    def close(self) -> None:
        """Warn of the alerts that have not been sent. It does not wait for them."""
        unsent = self._waiting.unfinished_tasks + self._refused
        if unsent:
            _warn(f"{count(unsent, 'alert')} never reached the webhook")

    def _send_all(self) -> None:
        """Send alerts for ever, and pause twice as long after each failure in a row."""
        backoff = _FIRST_PAUSE_SECONDS
        while True:
            alert = self._waiting.get()
            failure = self._send(alert)
            pause = 0.0
            if failure is None:
                backoff = _FIRST_PAUSE_SECONDS
            elif failure.is_permanent:
                self._refused += 1
                _warn(f"the webhook {failure.description}, so this alert is only printed")
            else:
                pause = max(backoff, failure.retry_after_seconds)
                backoff = min(2 * backoff, _MAX_PAUSE_SECONDS)
                _warn(f"the webhook {failure.description}; trying again in {pause:g} s")
                # It goes behind the others, in case only this one is refused.
                self._waiting.put(alert)
            self._waiting.task_done()
            time.sleep(pause)

    def _send(self, alert: Alert | BudgetAlert) -> _Failure | None:
        """Post one alert. Return what the webhook did wrong, or None if it accepted the alert."""
        body = _payload(alert)
        try:
            with httpx2.stream("POST", self._url, json=body, timeout=_TIMEOUT_SECONDS) as response:
                pass  # only the status matters, and the body could be of any size
        except httpx2.HTTPError as error:
            return _Failure(f"did not answer ({type(error).__name__})")
        if response.is_success:
            return None
        status = response.status_code
        return _Failure(
            f"answered {status}",
            is_permanent=not response.is_server_error and status not in _PASSING_CLIENT_ERRORS,
            retry_after_seconds=_seconds_to_wait(response.headers.get("retry-after", "")),
        )


def _payload(alert: Alert | BudgetAlert) -> dict[str, Any]:
    """Return an alert's fields. Slack shows `text`, and Discord shows `content`."""
    fields: dict[str, Any] = msgspec.to_builtins(alert)
    link = fields.get("link", "")
    words = html.unescape(fields["text"].removesuffix(link))  # which Slack needs escaped
    content = _DISCORD_MARKUP.sub(r"\\\g<0>", words)[:_MAX_DISCORD_CHARACTERS] + link
    return fields | {"content": content, "allowed_mentions": {"parse": []}}


def _seconds_to_wait(retry_after: str) -> float:
    """Read a Retry-After header, which is a number of seconds or a date. It may be empty."""
    try:
        seconds = float(retry_after)
    except ValueError:
        date = email.utils.parsedate_tz(retry_after)
        seconds = math.ceil(email.utils.mktime_tz(date) - time.time()) if date else 0
    return min(seconds, _MAX_RETRY_AFTER_SECONDS) if seconds > 0 else 0


def _warn(problem: str) -> None:
    Printer(err=True).say(f"Warning: {problem}.")
