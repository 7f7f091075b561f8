"""Claude Code's transcripts, which are in ~/.claude/projects.

A response takes one line for each of its blocks, and the results of its tools may lie between them.
A sub-agent's lines are marked as a side chain, and are in the main file or in a file of their own.
"""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from otel_agent.protocols import BY_NAME, lenient_json
from otel_agent.protocols.lenient_json import Object, count, name, obj, objects, text
from otel_agent.receiver.transcripts.lines import time_of
from otel_agent.receiver.transcripts.threads import (
    Dialect,
    Identity,
    Parent,
    Reply,
    SessionSpans,
    Thread,
)
from otel_agent.rules.claude_code import (
    MAX_CHARACTERS_PER_TOKEN,
    NO_MODEL,
    STATUS_IN_AN_ERROR,
    is_command,
    typed_text,
)

DIALECT = Dialect("claude-code", BY_NAME["anthropic-messages"], messages_field="messages")

_LINES_WITHOUT_A_SESSION = ("summary", "file-history-snapshot")
_INTERRUPTION = "[Request interrupted by user"
_REFUSED_TOOL = ("The user doesn't want to", _INTERRUPTION)
_LOCAL_OUTPUT = re.compile(r"\s*<(local-command-\w+|bash-std\w+)>")


def identify(line: Object, path: Path) -> Identity | None:
    """Return what a line says about its file, or None if it is not one of this format's."""
    session_id = name(line.get("sessionId"))
    if session_id and name(line.get("type")):
        return Identity(session_id, is_sub_agent=path.name.startswith("agent-"))
    if line.get("type") in _LINES_WITHOUT_A_SESSION:
        return Identity(session_id=None)
    return None


class _Delegation(NamedTuple):
    """Holds a tool call that starts a sub-agent."""

    tool_call_id: str
    agent: str | None


class Reader:
    """Reads the files of one session. That of the main agent must come first."""

    def __init__(self, session: SessionSpans) -> None:
        self._session = session
        self._delegations: dict[str, _Delegation] = {}  # by the sub-agent's prompt
        self._seen: set[str] = set()

    def read(self, lines: Iterable[Object]) -> Iterator[None]:
        """Read one file, and pause after each line."""
        conversations: dict[str, _Conversation] = {}
        side_chain_of: dict[str | None, str] = {}  # by the id of each of its lines
        for line in lines:
            uuid = name(line.get("uuid"))
            if uuid is None or uuid in self._seen:
                continue
            self._seen.add(uuid)
            key = ""
            if line.get("isSidechain"):
                parent_key = side_chain_of.get(name(line.get("parentUuid")))
                key = side_chain_of[uuid] = name(line.get("agentId")) or parent_key or uuid
            if key not in conversations:
                if line.get("type") not in ("user", "assistant"):
                    continue
                if "" in conversations:  # its reply may hold the call that started this one
                    self._delegations |= conversations[""].delegations
                conversations[key] = _Conversation(self._thread_for(key, line))
            conversations[key].add(line, uuid)
            yield
        for conversation in conversations.values():
            conversation.finish()
            self._delegations |= conversation.delegations

    def _thread_for(self, key: str, first_line: Object) -> Thread:
        thread = Thread(self._session, DIALECT, provider="anthropic")
        if not key:
            return thread
        prompt = lenient_json.joined_text(obj(first_line.get("message")).get("content"))
        delegation = self._delegations.get(prompt)
        thread.is_sub_agent = True
        thread.agent = _name_of_sub_agent(key, prompt, delegation)
        chat = self._session.request_at(time_of(first_line) or 0)
        if chat:
            tool_span_id = delegation and self._session.tool_span_id(delegation.tool_call_id)
            thread.parent = Parent(chat, tool_span_id)
        return thread


def _name_of_sub_agent(key: str, prompt: str, delegation: _Delegation | None) -> str:
    if delegation and delegation.agent:
        return delegation.agent
    if key.startswith("acompact"):
        return "compaction"
    if prompt == "Warmup":
        return "warm-up"
    return "sub-agent"


class _Conversation:
    """Follows the lines of one agent."""

    def __init__(self, thread: Thread) -> None:
        self._thread = thread
        self._now_ns = 0  # the latest time so far
        self._last_input_ns = 0
        self._reply: Reply | None = None
        self._after_the_reply: list[tuple[Object, int]] = []  # blocks, each with its time
        self._replied: set[str] = set()
        # The length of the history before each prompt, by the line that the prompt followed
        self._length_before: dict[str | None, int] = {}
        self.delegations: dict[str, _Delegation] = {}

    def add(self, line: Object, uuid: str) -> None:
        at_ns = time_of(line) or self._now_ns
        self._now_ns = max(self._now_ns, at_ns)
        for attribute, field in (("project", "cwd"), ("git_branch", "gitBranch")):
            if name(line.get(field)):
                self._thread.attributes[attribute] = line[field]
        kind = line.get("type")
        if kind == "assistant":
            self._add_assistant(line, uuid, at_ns)
        elif kind == "user":
            self._add_user(line, uuid, at_ns)
        elif kind == "system":
            self._add_system(line, uuid, at_ns)
        elif lenient_json.at(line, "attachment", "type") == "queued_command":
            self._add_blocks(_blocks(line["attachment"].get("prompt")), at_ns)

    def finish(self) -> None:
        self._end_reply()
        self._thread.finish()

    def _add_assistant(self, line: Object, uuid: str, at_ns: int) -> None:
        message = obj(line.get("message"))
        if message.get("model") == NO_MODEL:
            self._end_reply()
            if line.get("isApiErrorMessage"):
                error = lenient_json.joined_text(message.get("content"))
                status = STATUS_IN_AN_ERROR.match(error)
                self._thread.add_failure(uuid, error, int(status[1]) if status else None, at_ns)
            return

        key = name(message.get("id")) or name(line.get("requestId")) or uuid
        if self._reply is None or self._reply.key != key:
            if key in self._replied:  # a copy of a line whose reply has ended
                return
            self._end_reply()
            self._replied.add(key)
            self._thread.expect_a_call()
            start_ns = min(self._last_input_ns or at_ns, at_ns)
            self._reply = Reply(key, start_ns, at_ns, document=message | {"content": []})
        _add_line_to(self._reply, message, at_ns)
        self._note_delegations(message)

    def _note_delegations(self, message: Object) -> None:
        for block in objects(message.get("content")):
            arguments = obj(block.get("input"))
            if block.get("name") in ("Task", "Agent") and name(arguments.get("prompt")):
                agent = name(arguments.get("subagent_type"))
                self.delegations[arguments["prompt"]] = _Delegation(text(block.get("id")), agent)

    def _add_user(self, line: Object, uuid: str, at_ns: int) -> None:
        blocks = _blocks(obj(line.get("message")).get("content"))
        said = lenient_json.joined_text([one for one in blocks if one.get("type") == "text"], "\n")
        has_results = any(block.get("type") == "tool_result" for block in blocks)
        is_added = line.get("isMeta") or line.get("isCompactSummary") or _LOCAL_OUTPUT.match(said)
        if said.startswith(_INTERRUPTION) and not has_results:
            self._end_reply()
            self._thread.interrupt(at_ns)
        elif not (has_results or is_added):
            self._start_chat(line, uuid, said, at_ns)
        self._add_blocks(blocks, at_ns)

    def _start_chat(self, line: Object, uuid: str, said: str, at_ns: int) -> None:
        self._end_reply()
        thread = self._thread
        # A prompt that follows the same line as an earlier one takes its place, as after a rewind.
        length = self._length_before.setdefault(name(line.get("parentUuid")), len(thread.history))
        del thread.history[length:]
        chat = thread.start_chat(uuid, typed_text(said), at_ns)
        chat.needs_a_step = is_command(said)  # most never reach the model

    def _add_blocks(self, blocks: list[Object], at_ns: int) -> None:
        self._last_input_ns = max(self._last_input_ns, at_ns)
        self._after_the_reply += [(block, at_ns) for block in blocks]

    def _add_system(self, line: Object, uuid: str, at_ns: int) -> None:
        if line.get("subtype") == "compact_boundary":
            self._end_reply()
            tokens_before = count(lenient_json.at(line, "compactMetadata", "preTokens"))
            self._thread.add_compaction(uuid, at_ns, tokens_before)
            self._length_before = {}
        elif line.get("subtype") == "api_error":
            self._end_reply()
            error = obj(line.get("error"))
            self._thread.add_failure(uuid, _describe(error), count(error.get("status")), at_ns)
            self._last_input_ns = at_ns

    def _end_reply(self) -> None:
        """Hand over the open reply, and then all that was sent back after it."""
        thread = self._thread
        reply = self._reply
        if reply:
            thread.model = name(reply.document.get("model"))
            reply.resent_as = [{"role": "assistant", "content": reply.document["content"]}]
            reply.has_partial_usage = _has_partial_usage(reply.document)
            thread.add_reply(reply)
            self._last_input_ns = max(self._last_input_ns, reply.end_ns)
        for block, at_ns in self._after_the_reply:
            if block.get("type") == "tool_result":
                result = lenient_json.text_if_plain(block.get("content"))
                failed = bool(block.get("is_error")) and not text(result).startswith(_REFUSED_TOOL)
                thread.add_result(text(block.get("tool_use_id")), result, at_ns, failed=failed)
        if self._after_the_reply:
            content = [block for block, _ in self._after_the_reply]
            thread.add_input({"role": "user", "content": content})
        self._reply = None
        self._after_the_reply = []


def _add_line_to(reply: Reply, message: Object, at_ns: int) -> None:
    """Add a line's blocks to its reply. Of the counts that its lines give, the largest is right."""
    document = reply.document
    for block in objects(message.get("content")):
        if block not in document["content"]:
            document["content"].append(block)
        if name(block.get("id")):
            reply.tool_times.setdefault(block["id"], at_ns)
    if _output_tokens(message) >= _output_tokens(document) and obj(message.get("usage")):
        document["usage"] = message["usage"]
    document["stop_reason"] = message.get("stop_reason") or document.get("stop_reason")
    reply.end_ns = max(reply.end_ns, at_ns)
    reply.revision += 1


def _output_tokens(message: Object) -> int:
    return count(lenient_json.at(message, "usage", "output_tokens")) or 0


def _has_partial_usage(document: Object) -> bool:
    """Whether a reply's lines were all written before its output was counted."""
    if document.get("stop_reason"):
        return False
    characters = 0
    for block in document["content"]:
        said = block.get("text") or block.get("thinking") or block.get("input") or ""
        characters += len(lenient_json.arguments(said))
    return characters > MAX_CHARACTERS_PER_TOKEN * _output_tokens(document)


def _blocks(content: object) -> list[Object]:
    if type(content) is str:
        return [{"type": "text", "text": content}]
    return objects(content)


def _describe(error: Object) -> str:
    """Return the message of an error, which lies at a depth that depends on its kind."""
    message = None
    while error:
        message = name(error.get("message")) or message or name(error.get("type"))
        error = obj(error.get("error"))
    return message or "the call failed"
