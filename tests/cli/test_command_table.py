"""The table of commands, by which a command is imported only when it runs."""

import sys

import pytest

from otel_agent.cli import SECTIONS
from support import cli
from support.processes import run

ENTRIES = [entry for entries in SECTIONS.values() for entry in entries]
FEATURES = {f"otel_agent.{name}" for name in ("proxy", "receiver", "evals", "change_log")}


@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry.name)
def test_the_table_describes_a_command_as_its_own_help_does(entry):
    command = entry.load()

    assert command.name == entry.name
    assert command.get_short_help_str(200) == entry.summary


def modules_loaded_by(*arguments):
    program = (
        "import sys; from otel_agent.cli import main; "
        f"main({list(arguments)}, standalone_mode=False); print(*sys.modules, file=sys.stderr)"
    )
    return set(run(sys.executable, "-c", program).stderr.split())


def test_help_loads_no_database_library():
    assert "sqlalchemy" not in modules_loaded_by("--help")


def test_a_report_loads_no_optional_feature_and_no_findings(provider, store):
    provider.ask()
    cli.text("report")

    loaded = modules_loaded_by("report")

    assert "otel_agent.analysis.reports.report" in loaded
    assert not loaded & FEATURES
    assert "otel_agent.analysis.findings" not in loaded
