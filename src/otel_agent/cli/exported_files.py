"""What the `import` command does with a file that `export` wrote."""

from typing import Any

from otel_agent.analysis.files import importing
from otel_agent.analysis.words import count
from otel_agent.cli.common import (
    BadInput,
    explaining_store_errors,
)
from otel_agent.cli.terminal import Printer, progress
from otel_agent.settings import shown_path


def add_to_store(file: Any, db: str | None, *, as_json: bool) -> None:
    """Add an open file to the store, and say what was new."""
    try:
        with explaining_store_errors(db) as path, progress("Lines checked:") as show_progress:
            imported = importing.into_store(path, importing.read(file, show_progress))
    except importing.Damaged as error:
        raise BadInput(f"{file.name}, {error}. Nothing was imported.") from None
    if as_json:
        Printer().json(imported)
    else:
        Printer().say(_summary(imported, path))


def _summary(imported: importing.Imported, path: str) -> str:
    if len(imported.sessions) == 1:
        sessions = f"session {imported.sessions[0]}"
    else:
        sessions = count(len(imported.sessions), "session")
    chats = count(imported.new_chats, "new chat")
    if imported.chats > imported.new_chats:
        chats += f", and {imported.chats - imported.new_chats:,} that it had"
    text = f"Imported {sessions} into {shown_path(path)}: {chats}."
    if imported.new_runs or imported.new_keys:
        runs = count(imported.new_runs, "scenario run")
        keys = count(imported.new_keys, "proxy key")
        text += f" It also got {runs} and {keys}."
    return text
