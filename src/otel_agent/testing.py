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
        super().__init__(self._so_far)
        self.db, self._limits = db, limits

    @contextlib.contextmanager
    def _so_far(self) -> Iterator[Session]:
        if not bootstrap.flush():
            raise RuntimeError(f"the trace could not be written to {self.db}")
        with snapshot_or_empty(str(self.db)) as store:
            yield Session(store, sessions.latest(store) or "", loading.read_everything(store))

    def _breach(self) -> str | None:
        """The program may have caught the exception, or its last call may have gone over."""
        if self._limits.warn_only or not maxima(self._limits):
            return None
        with self._session() as session:
            found = violations.check(session, self._limits, None, ["limited"]).offences
        return next((f"agent_limits: {one.message}" for one in found if one.kind != "empty"), None)

    @property
    def receipt(self) -> str:
        """The text that a failed test prints."""
        with self._session() as session, contextlib.redirect_stdout(io.StringIO()) as output:
            out, found = Printer(), report(session)
            show_receipt(out, found.chats, found) if found.chats else out.say(
                "Nothing was recorded."
            )
            for finding in diagnose(session, "test").findings:
                out.say(f"{finding.kind}, {finding.message}", "! ")
            out.write(f"next: otel-agent serve --db {shlex.quote(str(self.db))}")
        return output.getvalue()


def limits_of(marker: Any) -> dict[str, Any]:
    """It takes a `Limits`, or its arguments."""
    given = [dataclasses.asdict(limits).items() for limits in marker.args]
    return {name: value for items in given for name, value in items if value is not None} | dict(
        marker.kwargs
    )


@contextlib.contextmanager
def recording(db: Path, limits: dict[str, Any]) -> Iterator[AgentTrace]:
    if settings.sdk_disabled():
        raise RuntimeError("OTEL_SDK_DISABLED is true, so agent_trace would be empty; unset it")
    chosen = settings.load({"db": db}, outputs=False)
    chosen.own_limits = state.active.settings.own_limits if state.active else None
    chosen.test_limits = Limits(**limits)
    with bootstrap.apart(chosen):
        yield AgentTrace(db, chosen.test_limits)
