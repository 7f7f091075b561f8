"""The parts of the manual that come from the code: two reference pages, and `console` output.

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
# A page with one of these marks has its commands run after the demo, with these options.
_DEMO_MARKS = {"<!-- after the demo -->": [], "<!-- after the demo and its week -->": ["--week"]}
_TRANSCRIPT = re.compile(r"(?<=```console\n).*?(?=```)", re.S)  # the inside of a `console` block
_MODULE_PREFIX = re.compile(r"\b(?:\w+\.)+(?=\w)")  # `collections.abc.`
_MAX_SIGNATURE_COLUMNS = 100
# What differs from run to run: ids, times, durations, and what follows from durations
_VARYING = re.compile(
    r"; \d[\d.]*s, \d+% of the \w+'s time"  # ; 1.2s, 40% of the chat's time
    r"|demo-\w+"
    r"|trend( \d+)+"
    r"|127\.0\.0\.1:\d+"
    r"|\b[0-9a-f]{12,32}\b"
    r"|(\d{4}-)?\d\d-\d\d[ T][\d:.]+Z?"  # 2026-01-31T09:00:00.000Z, or 01-31 09:00
    r"|~?\b\d[\d.]*m?s\b( [+-][\d,]+%)?"  # ~1.2s, or 30ms +5%
    r"|[\d,.]+ output tokens per second"
    r"|[\d.]+ MB"
)


def _text_block(text):
    return f"```text\n{text}\n```"


def commands():
    """Return the reference page with the help of every command."""
    parts = ["# Commands", _GENERATED, "Each command exits with 2 for bad usage or bad input."]
    top = click.Context(
        cli.main, info_name="otel-agent", terminal_width=100, **cli.main.context_settings
    )
    parts.append(_text_block(cli.main.get_help(top)))
    for entries in cli.SECTIONS.values():
        for entry in entries:
            command = cli.main.get_command(top, entry.name)
            help_text = command.get_help(click.Context(command, top, entry.name))
            parts += [f"## {entry.name}", _text_block(help_text)]
    return "\n\n".join(parts) + "\n"


def _short(annotation):
    """Write an annotation without the names of modules."""
    if not isinstance(annotation, str):
        annotation = inspect.formatannotation(annotation)
    return _MODULE_PREFIX.sub("", annotation).replace("Ellipsis", "...")


def _parameters(signature):
    """Return each parameter as it is written in a signature, and the marks `*` and `/`."""
    parts = []
    for parameter in signature.parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in parts:
            parts.append("*")
        text = f"{parameter.name}: {_short(parameter.annotation)}"
        if parameter.kind is parameter.VAR_KEYWORD:
            text = f"**{text}"
        if parameter.default is not parameter.empty:
            text += f" = {parameter.default!r}"
        parts.append(text)
        if parameter.kind is parameter.POSITIONAL_ONLY:
            parts.append("/")
    return parts


def _signature(name, value):
    """Write the signature of a function or a class, on one line if that fits."""
    if inspect.isclass(value) and "__init__" not in vars(value):
        return f"class {name}"
    signature = inspect.signature(value)
    if inspect.isclass(value):
        start = f"class {name}("
        end = ")"
    else:
        start = f"def {name}("
        end = f") -> {_short(signature.return_annotation)}"
    parameters = _parameters(signature)
    one_line = start + ", ".join(parameters) + end
    if len(one_line) <= _MAX_SIGNATURE_COLUMNS:
        return one_line
    indented = [f"    {parameter}," for parameter in parameters]
    return "\n".join([start, *indented, end])


def api():
    """Return the reference page with the signature and the docstring of every public name."""
    public = {name: getattr(otel_agent, name) for name in sorted(otel_agent.__all__, key=str.lower)}
    for exporter in (EvalsExporter, JsonlExporter):
        public[f"{exporter.__module__}.{exporter.__name__}"] = exporter

    parts = ["# Python API", _GENERATED, inspect.getdoc(otel_agent)]
    for title, value in public.items():
        signature = _signature(value.__name__, value)
        parts += [f"## {title}", _text_block(signature), inspect.getdoc(value)]

    properties = []
    for name, member in inspect.getmembers(AgentTrace):
        if isinstance(member, property):
            properties.append(f"- `{name}`: {inspect.getdoc(member)}")
    parts += ["## The agent_trace fixture", inspect.getdoc(AgentTrace), "\n".join(properties)]
    return "\n\n".join(parts) + "\n"


GENERATED = {ROOT / "docs/reference/commands.md": commands, ROOT / "docs/reference/api.md": api}


def _output_of(command):
    """Run a command as a reader would type it, and return all that it prints."""
    if command.startswith("cd "):
        os.chdir(command.removeprefix("cd "))
        return ""
    environment = os.environ | {
        "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
        "PYTHONUNBUFFERED": "1",
        "PYTEST_ADDOPTS": "-p no:asyncio",  # which a reader does not have
    }
    done = subprocess.run(
        f"exec 2>&1; {command}", shell=True, env=environment, stdout=subprocess.PIPE
    )
    return done.stdout.decode()


def _fresh_transcript(block):
    """Run the commands of a `console` block, and return them with their output."""
    transcript = ""
    for command in re.findall(r"^\$ (.*)", block[0], re.M):
        entry = f"$ {command}\n{_output_of(command)}"
        transcript += entry.replace(f"{Path.cwd()}{os.sep}", "")
    return transcript


def rerun(page):
    """Return a page with fresh output. Its commands run in order, beside a copy of the examples."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        shutil.copytree(
            ROOT / "examples", "examples", ignore=shutil.ignore_patterns("logs", "__pycache__")
        )
        text = page.read_text("utf-8")
        for mark, options in _DEMO_MARKS.items():
            if mark in text:
                demo = [BIN / "otel-agent", "demo", "--no-serve", *options]
                subprocess.run(demo, check=True, stdout=subprocess.DEVNULL)
        return _TRANSCRIPT.sub(_fresh_transcript, text)


def steady(text):
    """Return a text without what differs from run to run, and with single spaces."""
    one_line = " ".join(text.split())
    return " ".join(_VARYING.sub("", one_line).split())


if __name__ == "__main__":
    for page, write in GENERATED.items():
        page.write_text(write(), "utf-8")
    for page in PAGES:
        fresh = rerun(page)
        if steady(fresh) != steady(page.read_text("utf-8")):
            page.write_text(fresh, "utf-8")
