"""The keys of all the JSON that commands print and routes return.

They are collected from a store that has something of everything.
"""

import contextlib
import json
from pathlib import Path

from starlette.testclient import TestClient

import otel_agent
from otel_agent import settings
from otel_agent.proxy import gateway
from otel_agent.proxy.routing import Router
from otel_agent.settings import values
from support import cli, release
from support.provider import HELLO, Provider
from support.replies import Reply
from support.web import Site

DB = "logs/evals.sqlite"
# The keys inside these come from the user's data, so a release does not promise them.
_THE_USERS_OWN = {
    "attributes",
    "arguments",
    "result",
    "params",
    "content",
    "input",
    "phases",
    "growth",
    "change",
}


def _command_lines(session):
    about_the_session = [f"{name} {session}" for name in (*release.COMMANDS, "check", "export")]
    return [
        *about_the_session,
        f"calls {session} --raw",
        "sessions",
        "usage",
        "usage --by tool",
        "logs",
        "logs 2",
        "doctor",
        f"import {session}.jsonl.zst",
        "prune --keep 1 --dry-run",
        "evals set.yaml --baseline last --max-increase calls=20%",
        "forget --user ann --dry-run",
        "diagnose --since 1d",
        f"profile {session} --what-if cache=on",
        "profile --since 1d",
        "trends --since 1d --by model",
        "compare 1 2",
    ]


def _commands():
    """Yield each command, with its JSON."""
    session = release.SESSION
    for command in _command_lines(session):
        status = 1 if command.startswith("check") else 0  # the session has a loop
        done = cli.command(*command.split(), "--json", status=status)
        label = command
        if not command.startswith("import"):
            label = command.replace(f" {session}", "")
        yield f"command {label}", json.loads(done.stdout)
    with contextlib.closing(Provider()) as judge:
        judge.model = lambda _: Reply('{"reason": "It is fine.", "verdict": "pass"}')
        Path("otel-agent.toml").write_text(f'[judge]\nmodel = "gpt-5"\nurl = "{judge.serve()}"')
        yield "command judge", cli.data("judge", "fine", "It is fine", "--where", "user=ann")
        judge.model = lambda _: Reply("", [("call_1", "grep", {})])
        yield "command rerun", cli.data("rerun", session, "--call", 1, "--url", judge.serve())
    for event in cli.lines("events", session):
        yield f"command events {event['type']}", event


def _pages():
    """Yield each JSON route of the server, with its answer."""
    site = Site(otel_agent.evals_app())
    lead = next(chat["id"] for chat in site.data("/chats")["chats"] if chat["helper"] == "lead")
    examples = {
        "/chats/{id:int}": f"/chats/{lead}",
        "/sessions/{id:path}": f"/sessions/{release.SESSION}",
        "/runs/{id:int}": "/runs/2",
    }
    for path in ("/chats", "/analytics", "/runs", "/logs", "/sessions", "/problems"):
        examples[path] = path
    for route, path in examples.items():
        yield f"route GET /evals/api{route}", site.data(path)
    yield "route GET /evals/api/session", site.data("/session", id=release.SESSION)
    for query in ({}, {"b": 2}):
        yield "route GET /evals/api/compare", site.data("/compare", a=1, **query)
    route = "route GET /evals/api/chats/{id:int}"
    yield route, site.data("/chats/2")
    for step, view in (("call-1", "raw"), ("call-2", "context"), ("tool-1", "new")):
        yield route, site.data("/chats/1", step=step, view=view)
    yield route, site.data(f"/chats/{lead}", step="span-1")
    yield (
        "route PUT /evals/api/chats/{id:int}/comment",
        site.put("/api/chats/1/comment", json={"comment": "x"}).json(),
    )
    score = {"trace_id": "ab" * 16, "name": "thumbs", "value": True}
    yield "route POST /evals/api/scores", site.post("/api/scores", json=score).json()
    yield "error of /evals/api", site.get("/api/chats/999").json()


def _proxy():
    """Yield each JSON route of the proxy, with its answer."""
    chosen = settings.load({"admin_token": "a token"})
    with contextlib.closing(Provider()) as provider:
        app = gateway.build(chosen, Router({"only": values.Upstream(provider.serve())}, {}))
        client = TestClient(app, headers={"authorization": "Bearer a token"})
        provider.call_tool("grep", {})
        client.post("/v1/chat/completions", json={"model": "gpt-5", "messages": [HELLO]})
    key = client.post("/v1/admin/keys").json()
    yield "route POST /v1/admin/keys", key
    yield "route DELETE /v1/admin/keys/{id}", client.delete(f"/v1/admin/keys/{key['id']}").json()
    for path in ("/health", "/v1/admin/keys", "/v1/admin/completions", "/v1/admin/usage"):
        yield f"route GET {path}", client.get(path).json()
    yield "error of /v1/admin", client.delete("/v1/admin/keys/none").json()


def outputs():
    """Run every command and ask every route. Return pairs of a source and its JSON."""
    release.record(DB)
    otel_agent.init(session=release.SESSION)
    with otel_agent.chat():
        otel_agent.event("compression", messages_removed=2)
    found = list(_proxy())
    otel_agent.shutdown()
    return [*found, *_commands(), *_pages()]


def _objects(value, path=""):
    """Yield each object in a JSON value, with its path. Steps at any depth share one path."""
    if isinstance(value, list):
        for item in value:
            yield from _objects(item, f"{path}[]")
    elif isinstance(value, dict):
        yield path, value
        for key in value.keys() - _THE_USERS_OWN:
            yield from _objects(value[key], f"{path}.{key}".replace(".steps[].steps", ".steps"))


def lines(outputs):
    """Return a line for each kind of object: its source, its path, and its keys."""
    keys = {}
    for source, output in outputs:
        for path, found in _objects(output):
            keys.setdefault(f"{source} {path or '.'}", set()).update(found)
    return sorted(f"{place} = {' '.join(sorted(names))}" for place, names in keys.items())
