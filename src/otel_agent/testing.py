"""What the `agent_trace` fixture gives a test."""

import contextlib
import dataclasses
import io
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from otel_agent import bootstrap, settings
from otel_agent.analysis.findings import diagnose
from otel_agent.analysis.reports import violations
from otel_agent.analysis.reports.report import report
from otel_agent.analysis.session.tree import Session
from otel_agent.cli.receipt import show_receipt
from otel_agent.cli.terminal import Printer
from otel_agent.evals.recorded_trace import RecordedTrace
from otel_agent.rules.limits import Limits, maxima
from otel_agent.store.db.snapshots import snapshot_or_empty
from otel_agent.store.read import loading, sessions
from otel_agent.tracing import state


class AgentTrace(RecordedTrace):
    """What one test has recorded so far. `db` is the path of the test's own store."""

    def __init__(self, db: Path, limits: Limits) -> None:
        super().__init__(open_session=self._read_store)
        self.db = db
        self._limits = limits

    @contextlib.contextmanager
    def _read_store(self) -> Iterator[Session]:
        """Flush what the test has recorded, and read all of it as one session."""
        if not bootstrap.flush():
            raise RuntimeError(f"the trace could not be written to {self.db}")
        with snapshot_or_empty(str(self.db)) as store:
            yield Session(store, sessions.latest(store) or "", loading.read_everything(store))

    def _limit_violation(self) -> str | None:
        """Describe the first way in which the test broke its `agent_limits`, or return None.

        A test can break them and still pass: it may have caught the exception, or its last call may
        have gone over.
        """
        if self._limits.warn_only or not maxima(self._limits):
            return None
        with self._read_store() as session:
            result = violations.check(session, self._limits, None, ["limited"])
        for violation in result.offences:
            if violation.kind != "empty":  # a test need not record anything
                return f"agent_limits: {violation.message}"
        return None

    @property
    def receipt(self) -> str:
        """The text that a failed test prints."""
        with self._read_store() as session, contextlib.redirect_stdout(io.StringIO()) as output:
            out = Printer()
            session_report = report(session)
            if session_report.chats:
                show_receipt(out, session_report.chats, session_report)
            else:
                out.say("Nothing was recorded.")
            for finding in diagnose(session, "test").findings:
                out.say(f"{finding.kind}, {finding.message}", "! ")
            out.write(f"next: otel-agent serve --db {shlex.quote(str(self.db))}")
        return output.getvalue()


def limits_of(marker: Any) -> dict[str, Any]:
    """Return the limits that an `agent_limits` marker sets, as a `Limits` or as its keywords."""
    arguments = {}
    for limits in marker.args:
        for name, value in dataclasses.asdict(limits).items():
            if value is not None:
                arguments[name] = value
    return arguments | dict(marker.kwargs)


@contextlib.contextmanager
def recording(db: Path, limits: dict[str, Any]) -> Iterator[AgentTrace]:
    """Record into a test's own store, under the test's limits as well as the program's."""
    if settings.sdk_disabled():
        raise RuntimeError("OTEL_SDK_DISABLED is true, so agent_trace would be empty; unset it")
    test_settings = settings.load({"db": db}, outputs=False)
    test_settings.own_limits = None
    if state.active:
        test_settings.own_limits = state.active.settings.own_limits
    test_settings.test_limits = Limits(**limits)
    with bootstrap.separate_recording(test_settings):
        yield AgentTrace(db, test_settings.test_limits)
