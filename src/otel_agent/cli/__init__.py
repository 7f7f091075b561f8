"""The `otel-agent` command."""

import io
import os
import sys
from typing import Any

import click

from otel_agent.cli import (
    calls,
    checking,
    doctor,
    evals,
    events,
    explaining,
    keeping,
    logs,
    proxy,
    recording,
    serving,
    usage,
)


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
    *(recording.demo, recording.run, serving.serve, proxy.proxy, doctor.doctor),
    *(explaining.sessions, explaining.report, explaining.diagnose, explaining.info, calls.context, calls.calls),
    *(checking.check, evals.evals),
    *(usage.usage, logs.logs, events.events, keeping.export, keeping.import_, keeping.prune),
):
    main.add_command(command)
