"""The `otel-agent` command."""

import io
import os
import sys
from typing import Any

import click

from otel_agent.change_log.command import logs
from otel_agent.cli import (
    across_sessions,
    calls,
    check,
    compare,
    doctor,
    events,
    mcp,
    reports,
    run,
    transfer,
    usage,
)
from otel_agent.evals import scoring_commands
from otel_agent.evals.command import evals
from otel_agent.proxy.command import proxy
from otel_agent.server.command import serve

GROUPS = {
    "Record a run": (run.demo, run.run, proxy, doctor.doctor),
    "Find out what happened in it": (
        reports.diagnose,
        reports.report,
        reports.info,
        calls.calls,
        calls.context,
        compare.compare,
    ),
    "Look across runs": (
        serve,
        reports.sessions,
        usage.usage,
        across_sessions.trends,
        events.events,
        logs,
        mcp.mcp,
    ),
    "Keep a problem from coming back": (
        check.check,
        scoring_commands.scenarios,
        evals,
        scoring_commands.judge,
    ),
    "Move or delete sessions": (transfer.export, transfer.import_, transfer.prune, transfer.forget),
}


class _Commands(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, commands in GROUPS.items():
            with formatter.section(title):
                formatter.write_dl(
                    [
                        (f"{command.name:<9}", command.get_short_help_str(200))
                        for command in commands
                    ]
                )

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            return super().invoke(ctx)
        except BrokenPipeError:  # the reader, such as `head`, has what it wanted
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return None


@click.group(
    cls=_Commands,
    commands=[command for commands in GROUPS.values() for command in commands],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="otel-agent")
def main() -> None:
    """Trace LLM agents: every model call and tool call, with tokens and cost.

    Where a command takes a SESSION, give its id, the start of its id, or the start of a trace id. The default is the
    latest session.
    """
