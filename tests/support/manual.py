"""The parts of the manual that come from the code: two reference pages, and the output in `console` blocks.

`make docs` rewrites them, and tests/test_manual.py fails when they are stale.
"""

import contextlib
import inspect
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import click

import otel_agent
from otel_agent import cli
from otel_agent.testing import AgentTrace
from otel_agent_exporters.evals import EvalsExporter
from otel_agent_exporters.jsonl import JsonlExporter
from support.processes import BIN, ROOT

PAGES = [
    ROOT / "README.md",
    ROOT / "collector-config" / "README.md",
    *sorted((ROOT / "docs").rglob("*.md")),
]
_GENERATED = "<!-- `make docs` writes this page from the code. -->"
_TRANSCRIPT = re.compile(r"(?<=```console\n).*?(?=```)", re.S)
# What differs from run to run: ids, times, durations, and what follows from durations
_VARYING = re.compile(
    r"; \d[\d.]*s, \d+% of the \w+'s time|demo-\w+|\b[0-9a-f]{12,32}\b|(\d{4}-)?\d\d-\d\d[ T][\d:.]+Z?"
    r"|~?\b\d[\d.]*m?s\b( [+-][\d,]+%)?|[\d,.]+ output tokens per second|[\d.]+ MB"
)


def commands():
    parts = ["# Commands", _GENERATED, "Each command exits with 2 for bad usage or bad input."]
    top = click.Context(
        cli.main, info_name="otel-agent", terminal_width=100, **cli.main.context_settings
    )
    parts.append(f"```text\n{cli.main.get_help(top)}\n```")
    for name in (entry.name for entries in cli.SECTIONS.values() for entry in entries):
        command = cli.main.get_command(top, name)
        parts += [
            f"## {name}",
            f"```text\n{command.get_help(click.Context(command, top, name))}\n```",
        ]
    return "\n\n".join(parts) + "\n"


def _short(annotation):
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    return re.sub(r"\b(?:\w+\.)+(?=\w)", "", text).replace("Ellipsis", "...")


def _signature(name, value):
    if inspect.isclass(value) and "__init__" not in vars(value):
        return f"class {name}"
    signature, parts = inspect.signature(value), []
    for one in signature.parameters.values():
        parts += ["*"] * (one.kind is one.KEYWORD_ONLY and "*" not in parts)
        default = "" if one.default is one.empty else f" = {one.default!r}"
        parts.append(
            f"{'**' * (one.kind is one.VAR_KEYWORD)}{one.name}: {_short(one.annotation)}{default}"
        )
        parts += ["/"] * (one.kind is one.POSITIONAL_ONLY)
    start = f"class {name}" if inspect.isclass(value) else f"def {name}"
    end = "" if inspect.isclass(value) else f" -> {_short(signature.return_annotation)}"
    one_line = f"{start}({', '.join(parts)}){end}"
    return (
        one_line
        if len(one_line) <= 100
        else f"{start}(\n" + "".join(f"    {part},\n" for part in parts) + f"){end}"
    )


def api():
    parts = ["# Python API", _GENERATED, inspect.getdoc(otel_agent)]
    public = {name: getattr(otel_agent, name) for name in sorted(otel_agent.__all__, key=str.lower)}
    for title, value in (
        public | {f"{one.__module__}.{one.__name__}": one for one in (EvalsExporter, JsonlExporter)}
    ).items():
        parts += [
            f"## {title}",
            f"```text\n{_signature(value.__name__, value)}\n```",
            inspect.getdoc(value),
        ]
    parts += ["## The agent_trace fixture", inspect.getdoc(AgentTrace)]
    properties = {
        name: one for name, one in inspect.getmembers(AgentTrace) if isinstance(one, property)
    }
    parts.append(
        "\n".join(f"- `{name}`: {inspect.getdoc(one)}" for name, one in properties.items())
    )
    return "\n\n".join(parts) + "\n"


GENERATED = {ROOT / "docs/reference/commands.md": commands, ROOT / "docs/reference/api.md": api}


def rerun(page):
    """The page with fresh output. Its commands run in order, in a folder that holds only the examples."""
    environment = os.environ | {
        "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
        "PYTHONUNBUFFERED": "1",
    }
    environment["PYTEST_ADDOPTS"] = "-p no:asyncio"  # which a reader does not have

    def transcript(block):
        lines = []
        for command in re.findall(r"^\$ (.*)", block[0], re.M):
            output = ""
            if command.startswith("cd "):
                os.chdir(command.removeprefix("cd "))
            else:
                output = subprocess.run(
                    f"exec 2>&1; {command}", shell=True, env=environment, stdout=subprocess.PIPE
                ).stdout.decode()
            lines.append(f"$ {command}\n{output}".replace(f"{Path.cwd()}{os.sep}", ""))
        return "".join(lines)

    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        shutil.copytree(
            ROOT / "examples", "examples", ignore=shutil.ignore_patterns("logs", "__pycache__")
        )
        text = page.read_text("utf-8")
        if "<!-- after the demo -->" in text:
            subprocess.run(
                [BIN / "otel-agent", "demo", "--no-serve"], check=True, stdout=subprocess.DEVNULL
            )
        return _TRANSCRIPT.sub(transcript, text)


def steady(text):
    return " ".join(_VARYING.sub("", " ".join(text.split())).split())


if __name__ == "__main__":
    for page, write in GENERATED.items():
        page.write_text(write(), "utf-8")
    for page in PAGES:
        if steady(fresh := rerun(page)) != steady(page.read_text("utf-8")):
            page.write_text(fresh, "utf-8")
