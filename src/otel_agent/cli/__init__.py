"""The `otel-agent` command."""

import click

from otel_agent.cli import doctor, recording


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="otel-agent")
def main() -> None:
    """Trace LLM agents: every model call and tool call, with tokens and cost."""


main.add_command(recording.demo)
main.add_command(recording.run)
main.add_command(doctor.doctor)
