"""`otel-agent import` reads the transcripts of Claude Code and Codex."""

import json
import os
import tarfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

import otel_agent
from support import cli, otlp
from support.processes import shared

pytestmark = pytest.mark.both_stores

START = datetime(2026, 6, 1, 9, tzinfo=UTC)
SECRET = "sk-ant-api03-" + "a1B2c3D4e5" * 9


def at(second):
    return (START + timedelta(seconds=second)).isoformat()


def save(path, lines, ending="\n", start=""):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    texts = [line if isinstance(line, str) else json.dumps(line) for line in lines]
    path.write_bytes((start + "".join(text + ending for text in texts)).encode())
    return path


class Claude:
    """Writes the lines of a session as Claude Code does. Its methods can be chained."""

    def __init__(self, session="night", second=0, **fields):
        self.lines = []
        self._second = second
        self._fields = {"sessionId": session, "cwd": "/shop", "gitBranch": "main", **fields}

    def line(self, kind, **fields):
        self._second += 1
        parent = self.lines[-1]["uuid"] if self.lines else None
        uuid = f"{self._fields.get('agentId')}-{self._second}"
        head = {"type": kind, "uuid": uuid, "parentUuid": parent, "timestamp": at(self._second)}
        self.lines.append(self._fields | head | fields)
        return self

    def user(self, content, **fields):
        return self.line("user", message={"role": "user", "content": content}, **fields)

    def block(self, message_id, block, output=50, stop="end_turn", cached=20_000):
        usage = {"input_tokens": 10, "cache_read_input_tokens": cached, "output_tokens": output}
        message = {"id": message_id, "role": "assistant", "model": "claude-sonnet-4-5"}
        message |= {"content": [block], "stop_reason": stop, "usage": usage}
        return self.line("assistant", message=message)

    def say(self, message_id, text="Done.", **usage):
        return self.block(message_id, {"type": "text", "text": text}, **usage)

    def ask(self, message_id, call_id, tool="Bash", arguments=None, **usage):
        block = {"type": "tool_use", "id": call_id, "name": tool, "input": arguments or {}}
        return self.block(message_id, block, **{"stop": "tool_use"} | usage)

    def result(self, call_id, content="ok", **fields):
        return self.user(
            [{"type": "tool_result", "tool_use_id": call_id, "content": content} | fields]
        )


def task(session="night"):
    claude = Claude(session).user("<ide_selection>x = 1</ide_selection>fix the build")
    claude.ask("m1", "t1", output=5, stop=None).result("t1", "Exit code 1", is_error=True)
    claude.ask("m1", "t2", "Read", output=80).result("t2", "the text")
    return claude.say("m2", cached=20_100)


def codex(*payloads, thread="019e0000-0000-7000-8000-000000000001", second=0, **header):
    """Return a file's lines. Each payload is an item, an event, or a whole line."""
    header = {"id": thread, "cwd": "/shop", "git": {"branch": "main"}, **header}
    lines = [{"type": "session_meta", "payload": header}]
    lines.append({"type": "turn_context", "payload": {"model": "gpt-5"}})
    for payload in payloads:
        is_event = payload["type"] in ("token_count", "task_started", "turn_aborted")
        kind = "event_msg" if is_event else "response_item"
        lines.append(payload if "payload" in payload else {"type": kind, "payload": payload})
    return [line | {"timestamp": at(second + n / 10)} for n, line in enumerate(lines)]


def said(role, text):
    return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}


def used(tokens, total):
    last = {"input_tokens": tokens, "cached_input_tokens": 0, "output_tokens": 10}
    info = {"last_token_usage": last, "total_token_usage": {"total_tokens": total}}
    return {"type": "token_count", "info": info}


RUNS = {"type": "function_call", "call_id": "c1", "name": "exec_command", "arguments": "{}"}
FAILED = "Chunk ID: 2a\nWall time: 0.1 seconds\nProcess exited with code 3\nOutput:\nbroken\n"
RAN = {"type": "function_call_output", "call_id": "c1", "output": FAILED}


def test_a_session_of_claude_code(default_store, site):
    save("projects/shop/night.jsonl", task().lines)

    said = " ".join(cli.text("import", "projects").split())

    chat = default_store.only_chat()
    assert (chat.session_id, chat.helper_name) == ("night", "claude-code")
    assert (chat.user_message, chat.assistant_message) == ("fix the build", "Done.")
    assert (chat.ts, chat.latency_ms) == ("2026-06-01T09:00:01.000Z", 5000)
    assert json.loads(chat.attributes_json) == {"project": "/shop", "git_branch": "main"}
    assert [call.output_tokens for call in default_store.calls()] == [80, 50]
    assert [(tool.tool_name, tool.success) for tool in default_store.tools()] == [
        ("Bash", 0),
        ("Read", 1),
    ]
    assert "2 calls, which cost $0.0140. That is at list prices." in said
    assert cli.data("profile")["sources"][0]["kind"] == "unseen"
    roles = [message["role"] for message in cli.data("context")["messages"]]
    assert roles == ["user", "assistant", "tool", "tool"]
    assert len(json.loads(cli.text("calls", "2", "--part", "request"))["messages"]) == 3
    assert "fix the build" in site.words("/?q=build")


@pytest.mark.parametrize(
    "make", [lambda: task().lines, lambda: codex(*CODEX_TASK)], ids=["cc", "cx"]
)
def test_a_file_that_grows_ends_as_one_that_was_whole(default_store, make):
    whole = save("whole/night.jsonl", make()).read_bytes()
    cli.command("import", "whole", "--db", "whole.sqlite")
    growing = save("growing/night.jsonl", [])

    for end in [*range(whole.index(b"\n") + 1, len(whole), 150), len(whole)]:
        growing.write_bytes(whole[:end])
        assert cli.data("import", "growing")["skipped"] == []

    for name in ("report", "info", "context"):
        assert cli.data(name) == cli.data(name, "--db", "whole.sqlite")
    assert cli.data("import", "growing")["unchanged_files"] == 1


def test_what_has_left_the_store_is_imported_again(default_store):
    save("projects/night.jsonl", task().lines)
    cli.command("import", "projects")
    cli.command("forget", "--session", "night")

    assert cli.data("import", "projects")["sessions"] == ["night"]


@pytest.mark.parametrize(
    "place", ["night.jsonl", "agent-a1.jsonl", "night/subagents/agent-a1.jsonl"]
)
def test_a_sub_agent_belongs_to_its_parent(default_store, place):
    delegation = {"prompt": "count the files", "subagent_type": "Explore"}
    main = Claude().user("go").ask("m1", "t1", "Task", delegation)
    sub = Claude(second=2, isSidechain=True, agentId="a1").user("count the files").say("m2", "Two.")
    main.result("t1", "Two.").say("m3")
    if place == "night.jsonl":
        main.lines[2:2] = sub.lines
    else:
        save(f"projects/{place}", sub.lines)
    save("projects/night.jsonl", main.lines)

    cli.command("import", "projects")

    info = cli.data("info", "night")
    assert (info["requests"], info["llm_calls"]) == (1, 3)
    assert [agent["helper"] for agent in info["sub_agents"]] == ["Explore"]


def test_a_fork_counts_only_what_is_new(default_store):
    fork = task("fork").user("and now the docs").say("m3")
    os.utime(save("projects/night.jsonl", task().lines), (1, 1))
    save("projects/fork.jsonl", fork.lines)

    assert cli.data("import", "projects")["repeated_calls"] == 2

    assert [(chat.session_id, chat.llm_calls_count) for chat in default_store.chats()] == [
        ("night", 2),
        ("fork", 1),
    ]
    assert len(default_store.tools()) == 2


def test_a_call_that_was_recorded_at_the_wire_counts_once(provider, store):
    provider.reply(id="m1", input=20_010, cached=20_000)
    messages = [{"role": "user", "content": "fix the build"}]
    provider.anthropic().messages.create(model="claude-sonnet-4-5", max_tokens=9, messages=messages)
    otel_agent.shutdown()
    save("night.jsonl", Claude().user("fix the build").say("m1").lines)

    cli.command("import", "night.jsonl")

    assert store.only_chat().llm_calls_count == 1


def test_a_call_that_came_over_otlp_counts_once(default_store, site):
    event = {"event.name": "claude_code.api_request", "session.id": "night", "prompt.id": "p"}
    event |= {"model": "claude-sonnet-4-5", "input_tokens": 10, "cache_read_tokens": 20_000}
    otlp.log(site, otlp.record(1, event | {"output_tokens": 50}))
    save("night.jsonl", Claude().user("one").say("m1").user("two").say("m2", cached=30_000).lines)

    cli.command("import", "night.jsonl")

    assert sorted(call.cache_read_tokens for call in default_store.calls()) == [20_000, 30_000]


def test_errors_interruptions_commands_and_compactions(default_store):
    error = {"status": 429, "error": {"error": {"message": "Slow down"}}}
    synthetic = {"model": "<synthetic>", "content": [{"type": "text", "text": "API Error: 500 no"}]}
    claude = Claude().user("<command-name>/model</command-name>")
    claude.user("one").line("system", subtype="api_error", error=error).say("m1")
    claude.user("two").line("assistant", message=synthetic, isApiErrorMessage=True)
    claude.user("three").ask("m2", "t1").user("[Request interrupted by user for tool use]")
    claude.line("system", subtype="compact_boundary", compactMetadata={"preTokens": 20_000})
    claude.user("We did one and two.", isCompactSummary=True)
    claude.user("<command-name>/review</command-name><command-args>7</command-args>").say("m3")
    save("night.jsonl", claude.lines)

    cli.command("import", "night.jsonl")

    assert [(chat.user_message, chat.status) for chat in default_store.chats()] == [
        ("one", "ok"),
        ("two", "error"),
        ("three", "interrupted"),
        ("/review 7", "ok"),
    ]
    failed = [(call.http_status, call.error) for call in default_store.calls() if call.error]
    assert failed == [(429, "Slow down"), (500, "API Error: 500 no")]
    assert cli.data("info")["compression"]["count"] == 1
    assert cli.data("info")["unpriced_calls"] == 0
    context = [message["content"] for message in cli.data("context")["messages"]]
    assert context[0] == "We did one and two."
    assert len(context) == 2  # the summary and the command


def test_a_rewind_takes_the_abandoned_turn_out_of_the_context(default_store):
    claude = Claude().user("one").say("m1").user("wrong").say("m2")
    claude.user("right", parentUuid=claude.lines[1]["uuid"]).say("m3")
    save("night.jsonl", claude.lines)

    cli.command("import", "night.jsonl")

    assert [one["content"] for one in cli.data("context")["messages"]] == ["one", "Done.", "right"]


def test_a_count_that_is_not_final_makes_the_cost_a_lower_bound(default_store):
    save("night.jsonl", Claude().user("write").say("m1", "word " * 3000, output=6, stop=None).lines)

    assert "lower bound" in cli.text("import", "night.jsonl")
    assert "$0.00612+" in cli.text("report")
    assert cli.kinds() == []
    assert "lower bound" in cli.findings("--all")[0]["message"]


def test_waiting_for_a_person_and_their_repeats_are_no_problem(default_store):
    claude = Claude().user("go").ask("m1", "t1", "Edit")
    claude._second += 600
    claude.result("t1").say("m2")
    for number in range(6):
        claude.user("test").say(f"r{number}", "ok")
    save("night.jsonl", claude.lines)

    cli.command("import", "night.jsonl")

    assert cli.kinds() == []


@pytest.mark.parametrize("content", ["1", "0"])
def test_secrets_and_content(default_store, monkeypatch, content):
    monkeypatch.setenv("OTEL_AGENT_CONTENT", content)
    claude = Claude().user(f"private {SECRET}").ask("m1", "t1", arguments={"key": SECRET})
    claude.result("t1", f"private {SECRET}", is_error=True).say("m2", f"private {SECRET}")
    save("night.jsonl", claude.lines)

    cli.command("import", "night.jsonl")

    exported = cli.text("export", "-o", "-")
    assert SECRET not in exported
    assert ("private" in exported) == (content == "1")
    assert default_store.tools()[0].success == 0


def test_a_file_as_an_editor_saved_it_and_with_damage(default_store):
    lines = task().lines
    lines[1:1] = ['{"type": "user", "uu', "", {"type": "news", "uuid": "n"}, "[1]"]
    odd = {"type": "assistant", "uuid": "o", "sessionId": "night", "timestamp": 5, "message": 7}
    save("projects/night.jsonl", [*lines, {**odd, "type": "user"}], ending="\r\n", start="\ufeff")
    save("projects/history.jsonl", [{"display": "hello", "sessionId": "night"}])
    save("projects/titles.jsonl", [{"type": "summary", "summary": "A fix"}])
    save("projects/empty.jsonl", [])

    said = " ".join(cli.text("import", "projects").split())

    assert f"Skipped lines 2 and 5 of {Path('projects/night.jsonl')}: not JSON" in said
    assert "history.jsonl: it is no transcript" in said
    assert said.count("Skipped") == 2
    assert len(default_store.calls()) == 2


def test_what_is_no_transcript_is_refused(default_store):
    save("folder/other.jsonl", [{"hello": 1}])

    assert "nor of a transcript of Claude Code" in cli.refusal("import", "folder/other.jsonl")
    assert "folder holds no transcript" in cli.refusal("import", "folder")
    assert "does not exist" in cli.refusal("import", "nowhere")


CODEX_TASK = [
    said("user", "<environment_context>here</environment_context>"),
    said("user", "fix the build"),
    RUNS,
    used(1000, 1010),
    RAN,
    used(1000, 1010),
    said("assistant", "Done."),
    used(1100, 2120),
]


@pytest.mark.parametrize(
    "order", [[0, 1, 2, 3, 4, 5, 6, 7], [0, 1, 2, 4, 3, 6, 7], [0, 1, 3, 2, 4, 7, 6]], ids=str
)
def test_a_session_of_codex_wherever_its_version_writes_the_usage(default_store, order):
    save("rollout.jsonl", codex(*(CODEX_TASK[index] for index in order)))

    cli.command("import", "rollout.jsonl")

    chat = default_store.only_chat()
    assert (chat.user_message, chat.assistant_message) == ("fix the build", "Done.")
    assert [call.input_tokens for call in default_store.calls()] == [1000, 1100]
    assert chat.estimated_cost_usd == 0.002825
    assert [tool.success for tool in default_store.tools()] == [0]


def test_a_fork_and_a_sub_agent_of_codex(default_store):
    parent = codex({"type": "task_started", "turn_id": "019e0001-0000-7000"}, *CODEX_TASK)
    own_turn = [{"type": "task_started", "turn_id": "019e0003-0000-7000"}, said("user", "again")]
    own_turn += [said("assistant", "Again."), used(1200, 3330)]
    parent_id = parent[0]["payload"]["id"]
    save("s/parent.jsonl", parent)
    save("s/fork.jsonl", codex(*parent, *own_turn, thread="019e0002-0000-7000", second=9))
    save("s/sub.jsonl", codex(*own_turn, thread="sub", second=0.5, parent_thread_id=parent_id))

    cli.command("import", "s")

    of_the_parent = cli.data("info", parent_id)
    assert (of_the_parent["requests"], of_the_parent["llm_calls"]) == (1, 3)
    of_the_fork = cli.data("info", "019e0002")
    assert (of_the_fork["llm_calls"], of_the_fork["tool_calls"]) == (1, 0)
    assert cli.data("context", "019e0002")["total_messages"] == 6


@pytest.mark.slow
def test_every_published_session_has_its_known_figures(default_store):
    with tarfile.open(shared("transcripts/transcripts.tar.xz")) as archive:
        archive.extractall("data", filter="data")
    expected = json.loads(Path("data/expected.json").read_text())

    assert cli.data("import", "data")["skipped"] == []

    groups = {group["key"]: group for group in cli.data("usage", "--by", "session")["groups"]}
    for tool in ("claude-code", "codex"):
        for session, figures in expected[tool]["sessions"].items():
            group = groups.get(session, {})
            assert (group.get("input_tokens") or 0) == figures["uncached_input"], session
            assert (group.get("cache_read_tokens") or 0) == figures["cache_read"], session
            assert (group.get("output_tokens") or 0) == figures["output"], session
