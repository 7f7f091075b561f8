"""The `otel-agent` command, in this process."""

import json

from click.testing import CliRunner

from otel_agent.cli import main
from support.flushing import flush


def runner():
    """Make a runner that keeps stderr apart from stdout, which click 8.1 does only when asked."""
    made = CliRunner()
    made.mix_stderr = False  # later versions refuse it as an argument
    return made


def command(*arguments, status=0):
    """Run a command once all spans are stored, check its exit status, and return its result."""
    flush()
    done = runner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == status, done.stdout + done.stderr
    return done


def text(*arguments):
    """Return what a command prints."""
    return command(*arguments).stdout


def data(*arguments):
    """Return what a command prints with `--json`, decoded."""
    return json.loads(text(*arguments, "--json"))


def lines(*arguments):
    """Return the JSON lines that a command prints, decoded."""
    return [json.loads(line) for line in text(*arguments).splitlines()]


def refusal(*arguments):
    """Return the error message of a command that must refuse its input."""
    done = command(*arguments, status=2)
    assert done.stdout == ""
    return done.stderr


def findings(*arguments):
    return data("diagnose", *arguments)["findings"]


def kinds(*arguments):
    """Return the kind of each finding of `diagnose`."""
    return [finding["kind"] for finding in findings(*arguments)]
