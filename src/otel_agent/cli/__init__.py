"""The `otel-agent` command, and the table of its subcommands."""

import gc
import io
import os
import pkgutil
import sys
from typing import Any, NamedTuple

import click


class Entry(NamedTuple):
    """A subcommand in the table. Its module is imported only when it runs, to start quickly."""

    name: str
    source: str  # module:function, inside otel_agent
    summary: str  # the first sentence of its help

    def load(self) -> click.Command:
        """Import the subcommand's module, and return the subcommand."""
        command: click.Command = pkgutil.resolve_name(f"otel_agent.{self.source}")
        return command


SECTIONS = {
    "Record a run": [
        Entry(
            "demo",
            "demo.command:demo",
            "Trace a small agent against a scripted model, and serve the pages.",
        ),
        Entry(
            "run", "cli.run:run", "Run a Python program and record it, with no change to its code."
        ),
        Entry(
            "proxy",
            "proxy.command:proxy",
            "Stand between any client and its provider, and record what passes.",
        ),
        Entry("doctor", "cli.doctor:doctor", "Find out why nothing is being recorded."),
    ],
    "Find out what happened in it": [
        Entry(
            "diagnose", "cli.diagnose:diagnose", "Find what wasted money or time, the worst first."
        ),
        Entry(
            "profile",
            "cli.profile:profile",
            "Divide the cost among its sources, and price the fixes.",
        ),
        Entry("report", "cli.report:report", "Print a receipt, with a row for each user request."),
        Entry(
            "info", "cli.info:info", "Show a session's models, tokens, cache use and sub-agents."
        ),
        Entry("calls", "cli.calls:calls", "List a session's calls, or show one."),
        Entry("context", "cli.context:context", "List the messages as the model last saw them."),
        Entry(
            "compare",
            "cli.compare:compare",
            "Line up the steps of two chats, and show where they first differ.",
        ),
    ],
    "Look across runs": [
        Entry(
            "serve",
            "server.command:serve",
            "Serve the /evals pages, and receive OTLP at /v1/traces and /v1/logs.",
        ),
        Entry("sessions", "cli.sessions:sessions", "List the recent sessions, the latest first."),
        Entry("usage", "cli.usage:usage", "Add up tokens, cost and scores over all sessions."),
        Entry(
            "trends",
            "cli.trends:trends",
            "Show cost, errors, latency and cache hits over time.",
        ),
        Entry(
            "events", "cli.events:events", "Print a session's events, one JSON object to a line."
        ),
        Entry(
            "logs",
            "change_log.command:logs",
            "Show the latest changes, or with ENTRY the snapshot of one.",
        ),
        Entry(
            "mcp", "cli.mcp:mcp", "Let a coding agent read the store, as an MCP server over stdio."
        ),
    ],
    "Try a fix, and keep the problem from coming back": [
        Entry("rerun", "rerun.command:rerun", "Send a recorded call again, changed."),
        Entry(
            "check", "cli.check:check", "Check a session or a period for CI, or watch for trouble."
        ),
        Entry(
            "scenarios",
            "evals.scenarios_command:scenarios",
            "Turn recorded chats into a file of scenarios.",
        ),
        Entry(
            "evals",
            "evals.evals_command:evals",
            "Run a file of scenarios against a function or an application.",
        ),
        Entry(
            "judge",
            "evals.judge_command:judge",
            "Have a model score recorded chats against a criterion.",
        ),
    ],
    "Move or delete sessions": [
        Entry(
            "export",
            "cli.export:export",
            "Write a session to one file, with its prompts and answers.",
        ),
        Entry(
            "import",
            "receiver.transcripts.command:import_",
            "Add transcripts of Claude Code or Codex, or an exported file, to the store.",
        ),
        Entry(
            "prune", "cli.prune:prune", "Delete old chats, and the messages that only they used."
        ),
        Entry("forget", "cli.forget:forget", "Erase everything about one user or session."),
    ],
}
_ENTRIES = {entry.name: entry for entries in SECTIONS.values() for entry in entries}


def _load_without_collecting(entry: Entry) -> click.Command:
    """Load a subcommand, and keep the garbage collector away from all that its imports create.

    Those objects live until the exit anyway. Walking them, during the imports and again at the
    exit, would take a fifth of a short command's time.
    """
    gc.disable()
    try:
        return entry.load()
    finally:
        gc.freeze()
        gc.enable()


class _LazyGroup(click.Group):
    """A group that takes its subcommands from the table."""

    _owns_the_process = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run as the `otel-agent` program. Click's test runner does not come through here."""
        self._owns_the_process = True
        return super().__call__(*args, **kwargs)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_ENTRIES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in _ENTRIES:
            if self._owns_the_process:
                return _load_without_collecting(_ENTRIES[cmd_name])
            return _ENTRIES[cmd_name].load()
        # Click suggests a similar name from among the commands that were added to the group.
        for entry in _ENTRIES.values():
            self.add_command(entry.load())
        return None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, entries in SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(f"{entry.name:<9}", entry.summary) for entry in entries])

    def invoke(self, ctx: click.Context) -> Any:
        """Run a subcommand, whatever stdout can encode and however early its reader leaves."""
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            return super().invoke(ctx)
        except BrokenPipeError:  # the reader, such as `head`, has what it wanted
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return None


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="otel-agent")
def main() -> None:
    """Trace LLM agents: every model call and tool call, with tokens and cost.

    Where a command takes a SESSION, give its id, the start of its id, or the start of a trace id.
    The default is the latest session.
    """
