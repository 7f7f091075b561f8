"""Where the server listens, and who may ask."""

import socket
import subprocess
import sys
from pathlib import Path

import fastapi
import httpx2
import pytest
from starlette.applications import Starlette

import otel_agent
from support import cli
from support.processes import BIN, run_python
from support.web import Site, serve

TOKEN = "a-long-secret-for-tests"
EMPTY = {"content": b"{}", "headers": {"content-type": "application/json"}}


@pytest.mark.slow
def test_the_demo_ends_by_serving():
    with serve(command=(BIN / "otel-agent", "demo")) as url:
        page = httpx2.get(url, follow_redirects=True)

    assert page.url.path == "/evals"
    assert "Is my battery under warranty?" in page.text
    assert page.headers["content-security-policy"].startswith(
        "default-src 'none'; script-src 'self'; style-src 'self'"
    )


@pytest.mark.parametrize("framework", [fastapi.FastAPI, Starlette])
@pytest.mark.parametrize("path", ["/evals", "/admin/traces"])
def test_mounted_in_an_application(provider, store, framework, path):
    provider.ask()
    app = framework()
    app.mount(path, otel_agent.evals_app())
    site = Site(app)

    page = site.get(path)

    assert f'href="{path}/chats/1"' in page.text
    assert [
        site.get(path + rest).status_code for rest in ("/chats/1", "/api/chats", "/static/app.js")
    ] == [200] * 3
    assert site.post(f"{path}/v1/traces", **EMPTY).json() == {}
    assert "content-security-policy" not in site.get("/other").headers


def test_importing_the_package_loads_no_server():
    check = "import sys, otel_agent; print({'starlette', 'jinja2', 'sqlalchemy'} & {*sys.modules})"
    assert run_python(check).stdout == "set()\n"


@pytest.mark.slow
def test_only_a_local_host_is_answered(server):
    def status(host):
        return httpx2.get(f"{server}/evals/api/chats", headers={"host": host}).status_code

    assert [
        status(host) for host in ("localhost:3000", "127.0.0.1", "[::1]:8", "app.localhost")
    ] == [200] * 4
    assert [
        status(host)
        for host in ("other.example", "localhost.other.example", "192.0.2.1", "testserver")
    ] == [403] * 4


def test_mounted_beyond_loopback_it_needs_a_guard():
    def status(**options):
        return (
            Site(otel_agent.evals_app(**options), "http://192.0.2.1")
            .get("/", headers={"host": "localhost"})
            .status_code
        )

    assert status() == 403
    assert status(guarded_elsewhere=True) == 200
    assert status(token=TOKEN) == 401


@pytest.mark.parametrize(
    "headers",
    [{"origin": "http://other.example"}, {"origin": "null"}, {"sec-fetch-site": "same-site"}],
    ids=["origin", "sandboxed", "another port"],
)
def test_another_site_cannot_write(provider, store, site, headers):
    provider.ask()

    assert site.post("/chats/1/comment", data={"comment": "x"}, headers=headers).status_code == 403
    assert site.post("/v1/traces", json={}, headers=headers).status_code == 403
    assert site.data("/chats/1")["comment"] is None
    assert site.post(
        "/chats/1/comment", data={"comment": "x"}, headers={"origin": "http://testserver"}
    ).is_success


def test_a_token_guards_pages_json_and_the_receiver(provider, store):
    provider.ask("private")
    site = Site(otel_agent.evals_app(token=TOKEN))

    def statuses(token):
        headers = {"authorization": f"Bearer {token}"}
        reads = [
            site.get(path, headers=headers)
            for path in ("/", "/api/chats", "/chats/1/call-1/request")
        ]
        return {
            response.status_code
            for response in (*reads, site.post("/v1/traces", json={}, headers=headers))
        }

    assert statuses("") == {401}
    assert statuses(TOKEN[:-1]) == {401}
    assert statuses(TOKEN) == {200}
    assert "That is not the token" in site.post("/sign-in", data={"token": "wrong"}).text
    page = site.post("/sign-in", data={"token": TOKEN, "next": "//chats/1"})
    assert str(page.url) == "http://testserver/chats/1"
    assert "private" in page.text
    assert TOKEN not in page.history[0].headers["set-cookie"]


def test_it_will_not_listen_elsewhere_without_a_token():
    assert "Set OTEL_AGENT_TOKEN" in cli.refusal("serve", "--host", "0.0.0.0")


def test_a_busy_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"Port {port} is in use" in cli.refusal("serve", "--port", port)


def test_files_that_cannot_be_shown():
    Path("notes.txt").write_text("hello " * 100)

    assert "not a database" in cli.refusal("serve", "--db", "notes.txt")
    assert "no database at app.sqlite" in cli.refusal("serve", "--app-db", "app.sqlite")


@pytest.mark.slow
def test_sigterm_stops_it_quietly():
    command = [sys.executable, BIN / "otel-agent", "serve", "--port", "0"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        assert httpx2.get(process.stdout.readline().split()[1]).is_success
        process.terminate()
        assert process.stderr.read() == ""
        assert process.wait() == 0
