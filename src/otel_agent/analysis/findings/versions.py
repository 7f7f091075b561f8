"""Telling the versions of an agent's prompt apart, and saying what changed between two."""

import difflib
import functools
import hashlib
import re
import zlib
from typing import NamedTuple

import msgspec
from msgspec import Struct

from otel_agent.analysis import differences
from otel_agent.analysis.session.tree import ChatNode, Session
from otel_agent.analysis.words import shortened
from otel_agent.protocols import genai, lenient_json
from otel_agent.rules.volatile import without_dates_and_ids
from otel_agent.store.db.snapshots import Snapshot
from otel_agent.store.read import loading

_FINGERPRINT_DIGITS = 6
_LONG_WORD = re.compile(r"\w{4,}")
_OPENING_CHARACTERS = 300
_MAX_COMPARED_LINES = 2000
_MAX_SHOWN_LINES = 5
_MAX_SHOWN_CHARACTERS = 200  # of one difference


class Prompt(NamedTuple):
    """What a chat's first call told the model about its job, apart from dates and ids."""

    system: str
    tools: tuple[tuple[str, str], ...]  # the name and the definition of each, in order of name
    fingerprint: str
    # What tells one unnamed agent from another: its tools, or else the hashes of its first words
    outline: str


class VersionChange(Struct):
    """What differs between the prompts of two chats."""

    before: str  # the name of a version
    after: str
    before_chat_id: int
    after_chat_id: int
    removed_lines: list[str]  # the first few
    added_lines: list[str]
    more_lines: int
    removed_tools: list[str]
    added_tools: list[str]
    changed_tools: list[str]


def prompt_of(session: Session, chat: ChatNode) -> Prompt:
    first_call = next((call for call in chat.calls if call.is_chat), None)
    tools_json = session.histories.tools_json(first_call) if first_call else ""
    return _prompt(chat.record.system_message or "", tools_json)


@functools.lru_cache(maxsize=64)
def _prompt(system_message: str, tools_json: str) -> Prompt:
    system = without_dates_and_ids(system_message).strip()
    tools = _tools_in(tools_json)
    digest = hashlib.sha256(ascii((system.split(), tools)).encode()).hexdigest()
    if tools:
        outline = [f"tool:{name}" for name, _ in tools]
    else:
        words = _LONG_WORD.findall(system[:_OPENING_CHARACTERS].lower())
        outline = [f"{zlib.crc32(ascii(word).encode()) % 4096:x}" for word in words]
    fingerprint = f"#{digest[:_FINGERPRINT_DIGITS]}"
    return Prompt(system, tools, fingerprint, " ".join(sorted(set(outline))))


@functools.lru_cache(maxsize=64)
def _tools_in(tools_json: str) -> tuple[tuple[str, str], ...]:
    tools = []
    for tool in genai.tool_definitions(lenient_json.decode(tools_json or "[]")):
        definition = msgspec.json.encode(tool, order="deterministic").decode()
        tools.append((str(tool.get("name")), without_dates_and_ids(definition)))
    return tuple(sorted(tools))


def are_of_one_agent(outline: str, other: str) -> bool:
    """Whether two unnamed agents share half of all their tools, or else of their first words."""
    parts, other_parts = set(outline.split()), set(other.split())
    return 2 * len(parts & other_parts) >= len(parts | other_parts)


def change_between(
    store: Snapshot, names: tuple[str, str], chat_ids: tuple[int, int]
) -> VersionChange | None:
    """Compare the prompts of two chats. Return None if they are the same, or are not stored."""
    before, after = (_stored_prompt(store, chat_id) for chat_id in chat_ids)
    if before is None or after is None or before.fingerprint == after.fingerprint:
        return None
    removed, added = _changed_lines(before.system, after.system)
    old_tools, new_tools = dict(before.tools), dict(after.tools)
    kept_tools = sorted(old_tools.keys() & new_tools.keys())
    return VersionChange(
        *names,
        *chat_ids,
        removed_lines=removed[:_MAX_SHOWN_LINES],
        added_lines=added[:_MAX_SHOWN_LINES],
        more_lines=len(removed[_MAX_SHOWN_LINES:]) + len(added[_MAX_SHOWN_LINES:]),
        removed_tools=sorted(old_tools.keys() - new_tools.keys()),
        added_tools=sorted(new_tools.keys() - old_tools.keys()),
        changed_tools=[name for name in kept_tools if old_tools[name] != new_tools[name]],
    )


def _stored_prompt(store: Snapshot, chat_id: int) -> Prompt | None:
    session = Session(store, "", loading.read_with_steps(store, [chat_id]))
    if not session.chats:
        return None
    return prompt_of(session, session.chats[0])


def _changed_lines(before: str, after: str) -> tuple[list[str], list[str]]:
    """Return the lines that were removed and added. A long one is folded around its change."""
    old_lines = [line for line in before.splitlines() if line.strip()][:_MAX_COMPARED_LINES]
    new_lines = [line for line in after.splitlines() if line.strip()][:_MAX_COMPARED_LINES]
    removed: list[str] = []
    added: list[str] = []
    matcher = difflib.SequenceMatcher(a=old_lines, b=new_lines)
    for tag, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        if tag == "equal":
            continue
        old, new = old_lines[old_start:old_end], new_lines[new_start:new_end]
        if len(old) == len(new) == 1:
            marked = differences.mark(old[0], new[0])
            removed.append(differences.as_folded_text(marked.a, _MAX_SHOWN_CHARACTERS))
            added.append(differences.as_folded_text(marked.b, _MAX_SHOWN_CHARACTERS))
        else:
            removed += [shortened(line, _MAX_SHOWN_CHARACTERS) for line in old]
            added += [shortened(line, _MAX_SHOWN_CHARACTERS) for line in new]
    return removed, added
