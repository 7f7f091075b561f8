"""The `import` command, which takes coding agents' transcripts and our own exported files."""

import os
from pathlib import Path

import click
from msgspec import structs

from otel_agent.analysis import stores, words
from otel_agent.analysis.words import count, dollars
from otel_agent.cli import exported_files
from otel_agent.cli.common import (
    BadInput,
    db_flag,
    db_option,
    explaining_store_errors,
    json_option,
    load_settings,
)
from otel_agent.cli.terminal import Printer, progress_bar
from otel_agent.receiver.transcripts import files, importing, stored_totals
from otel_agent.receiver.transcripts.importing import Result, Skipped
from otel_agent.receiver.transcripts.stored_totals import StoredTotals
from otel_agent.settings import shown_path

_MAX_SKIPPED_SHOWN = 10
_MAX_LINES_NAMED = 5


class Imported(Result):
    """Holds what an import has read, and what the store now has from all transcripts."""

    stored: StoredTotals | None = None


@click.command("import")
@click.argument("file", metavar="PATH", type=click.Path(exists=True, allow_dash=True))
@db_option
@json_option
def import_(file: str, db: str | None, as_json: bool) -> None:
    """Add transcripts of Claude Code or Codex, or an exported file, to the store.

    PATH is one file, or a folder such as ~/.claude/projects or ~/.codex/sessions. Nothing is stored
    twice, and nothing is deleted.
    """
    try:
        paths = _transcripts_at(file)
        if paths is None:
            with click.open_file(file, "rb") as exported:
                exported_files.add_to_store(exported, db, as_json=as_json)
            return
    except OSError as error:
        raise BadInput(f"Cannot read {file}: {error.strerror}.") from None

    chosen = load_settings(db=db)
    with explaining_store_errors(db) as address, progress_bar("Importing") as show_progress:
        result = importing.into_store(address, chosen, paths, show_progress)
        with stores.snapshot(address) as store:
            imported = Imported(**structs.asdict(result), stored=stored_totals.read(store))
    if as_json:
        Printer().json(imported)
    else:
        _show_summary(Printer(), imported, address, db)


def _transcripts_at(given: str) -> list[Path] | None:
    """Return the files to import as transcripts, or None if this is one file of another kind."""
    path = Path(given)
    if given != "-" and path.is_dir():
        paths = files.under(path)
        if not any(os.access(one, os.R_OK) and files.identify(one) for one in paths):
            raise BadInput(
                f"{given} holds no transcript of Claude Code or Codex. "
                "Try ~/.claude/projects or ~/.codex/sessions."
            )
        return paths
    transcript = files.identify(path) if given != "-" and path.is_file() else None
    return files.with_its_sub_agents(transcript) if transcript else None


def _show_summary(out: Printer, imported: Imported, address: str, db: str | None) -> None:
    text = f"Imported {count(len(imported.sessions), 'session')} into {shown_path(address)}."
    if imported.unchanged_files:
        text += f" It had {count(imported.unchanged_files, 'unchanged file')} already."
    if imported.repeated_calls:
        text += f" It had {count(imported.repeated_calls, 'call')} from another recording."
    out.say(text)
    for skipped in imported.skipped[:_MAX_SKIPPED_SHOWN]:
        out.say(_describe(skipped), fg="yellow")
    if len(imported.skipped) > _MAX_SKIPPED_SHOWN:
        out.say(f"--json names {len(imported.skipped) - _MAX_SKIPPED_SHOWN:,} more.", fg="yellow")

    stored = imported.stored
    if stored is None:
        return
    out.write()
    _show_cost(out, stored)
    since = f"--since {stored.first_ts[:10]}T00:00Z"
    out.suggest(f"otel-agent profile {since}{db_flag(db)}")
    out.suggest(f"otel-agent diagnose {since}{db_flag(db)}")
    out.suggest(f"otel-agent serve{db_flag(db)}")


def _describe(skipped: Skipped) -> str:
    if not skipped.lines:
        return f"Skipped {skipped.file}: {skipped.cause}."
    noun = "line" if len(skipped.lines) == 1 else "lines"
    numbers = words.listed([str(number) for number in skipped.lines], _MAX_LINES_NAMED)
    return f"Skipped {noun} {numbers} of {skipped.file}: {skipped.cause}."


def _show_cost(out: Printer, stored: StoredTotals) -> None:
    calls = count(stored.llm_calls, "call")
    if stored.cost_usd is None:
        out.say(f"The transcripts in the store have {calls}, whose cost is unknown.", bold=True)
        return
    cost = dollars(stored.cost_usd, stored.unpriced_calls)
    out.say(f"The transcripts in the store have {calls}, which cost {cost}.", bold=True)
    out.say("That is at list prices. With a subscription, you have paid something else.")
    if stored.unpriced_calls:
        out.say(
            "It is a lower bound, since the price, the usage or the final count of the output "
            f"is missing for {count(stored.unpriced_calls, 'call')}."
        )
