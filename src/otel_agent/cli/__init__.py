"""The `otel-agent` command."""

import io
import os
import sys
from typing import Any

import click

from otel_agent.cli import calls, check, doctor, evals, events, logs, proxy, reports, run, serve, transfer, usage


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            return super().invoke(ctx)
        except BrokenPipeError:  # the reader, such as `head`, has what it wanted
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="otel-agent")
def main() -> None:
    """Trace LLM agents: every model call and tool call, with tokens and cost.

    SESSION is a session's id or the start of it, or of a trace id; by default the latest.
    """


for command in (
    *(run.demo, run.run, serve.serve, proxy.proxy, doctor.doctor),
    *(reports.sessions, reports.report, reports.diagnose, reports.info, calls.context, calls.calls),
    *(check.check, evals.evals),
    *(usage.usage, logs.logs, events.events, transfer.export, transfer.import_, transfer.prune),
):
    main.add_command(command)
