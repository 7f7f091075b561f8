"""Codex's transcripts, which are in ~/.codex/sessions.

A response has no id. Its items come one to a line, and its usage in an event before or after them.
A fork begins with a copy of its parent's lines, which count only as its history.
"""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from otel_agent.pricing import providers
from otel_agent.protocols import BY_NAME, lenient_json
from otel_agent.protocols.lenient_json import Object, at, count, name, obj, objects, text
from otel_agent.receiver.transcripts.lines import time_of
from otel_agent.receiver.transcripts.threads import (
    Dialect,
    Identity,
    Parent,
    Reply,
    SessionSpans,
    Thread,
)

DIALECT = Dialect("codex", BY_NAME["openai-responses"], messages_field="input")

_ID_IN_A_FILE_NAME = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_UUID_7 = re.compile(r"[0-9a-f]{8}-[0-9a-f]{4}-7")  # it starts with its time
# Matches the start of what Codex adds in the user's name, such as <environment_context>.
_ADDED_CONTEXT = re.compile(r"\s*(<([a-z]+(_[a-z]+)+|skill|image|/image)[ >]|# AGENTS\.md instr)")
_IDE_REQUEST = "## My request for Codex:"
_COPY_GAP_NS = 10**9  # the lines that a fork copies are written faster than this
_TICK_NS = 1000  # keeps lines without a time in order
_BARE_ITEMS = ("message", "reasoning", "function_call", "function_call_output", "local_shell_call")


def identify(line: Object, path: Path) -> Identity | None:
    """Return what a line says about its file, or None if it is not one of this format's."""
    header = _header_in(line)
    if header:
        parent_id = _parent_of(header)
        if parent_id:
            return Identity(name(header.get("session_id")) or parent_id, is_sub_agent=True)
        return Identity(header["id"])
    in_the_name = _ID_IN_A_FILE_NAME.search(path.name)
    if in_the_name and line.get("type") in ("response_item", "event_msg", "turn_context"):
        return Identity(in_the_name[0])  # its header is damaged
    return None


def _header_in(line: Object) -> Object | None:
    header = None
    if line.get("type") == "session_meta":
        header = obj(line.get("payload"))
    elif "instructions" in line and "timestamp" in line and "type" not in line:  # the oldest form
        header = line
    if header and name(header.get("id")):
        return header
    return None


def _parent_of(header: Object) -> str | None:
    spawned_by = at(header, "source", "subagent", "thread_spawn", "parent_thread_id")
    return name(header.get("parent_thread_id")) or name(spawned_by)


class Reader:
    """Reads the files of one session. That of the main agent must come first."""

    def __init__(self, session: SessionSpans) -> None:
        self._session = session

    def read(self, lines: Iterable[Object]) -> Iterator[None]:
        """Read one file, and pause after each line."""
        conversation = _Conversation(self._session)
        for line in lines:
            conversation.add(line)
            yield
        conversation.finish()


class _Conversation:
    """Follows the lines of one file."""

    def __init__(self, session: SessionSpans) -> None:
        self._session = session
        self._thread = Thread(session, DIALECT, provider="openai")
        self._id: str | None = None
        self._now_ns = 0
        self._last_input_ns = 0
        self._is_copying = False  # the lines are those of a fork's parent
        self._has_turn_ids = False
        self._lacks_usage = False  # as the oldest form does
        self._totals_seen: set[str] = set()
        self._prompts = 0
        self._replies = 0
        self._reply: Reply | None = None
        self._after_the_reply: list[tuple[Object, int]] = []  # items, each with its time
        self._turn_has_prompt = False

    def add(self, line: Object) -> None:
        at_ns = time_of(line) or self._now_ns + _TICK_NS
        payload = obj(line.get("payload"))
        if self._is_copying:
            self._notice_the_end_of_the_copy(payload, at_ns)
        self._now_ns = at_ns
        header = _header_in(line)
        kind = line.get("type")
        if header:
            self._add_header(header, is_bare=header is line)
        elif kind == "response_item":
            self._add_item(payload)
        elif kind in _BARE_ITEMS:
            self._add_item(line)
        elif kind == "event_msg":
            self._add_event(payload)
        elif kind == "turn_context":
            self._set_model(name(payload.get("model")))
        elif kind == "compacted":
            self._add_compaction(payload)

    def finish(self) -> None:
        self._end_reply()
        self._thread.finish()

    def _add_header(self, header: Object, *, is_bare: bool) -> None:
        if self._id:  # a fork has its parent's too, and then its parent's lines
            self._is_copying = self._is_copying or header["id"] != self._id
            return
        thread = self._thread
        self._id = header["id"]
        self._lacks_usage = is_bare
        thread.provider = providers.usual_name(name(header.get("model_provider")) or "openai")
        thread.system_prompt = name(at(header, "base_instructions", "text"))
        attributes = {"project": header.get("cwd"), "git_branch": at(header, "git", "branch")}
        thread.attributes = {key: value for key, value in attributes.items() if name(value)}
        if _parent_of(header):
            thread.is_sub_agent = True
            thread.agent = name(header.get("agent_role")) or "sub-agent"
            chat = self._session.request_at(self._now_ns)
            thread.parent = Parent(chat) if chat else None

    def _notice_the_end_of_the_copy(self, payload: Object, at_ns: int) -> None:
        """A fork's own turns have later ids than the fork. Without ids, a pause has to tell."""
        turn_id = text(payload.get("turn_id"))
        if _UUID_7.match(turn_id) and _UUID_7.match(self._id or ""):
            self._has_turn_ids = True
            has_ended = turn_id[:13] >= (self._id or "")[:13]
        else:
            has_ended = not self._has_turn_ids and at_ns - self._now_ns > _COPY_GAP_NS
        if has_ended:
            self._end_reply()
            self._is_copying = False

    def _set_model(self, model: str | None) -> None:
        if model and model != self._thread.model:
            if self._reply and "usage" in self._reply.document:
                self._end_reply()
            self._thread.model = model

    def _add_item(self, item: Object) -> None:
        role = item.get("role")
        if role in ("user", "developer", "system") or text(item.get("type")).endswith("_output"):
            said = _typed_text(item) if role == "user" else None
            if said:
                self._start_chat(said)
            self._last_input_ns = self._now_ns
            self._after_the_reply.append((item, self._now_ns))
            return

        has_usage = self._reply is not None and "usage" in self._reply.document
        if self._after_the_reply and (has_usage or self._lacks_usage):
            self._end_reply()
        reply = self._open_reply()
        reply.document["output"].append(item)
        reply.end_ns = self._now_ns
        reply.revision += 1
        if name(item.get("call_id")):
            reply.tool_times[item["call_id"]] = self._now_ns

    def _start_chat(self, said: str) -> None:
        self._end_reply()
        self._prompts += 1
        chat = self._thread.chat
        if chat and self._turn_has_prompt and not chat.revision and not chat.was_interrupted:
            chat.message = said  # the message before it only set the scene
            return
        chat = self._thread.start_chat(f"{self._id} {self._prompts}", said, self._now_ns)
        chat.needs_a_step = self._is_copying
        self._turn_has_prompt = True

    def _add_event(self, event: Object) -> None:
        kind = event.get("type")
        if kind == "token_count":
            self._add_usage(obj(event.get("info")))
        elif kind in ("task_started", "task_complete"):
            self._end_reply()
            self._turn_has_prompt = False
            error = lenient_json.error(event.get("error"))
            if error:
                self._add_failure(error)
        elif kind == "turn_aborted":
            self._end_reply()
            self._thread.interrupt(self._now_ns)
        elif kind in ("error", "stream_error"):
            self._end_reply()
            self._add_failure(name(event.get("message")) or "the call failed")

    def _add_failure(self, error: str) -> None:
        chat = self._thread.chat
        if not self._is_copying and not (chat and chat.error == error):
            self._replies += 1
            self._thread.add_failure(f"{self._id} {self._replies}", error, None, self._now_ns)

    def _add_usage(self, info: Object) -> None:
        """Give a reply its usage, unless the event repeats an earlier one."""
        last = obj(info.get("last_token_usage"))
        total = lenient_json.encode(info.get("total_token_usage") or self._now_ns)
        is_a_call = count(last.get("input_tokens")) or count(last.get("output_tokens"))
        if not is_a_call or total in self._totals_seen:
            return
        self._totals_seen.add(total)
        if self._reply and "usage" in self._reply.document:
            self._end_reply()
        reply = self._open_reply()
        reply.document["usage"] = _in_the_wire_format(last)
        reply.revision += 1
        if reply.document["output"]:  # otherwise this version writes the items afterwards
            self._end_reply()

    def _add_compaction(self, payload: Object) -> None:
        self._end_reply()
        thread = self._thread
        if self._is_copying:
            thread.history = []
        else:
            thread.add_compaction(f"{self._id} {self._replies}", self._now_ns, tokens_before=None)
        summary = {"type": "message", "role": "user", "content": text(payload.get("message"))}
        for item in objects(payload.get("replacement_history")) or [summary]:
            thread.add_input(item)

    def _open_reply(self) -> Reply:
        if self._reply is None:
            self._end_reply()  # which hands over the input so far
            self._replies += 1
            start_ns = min(self._last_input_ns or self._now_ns, self._now_ns)
            document = {"object": "response", "status": "completed", "output": []}
            self._reply = Reply(f"{self._id} {self._replies}", start_ns, self._now_ns, document)
        return self._reply

    def _end_reply(self) -> None:
        """Hand over the open reply, and then all that was sent back after it."""
        thread = self._thread
        reply = self._reply
        if reply and self._is_copying:
            for item in reply.document["output"]:
                thread.add_input(item)
        elif reply:
            reply.document["model"] = thread.model
            reply.resent_as = reply.document["output"]
            thread.add_reply(reply)
            self._last_input_ns = max(self._last_input_ns, reply.end_ns)
        for item, at_ns in self._after_the_reply:
            if name(item.get("call_id")):
                result = lenient_json.text_if_plain(item.get("output"))
                thread.add_result(item["call_id"], result, at_ns, failed=None)
            thread.add_input(item)
        self._reply = None
        self._after_the_reply = []


def _typed_text(message: Object) -> str | None:
    """Return what a person typed in a user's message, or None if Codex wrote all of it."""
    parts = [text(part.get("text")) for part in objects(message.get("content"))]
    if parts and parts[0].startswith("# AGENTS.md instr"):
        return None
    said = "\n".join(part for part in parts if not _ADDED_CONTEXT.match(part))
    return said.rpartition(_IDE_REQUEST)[2].strip() or None


def _in_the_wire_format(usage: Object) -> Object:
    return {
        "input_tokens": count(usage.get("input_tokens")) or 0,
        "output_tokens": count(usage.get("output_tokens")) or 0,
        "input_tokens_details": {
            "cached_tokens": usage.get("cached_input_tokens"),
            "cache_write_tokens": usage.get("cache_write_input_tokens"),
        },
        "output_tokens_details": {"reasoning_tokens": usage.get("reasoning_output_tokens")},
    }
