"""Posts alerts from a thread, so that a slow or dead webhook holds nothing up."""

import queue
import threading
import time

import httpx2
import msgspec

from otel_agent.analysis.reports.alerts import Alert, BudgetAlert
from otel_agent.analysis.words import count
from otel_agent.cli.terminal import Printer

_MAX_WAITING = 10_000
_TIMEOUT_SECONDS = 10
_FIRST_PAUSE_SECONDS = 0.5
_MAX_PAUSE_SECONDS = 30


class Webhook:
    """Posts each alert until the webhook accepts it. No message repeats the URL, a secret."""

    def __init__(self, url: str) -> None:
        self._url = url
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
        unsent = self._waiting.unfinished_tasks
        if unsent:
            _warn(f"{count(unsent, 'alert')} never reached the webhook")

    def _send_all(self) -> None:
        """Send alerts for ever, and pause twice as long after each failure in a row."""
        pause = _FIRST_PAUSE_SECONDS
        while True:
            alert = self._waiting.get()
            failure = self._send(alert)
            if failure:
                _warn(f"the webhook {failure}; trying again in {pause:g} s")
                # It goes behind the others, in case only this one is refused.
                self._waiting.put(alert)
                time.sleep(pause)
                pause = min(2 * pause, _MAX_PAUSE_SECONDS)
            else:
                pause = _FIRST_PAUSE_SECONDS
            self._waiting.task_done()

    def _send(self, alert: Alert | BudgetAlert) -> str | None:
        """Post one alert. Return what the webhook did wrong, or None if it accepted the alert."""
        body = msgspec.to_builtins(alert)
        try:
            with httpx2.stream("POST", self._url, json=body, timeout=_TIMEOUT_SECONDS) as response:
                pass  # only the status matters, and the body could be of any size
        except httpx2.HTTPError as error:
            return f"did not answer ({type(error).__name__})"
        if response.is_success:
            return None
        return f"answered {response.status_code}"


def _warn(problem: str) -> None:
    Printer(err=True).say(f"Warning: {problem}.")
