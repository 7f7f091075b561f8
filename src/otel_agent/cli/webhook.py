"""Posting alerts, from a thread, so that a slow or dead webhook holds nothing up."""

import queue
import threading
import time

import httpx2
import msgspec

from otel_agent.analysis.reports.alerts import Alert, BudgetAlert
from otel_agent.analysis.words import count
from otel_agent.cli.terminal import Printer

_MAX_WAITING = 10_000
_SECONDS, _FIRST_PAUSE, _MAX_PAUSE = 10, 0.5, 30


class Webhook:
    def __init__(self, url: str) -> None:
        """Its URL is a secret, so no message repeats it."""
        self._url, self._waiting = url, queue.Queue[Alert | BudgetAlert]()
        threading.Thread(target=self._send_all, name="otel-agent webhook", daemon=True).start()

    def post(self, alert: Alert | BudgetAlert) -> None:
        if self._waiting.qsize() < _MAX_WAITING:
            self._waiting.put(alert)
        else:
            _warn(
                f"{_MAX_WAITING:,} alerts wait for the webhook already, so this one is only printed"
            )

    def close(self) -> None:
        if unsent := self._waiting.unfinished_tasks:
            _warn(f"{count(unsent, 'alert')} never reached the webhook")

    def _send_all(self) -> None:
        pause = _FIRST_PAUSE
        while True:
            if trouble := self._send(alert := self._waiting.get()):
                _warn(f"the webhook {trouble}; trying again in {pause:g} s")
                self._waiting.put(
                    alert
                )  # behind the others, in case it is this one that is refused
                time.sleep(pause)
            pause = min(2 * pause, _MAX_PAUSE) if trouble else _FIRST_PAUSE
            self._waiting.task_done()

    def _send(self, alert: Alert | BudgetAlert) -> str | None:
        try:
            with httpx2.stream(
                "POST", self._url, json=msgspec.to_builtins(alert), timeout=_SECONDS
            ) as response:
                pass  # only the status matters, and the body could be of any size
        except httpx2.HTTPError as error:
            return f"did not answer ({type(error).__name__})"
        return None if response.is_success else f"answered {response.status_code}"


def _warn(problem: str) -> None:
    Printer(err=True).say(f"Warning: {problem}.")
