"""Finding the transcripts in a folder, and telling their format and their session."""

import contextlib
import itertools
import os
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from otel_agent.receiver.transcripts import claude_code, codex
from otel_agent.receiver.transcripts.lines import Lines
from otel_agent.receiver.transcripts.threads import Identity

# Each has `identify(line, path)`, and a `Reader` for the files of one session.
FORMATS = (claude_code, codex)
_LINES_TO_IDENTIFY = 500


class Transcript(NamedTuple):
    """Describes one file."""

    path: Path
    format: ModuleType
    identity: Identity


def under(folder: Path) -> list[Path]:
    """Return the files in a folder and below it that may be transcripts."""
    found = []
    for parent, _, names in os.walk(folder):
        found += [Path(parent, name) for name in names if name.endswith(".jsonl")]
    return sorted(path for path in found if path.is_file())


def with_its_sub_agents(transcript: Transcript) -> list[Path]:
    """Return a file, and those of its sub-agents that lie beside it or in its session's folder."""
    path = transcript.path
    paths = [path]
    if transcript.identity.is_sub_agent:
        return paths
    of_a_sub_agent = transcript.identity._replace(is_sub_agent=True)
    for other in [*sorted(path.parent.glob("*.jsonl")), *under(path.with_suffix(""))]:
        with contextlib.suppress(OSError):
            found = identify(other) if other.is_file() else None
            if found and found.identity == of_a_sub_agent:
                paths.append(other)
    return paths


def identify(path: Path) -> Transcript | None:
    """Return what a file holds, or None if it is no transcript. Raises OSError."""
    found = None
    for line in itertools.islice(Lines(path, max_damaged=_LINES_TO_IDENTIFY), _LINES_TO_IDENTIFY):
        for module in FORMATS:
            identity = module.identify(line, path)
            if identity:
                found = Transcript(path, module, identity)
        if found and found.identity.session_id:
            break
    return found
